"""What is known of one request. It ends as a log line, and never holds a prompt or a key."""

import os
import time

from msgspec import Struct, field
from msgspec.structs import asdict

from gateway.telemetry.logs import log
from gateway.telemetry.metrics import NONE, TOKEN_KINDS, Metrics
from gateway.types.errors import Refusal
from gateway.types.generation import Sampling
from gateway.types.job import Usage
from gateway.types.notice import Notice
from gateway.types.turn import Comparison, TurnResult

_LOGGED = ("id", "route", "key", "alias", "model", "backend", "status", "error", "truncation", "failovers")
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
    sampling: Sampling = Sampling()  # with the defaults of the model that answered
    status: int = 200
    error: str | None = None
    refusal: Refusal | None = None
    queue_seconds: float | None = None  # the longest wait for a slot, if it asked for one
    usage: Usage = field(default_factory=Usage)
    prompt_length: int = 0  # with its images, for a stream that tells it before `usage` is counted
    failovers: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    truncation: object = None
    fields_at_bound: set[str] = field(default_factory=set)
    notices: set[Notice] = field(default_factory=set)
    image_digests: list[str] | None = None  # of a stored conversation's images in their order, as first seen
    turns: tuple[TurnResult, ...] = ()  # for each of the history's replies
    comparison: Comparison | None = None
    has_streamed: bool = False  # the client has been sent a part of a reply
    headers: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.id = self.id or self.reply_id

    def notify(self, *notices: Notice) -> None:
        self.notices.update(notices)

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
        self._count_for_key(metrics)
        fields = {name: getattr(self, name) for name in _LOGGED}
        fields |= {"finish_reason": ",".join(self.finish_reasons) or None, "notices": sorted(self.notices)}
        fields["turns"] = self.turns_summary
        if self.refusal:
            metrics.refusals.labels(self.model, self.refusal).inc()
            fields["refusal"] = self.refusal
        if self.fields_at_bound:
            fields["fields_at_bound"] = sorted(self.fields_at_bound)[:_MAX_LOGGED_FIELDS]
        log.info("request", **fields, **asdict(self.usage), seconds=round(seconds, 4))

    def _count_for_key(self, metrics: Metrics) -> None:
        key, usage = self.key or NONE, self.usage
        metrics.key_requests.labels(key, self.served_name, self.status).inc()
        if self.truncation or self.fields_at_bound:
            metrics.key_truncations.labels(key, self.served_name).inc()
        if self.status in _BILLED_STATUSES:
            counts = (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
            for kind, tokens in zip(TOKEN_KINDS, counts, strict=True):
                if tokens:
                    metrics.key_tokens.labels(key, self.served_name, kind).inc(tokens)
