"""What is known of one request. It ends as a log line, and never holds a prompt or a key."""

import os
import time
from collections.abc import Mapping
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from gateway.telemetry.logs import log
from gateway.telemetry.metrics import NONE, TOKEN_KINDS, BackendMetrics, Metrics
from gateway.types.errors import ApiError, NoticeError
from gateway.types.generation import Sampling
from gateway.types.job import Usage
from gateway.types.notice import FatalNotices, Notice
from gateway.types.provenance import Provenance
from gateway.types.turn import Comparison, TurnResult
from gateway.types.update import EndedBy, Finish

_LOGGED = ("id", "route", "key", "alias", "model", "backend", "url", "status", "error", "truncation", "failovers")
_LOGGED_SAMPLING = (
    *("top_p", "top_k", "min_p", "typical_p", "seed", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "scaled_frequency_penalty", "watermark"),
)
# These are the client's text or ids, so the log only names them.
_NAMED_SAMPLING = ("schema", "regex", "choice", "grammar", "logit_bias", "stop_token_ids")
_NEUTRAL = Sampling()
_logged_values, _sampling_values = attrgetter(*_LOGGED), attrgetter(*_LOGGED_SAMPLING, *_NAMED_SAMPLING)
_NEUTRAL_VALUES = _sampling_values(_NEUTRAL)
_MAX_LOGGED_FIELDS = 8
# A client pays for a reply, and for what it broke off itself. Otherwise it could leave just before the end.
_BILLED_STATUSES = (200, 408, 499)


