"""What is known of one request. It ends as a log line, and never holds a prompt or a key."""

import random
import time

from msgspec import Struct, field

from gateway.telemetry.logs import log
from gateway.telemetry.metrics import NONE, Metrics


class RequestRecord(Struct):
    route: str
    id: str = field(default_factory=lambda: f"{random.getrandbits(96):024x}")
    arrived: float = field(default_factory=time.monotonic)
    traceparent: str | None = None
    key: str | None = None
    model: str = NONE
    backend: str = NONE
    status: int = 200
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    failovers: int = 0
    finish_reasons: list[str] = field(default_factory=list)
    truncation: object = None
    notices: set[str] = field(default_factory=set)
    headers: dict[str, str] = field(default_factory=dict)

    def publish(self, metrics: Metrics) -> None:
        seconds = time.monotonic() - self.arrived
        if self.backend == NONE:
            metrics.requests.labels(self.model, NONE, self.status).inc()
        else:
            series = metrics.of(self.model, self.backend)
            series.requests[self.status].inc()
            series.duration.observe(seconds)
        log.info(
            "request",
            id=self.id,
            route=self.route,
            key=self.key,
            model=self.model,
            backend=self.backend,
            status=self.status,
            error=self.error,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
            finish_reason=",".join(self.finish_reasons) or None,
            truncation=self.truncation,
            notices=sorted(self.notices),
            failovers=self.failovers,
            seconds=round(seconds, 4),
        )
