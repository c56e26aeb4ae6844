"""Prometheus metrics. Label values come from the configuration or from the fixed sets here."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from typing import Final, Literal, TypeVar, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)

from gateway.types.errors import Refusal
from gateway.types.notice import Notice
from gateway.types.turn import TurnResult
from gateway.types.update import CallFault, Cause, Cut, Diagnosis, Truncation

M = TypeVar("M", Counter, Histogram)
NONE = "none"  # the model or backend of a request that never got one
STATUSES = (200, 400, 401, 403, 404, 408, 413, 429, 499, 500, 502, 503, 504)
FINISH_REASONS = ("stop", "length", "tool_calls")
CAUSES, CUTS = get_args(Cause), get_args(Cut)
FallbackReason = Literal["overload", "failure", "context_length"]
STATES = ("starting", "ready", "down", "quarantined", "draining")
TOKEN_KINDS = ("prompt", "completion", "cached")

_REPLICA_GAUGES = (
    "gateway_replicas",
    "gateway_capacity_requests",
    "gateway_tokenizer_verified",
    "gateway_replica_divergence",
    "gateway_disagreeing_replicas",
    "gateway_missing_adapters",
)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2)
_TOKENS = (4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 131072)
_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1)


def _remembering(metric: M) -> M:
    """The library takes a lock and checks each value whenever a series is looked up. None is ever removed."""
    metric.labels = cache(metric.labels)  # type: ignore[method-assign]
    return metric


class Metrics:
    """Has its own registry, since vLLM fills the default one."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._backends: dict[tuple[str, str], BackendMetrics] = {}
        self._is_refused: dict[str, bool] = {}
        ProcessCollector(registry=registry)
        where = ("model", "backend")

        def counter(name: str, about: str, *labels: str) -> Counter:
            return _remembering(Counter(f"gateway_{name}_total", about, labels, registry=registry))

        def gauge(name: str, about: str, *labels: str, summed: bool = False) -> Gauge:
            mode: Final = "livesum" if summed else "livemin"
            return Gauge(f"gateway_{name}", about, labels, registry=registry, multiprocess_mode=mode)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            metric = Histogram(f"gateway_{name}", about, labels or where, registry=registry, buckets=buckets)
            return _remembering(metric)

        self.requests = counter("requests", "Requests, by how they ended.", *where, "status")
        self.finishes = counter("finish_reasons", "Finished choices.", *where, "finish_reason")
        self.truncations = counter(
            "truncations", "Choices cut by a limit, or broken by a stop.", *where, "cause", "cut"
        )
        self.diagnoses = counter("truncation_diagnoses", "Cut choices, by what to change.", "model", "diagnosis")
        self.loops = counter("loops", "Choices that were cut or stopped in a loop.", "model")
        self.invalid_calls = counter("invalid_calls", "Whole tool calls that cannot be run.", *where, "kind")
        self.tokens = counter("tokens", "Tokens read, written and found cached.", *where, "kind")
        self.key_requests = counter("key_requests", "Each key's requests.", "key", "model", "status")
        self.key_tokens = counter("key_tokens", "Tokens to bill each key for.", "key", "model", "kind")
        self.key_truncations = counter("key_truncations", "Each key's requests with a cut reply.", "key", "model")
        self.notices = counter("notices", "Requests with each notice.", "model", "notice")
        self.refusals = counter("refusals", "Requests that got a 429, by the limit they met.", "model", "reason")
        self.history_turns = counter(
            "history_turns", "Earlier replies in prompts, by whether in their own ids.", "model", "result"
        )
        self.inputs = counter("inputs", "Inputs embedded, and documents scored.", "model")
        self.input_truncations = counter("input_truncations", "Inputs that were cut to fit the model.", "model")
        self.mismatches = counter("token_mismatches", "Prompts that a backend counted differently.", *where)
        self.failovers = counter("failovers", "Generations moved off a failing backend.", *where, "kind")
        self.fallbacks = counter("fallbacks", "Requests that a fallback took over.", "alias", "model", "reason")
        self.reloads = counter("config_reloads", "Reloads of the configuration file.", "result")
        self.redis_failures = counter("redis_failures", "Calls that Redis did not answer.")
        self.dropped_lines = counter("log_lines_dropped", "Log lines that nobody read in time.")
        self.captures = counter("captures", "Requests that were to be captured.", "result")
        self.evictions = counter("store_evictions", "Stored entries that were removed to make room.")
        self._is_current = gauge("config_current", "0 while the configuration or a credential stands refused.")
        self.verified = gauge("tokenizer_verified", "1 if verified, with no replica quarantined.", *where)
        self.replicas = gauge("replicas", "Replicas in each state.", *where, "state")
        self.divergence = gauge("replica_divergence", "Mean difference from other replicas' logprobs, in nats.", *where)
        self.disagreeing = gauge("disagreeing_replicas", "Replicas that do not pass `agreement`.", *where)
        self.missing_adapters = gauge("missing_adapters", "The most adapters that one ready replica lacks.", *where)
        self.in_flight = gauge("in_flight_requests", "Generations running.", *where, summed=True)
        self.capacity = gauge("capacity_requests", "Generations that ready replicas admit.", *where, summed=True)
        self.kv_cache = gauge("kv_cache_usage_ratio", "Share of an in-process vLLM's KV cache in use.", *where)
        self.preemptions = counter("preemptions", "Generations that an in-process vLLM put back in its queue.", *where)
        self.queued = gauge("queued_requests", "Generations waiting for a replica.", "model", summed=True)
        self.open_requests = gauge("open_requests", "Requests that have not ended yet.", summed=True)
        self.held_bytes = gauge("held_bytes", "Memory that open requests have been granted.", summed=True)
        self.reserved = gauge("reserved_tokens", "Tokens charged to keys' limits before they were used.", summed=True)
        self.places = gauge("capped_requests", "Generations that hold or await a place of their key's.", summed=True)
        self.duration = histogram("request_duration_seconds", "From arrival to the last byte.", _SECONDS)
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to a token.", _SECONDS)
        self.per_token = histogram("time_per_output_token_seconds", "A choice's mean pace.", _TOKEN_SECONDS)
        self.output = histogram("output_tokens", "Length of finished choices.", _TOKENS)
        self.prompt_length = histogram("prompt_tokens", "Length of prompts.", _TOKENS, "model")
        self.queue_time = histogram("queue_seconds", "A request's longest wait for a slot.", _SECONDS, "model")
        self.budget_used = histogram("output_budget_used_ratio", "A choice's length over its limit.", _SHARES)
        for result in ("applied", "refused"):
            self.reloads.labels(result)
        self._is_current.set(1)
        self.count_refusals_from_zero(NONE)

    def count_reload(self, *, applied: bool) -> None:
        self.reloads.labels("applied" if applied else "refused").inc()
        self.show_refused("configuration", is_refused=not applied)

    def show_refused(self, source: str, *, is_refused: bool) -> None:
        self._is_refused[source] = is_refused
        self._is_current.set(not any(self._is_refused.values()))

    def count_key_from_zero(self, key: str, models: Iterable[str]) -> None:
        """Not for the other statuses, which would multiply the series of a gateway with many keys by four."""
        for model in models:
            self.key_requests.labels(key, model, 200)
            self.key_truncations.labels(key, model)
            for kind in TOKEN_KINDS:
                self.key_tokens.labels(key, model, kind)

    def count_refusals_from_zero(self, model: str) -> None:
        for status in STATUSES:
            self.requests.labels(model, NONE, status)
        for reason in get_args(Refusal):
            self.refusals.labels(model, reason)

    def count_fallbacks_from_zero(self, alias: str, models: Iterable[str]) -> None:
        for model, reason in product(models, get_args(FallbackReason)):
            self.fallbacks.labels(alias, model, reason)

    def of(self, model: str, backend: str) -> "BackendMetrics":
        if (model, backend) not in self._backends:
            self._backends[model, backend] = BackendMetrics(self, model, backend)
        return self._backends[model, backend]

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """A removed backend must not look down for ever, and a series in the workers' files cannot be deleted."""
        source = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            multiprocess.MultiProcessCollector(source := CollectorRegistry())  # type: ignore[no-untyped-call]
        shown = {where for where, series in list(self._backends.items()) if series.is_shown}
        for family in source.collect():
            if family.name in _REPLICA_GAUGES:
                family.samples = [s for s in family.samples if (s.labels["model"], s.labels["backend"]) in shown]
            yield family