class RequestRecord(Struct):
    route: str
    id: str = ""  # the caller's `x-request-id`, or else `reply_id`
    reply_id: str = field(default_factory=lambda: os.urandom(12).hex())  # unique, and not the caller's to choose
    arrived: float = field(default_factory=time.monotonic)
    traceparent: str | None = None
    key: str | None = None
    priority: int = 0  # the key's
    alias: str | None = None
    model: str = NONE
    served_name: str = NONE  # which of that model's names answered
    backend: str = NONE
    url: str | None = None  # of that backend's replica
    provenance: Mapping[str, Provenance] = {}  # of that name, by backend
    sampling: Sampling | None = None  # with the defaults of the model that answered
    max_tokens: int | None = None  # the budget that a replica got
    status: int = 200
    error: str | None = None
    failure: ApiError | None = None
    queue_seconds: float | None = None  # the longest wait for a slot, if it asked for one
    first_token_seconds: float | None = None  # from its arrival. Unknown for a reply that came in one piece
    usage: Usage = field(default_factory=Usage)
    prompt_length: int = 0  # with its images, for a stream that tells it before `usage` is counted
    failovers: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    ended_by: list[EndedBy] = field(default_factory=list)
    truncation: object = None
    fields_at_bound: set[str] = field(default_factory=set)
    notices: set[Notice] = field(default_factory=set)
    fails_on: FatalNotices | None = None  # as the request set it
    fails_on_by_default: FatalNotices | None = None
    image_digests: list[str] | None = None  # of a stored conversation's images in their order, as first seen
    turns: tuple[TurnResult, ...] = ()  # for each of the history's replies
    comparison: Comparison | None = None
    has_streamed: bool = False  # the client has been sent a part of a reply
    headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.id = self.id or self.reply_id

    def notify(self, *notices: Notice) -> None:
        self.notices.update(notices)

    def raise_for_notices(self) -> None:
        fatal = self.fails_on_by_default if self.fails_on is None else self.fails_on
        if fatal and (found := self.notices if fatal is True else self.notices.intersection(fatal)):
            raise NoticeError(found)

    @property
    def notices_field(self) -> dict[str, list[Notice]]:
        """For a reply's body, or a stream's last event."""
        return {"notices": sorted(self.notices)} if self.notices else {}

    @property
    def fingerprint(self) -> str | None:
        found = self.provenance.get(self.backend)
        return found.system_fingerprint if found else None

    @property
    def shown_sampling(self) -> dict[str, object]:
        """The temperature, the budget, and whatever else is not neutral."""
        sampling = self.sampling or _NEUTRAL
        shown: dict[str, object] = {"temperature": sampling.temperature, "max_tokens": self.max_tokens}
        if (values := _sampling_values(sampling)) != _NEUTRAL_VALUES:
            for name, value, neutral in zip(_LOGGED_SAMPLING + _NAMED_SAMPLING, values, _NEUTRAL_VALUES, strict=True):
                if value != neutral:
                    shown[name] = name in _NAMED_SAMPLING or value
        return shown

    def count_finish(self, finish: Finish, tokens: int, series: BackendMetrics) -> None:
        """Of one choice."""
        self.finish_reasons.append(finish.reason)
        self.ended_by.append(finish.ended_by)
        series.finishes[finish.reason].inc()
        series.output.observe(tokens)
        if truncation := finish.truncation:
            self.truncation = replace(truncation, unfinished_ids=(), unfinished_text="")  # a reply is never logged
            series.count_truncation(truncation)

    @property
    def turns_summary(self) -> str | None:
        """As in "3/4; edited"."""
        if not self.turns:
            return None
        misses = ", ".join(sorted(set(self.turns) - {"exact"}))
        return f"{self.turns.count('exact')}/{len(self.turns)}" + (f"; {misses}" if misses else "")

    def start_again(self) -> None:
        """Forgets an attempt on another model, of which the client has seen nothing."""
        self.backend, self.finish_reasons, self.truncation, self.notices = NONE, [], None, set()
        self.usage, self.turns, self.fields_at_bound = Usage(), (), set()
        self.url, self.ended_by, self.max_tokens, self.first_token_seconds = None, [], None, None

    def publish(self, metrics: Metrics) -> None:
        seconds = time.monotonic() - self.arrived
        if self.backend == NONE:
            metrics.requests.labels(self.model, NONE, self.status).inc()
        else:
            series = metrics.of(self.model, self.backend)
            series.requests[self.status].inc()
            series.duration.observe(seconds)
            for result in set(self.turns):
                metrics.history_turns.labels(self.model, result).inc(self.turns.count(result))
            if self.prompt_length:
                series.prompt_length.observe(self.prompt_length)
        if self.queue_seconds is not None:
            metrics.queue_time.labels(self.model).observe(self.queue_seconds)
        for notice in self.notices:
            metrics.notices.labels(self.model, notice).inc()
        if self.failure and self.failure.refusal:
            metrics.refusals.labels(self.model, self.failure.refusal).inc()
        self._count_for_key(metrics)
        self._log(seconds)

    def _log(self, seconds: float) -> None:
        fields = dict(zip(_LOGGED, _logged_values(self), strict=True))
        fields |= {"finish_reason": ",".join(self.finish_reasons) or None, "notices": sorted(self.notices)}
        fields["turns"] = self.turns_summary
        if failure := self.failure:
            fields |= {"param": failure.param, "message": failure.summary}
            fields |= {"refusal": failure.refusal} if failure.refusal else {}
        if self.served_name != self.model:
            fields["adapter"] = self.served_name
        if self.backend != NONE:
            fields["system_fingerprint"] = self.fingerprint
        if self.sampling:
            fields["ended_by"] = ",".join(self.ended_by) or None
            fields["sampling"] = self.shown_sampling
            fields["first_token_seconds"] = self.first_token_seconds and round(self.first_token_seconds, 4)
        if self.queue_seconds is not None:
            fields["queue_seconds"] = round(self.queue_seconds, 4)
        if self.fields_at_bound:
            fields["fields_at_bound"] = sorted(self.fields_at_bound)[:_MAX_LOGGED_FIELDS]
        log.info("request", **fields, **asdict(self.usage), seconds=round(seconds, 4))

    def _count_for_key(self, metrics: Metrics) -> None:
        key, usage = self.key or NONE, self.usage
        metrics.key_requests.labels(key, self.served_name, self.status).inc()
        if self.truncation or self.fields_at_bound:
            metrics.key_truncations.labels(key, self.served_name).inc()
        if self.status in _BILLED_STATUSES or isinstance(self.failure, NoticeError):
            counts = (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
            for kind, tokens in zip(TOKEN_KINDS, counts, strict=True):
                if tokens:
                    metrics.key_tokens.labels(key, self.served_name, kind).inc(tokens)