class BackendMetrics:
    """One backend's series. All exist from the start, so that the first event shows in a rate."""

    def __init__(self, metrics: Metrics, model: str, backend: str) -> None:
        self._metrics = metrics
        self.backend = backend
        self.is_shown = False
        self._where = where = (model, backend)
        self.requests = {status: metrics.requests.labels(*where, status) for status in STATUSES}
        self.finishes = {reason: metrics.finishes.labels(*where, reason) for reason in FINISH_REASONS}
        self._truncations = {why: metrics.truncations.labels(*where, *why) for why in product(CAUSES, CUTS)}
        self._diagnoses = {name: metrics.diagnoses.labels(model, name) for name in get_args(Diagnosis)}
        self._loops = metrics.loops.labels(model)
        self.invalid_calls = {kind: metrics.invalid_calls.labels(*where, kind) for kind in get_args(CallFault)}
        for result in get_args(TurnResult):
            metrics.history_turns.labels(model, result)
        for notice in get_args(Notice):
            metrics.notices.labels(model, notice)
        metrics.queue_time.labels(model)
        self.prompt_length = metrics.prompt_length.labels(model)
        self.prompt_tokens = metrics.tokens.labels(*where, "prompt")
        self.completion_tokens = metrics.tokens.labels(*where, "completion")
        self.cached_tokens = metrics.tokens.labels(*where, "cached")
        self.mismatches = metrics.mismatches.labels(*where)
        self.retries = metrics.failovers.labels(*where, "retry")
        self.resumes = metrics.failovers.labels(*where, "resume")
        self.in_flight = metrics.in_flight.labels(*where)
        self.duration = metrics.duration.labels(*where)
        self.first_token = metrics.first_token.labels(*where)
        self.per_token = metrics.per_token.labels(*where)
        self.output = metrics.output.labels(*where)
        self.budget_used = metrics.budget_used.labels(*where)

    def count_truncation(self, truncation: Truncation) -> None:
        self._truncations[truncation.cause, truncation.cut].inc()
        self._diagnoses[truncation.diagnosis].inc()
        if truncation.looping:
            self._loops.inc()

    def show_replicas(self, states: list[str], capacity: int, verified: bool) -> None:
        self.is_shown = True
        for state in STATES:
            self._metrics.replicas.labels(*self._where, state).set(states.count(state))
        self._metrics.capacity.labels(*self._where).set(capacity)
        self._metrics.verified.labels(*self._where).set(verified)

    def show_weights(self, divergence: float | None, disagreeing: int, missing_adapters: int) -> None:
        if divergence is not None:  # 0 would claim a comparison that was never made
            self._metrics.divergence.labels(*self._where).set(divergence)
        self._metrics.disagreeing.labels(*self._where).set(disagreeing)
        self._metrics.missing_adapters.labels(*self._where).set(missing_adapters)

    def show_kv_cache(self, usage: float, preemptions: int = 0) -> None:
        """These two series exist only for a backend that reports them."""
        self._metrics.kv_cache.labels(*self._where).set(usage)
        self._metrics.preemptions.labels(*self._where).inc(preemptions)
