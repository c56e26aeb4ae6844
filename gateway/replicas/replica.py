"""One engine that can take traffic, and what is known of it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Literal, Protocol

from gateway.backends.base import Backend, EngineInfo
from gateway.prompt.budget import Window
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.replicas.capacity import CapacityLearner, Sent
from gateway.replicas.checks import checks_for
from gateway.replicas.status import Evidence, Health, Status, status_of
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import BackendMetrics
from gateway.verify.report import Finding

_WARNING_EVENTS = {
    "grammar": "grammar_not_enforced",
    "adapters": "adapter_missing",
    "agreement": "replica_disagrees",
    "images": "images_not_served",
    "engine_template": "template_differs",
}


class Queue(Protocol):
    """The one before a replica."""

    def dispatch(self) -> None: ...

    def urgency_for(self, replica: "Replica") -> float: ...


class Replica:
    def __init__(
        self, name: str, backend: Backend, tokenizer: ModelTokenizer, metrics: BackendMetrics, workers: int = 1
    ) -> None:
        self.name = name  # of its backend in the configuration; discovered replicas share it
        self.backend = backend
        self.tokenizer = tokenizer
        self.config, self.model = backend.context.config, backend.context.model
        self.metrics = metrics
        # The same in every gateway process, so that all rank the replicas alike.
        self.identity = (self.config.url or name).encode()
        self.evidence, self.status = Evidence(), Status()
        # Only one that is "ready" gets requests. One that drains is still watched, so it can return at once.
        self.state: Health | Literal["draining"] = "draining" if self.config.drain else "starting"
        self.divergence: float | None = None  # of its scores from the other replicas'
        self.counting = asyncio.Lock()  # held while it counts an image
        self.engine: EngineInfo | None = None
        self.window: Window | None = None
        self.capacity = 0  # generations that it is sent at once, as things stand
        self.weight = 0  # its nominal capacity, which does not move with its load
        self.learner = CapacityLearner(0, is_assumed=False)
        self.sent: dict[Sent, None] = {}  # an ordered set
        self.in_use = asyncio.Event()  # set when it stops being idle
        self.running = 0  # generations that were sent through it
        self.in_flight = 0  # those, and what its twins run on the same engine
        self.twins: set[Replica] = set()  # those that stood for its engine before a reload, or do so after one
        self.queue: Queue | None = None
        self.publish: Callable[[], None] | None = None  # its backend's gauges
        self.outside_load = 0.0  # generations that the engine has from others
        self.average_load = 0.0
        self.deltas = 0  # for all requests: while it grows, the engine runs
        self.reports_cached_tokens = False  # it has done so once
        self.suspect = False  # a request failed here, and the replica has not been looked at since
        self.has_token_mismatch = False
        self.health_check_requested = asyncio.Event()
        self._workers = workers

    def describe(self, engine: EngineInfo) -> None:
        self.engine = engine
        files, configured = self.tokenizer.files, self.model.context_length
        if files.pooler:  # an engine may take more than the model was trained on
            configured = min(files.pooler.max_tokens, configured or files.pooler.max_tokens)
        self.window = Window.of(engine, configured, files.is_encoder_decoder or files.pooler is not None)
        limit = self.config.max_concurrency or engine.slots
        self.weight = max(1, (limit or self.backend.default_concurrency) // self._workers)
        if (self.weight, not limit) != (self.learner.nominal, self.learner.is_assumed):
            self.learner = CapacityLearner(self.weight, is_assumed=not limit)
            self.update_capacity()

    def update_capacity(self) -> None:
        """After its learner has had news."""
        if self.capacity != self.learner.capacity:
            self.capacity = self.learner.capacity
            if self.queue and self.publish:
                self.queue.dispatch()
                self.publish()

    def take_slot(self) -> None:
        if not self.running:
            self.in_use.set()
        self.running += 1
        self.in_flight += 1
        self.metrics.in_flight.inc()
        for twin in self.twins:
            twin.in_flight += 1

    def free_slot(self) -> None:
        self.running -= 1
        self.in_flight -= 1
        self.metrics.in_flight.dec()
        for twin in self.twins:
            twin.in_flight -= 1
        for twin in self.twins:
            if twin.queue and twin.queue is not self.queue:
                twin.queue.dispatch()

    async def close(self) -> None:
        """Once its generations have ended."""
        while self.running:
            await asyncio.sleep(0.1)
        while self.twins:
            self.twins.pop().twins.discard(self)
        await self.backend.close()

    def update_status(self) -> None:
        """After its evidence or its configuration has changed. Logs what is new."""
        before, checks = self.status, checks_for(self.model, self.tokenizer)
        self.status = status = status_of(self.evidence, checks, self.model, self.backend.hides_adapters)
        self.state = "draining" if self.config.drain else status.health
        where = {"model": self.model.name, "backend": self.name, "url": self.config.url}
        warned = {finding.check for finding in before.findings if _is_warning(finding)}
        for finding in status.findings:
            if _is_warning(finding) and finding.check in _WARNING_EVENTS.keys() - warned:
                log.warning(_WARNING_EVENTS[finding.check], **where, problem=finding.summary, fix=finding.fix)
        if status.health != "starting" and (status.health, status.problem) != (before.health, before.problem):
            fields = {name: value for name, value in (where | {"problem": status.problem}).items() if value}
            (log.info if status.health == "ready" else log.error)(f"replica_{status.health}", **fields)

    def report_failure(self) -> None:
        """Only a check of the replica's own can eject it, so one bad request never does."""
        self.suspect = True
        self.health_check_requested.set()

    def report_full(self) -> None:
        """The engine has refused a generation, whose slot is still taken."""
        self.learner.refused(time.monotonic(), self.in_flight - 1)
        self.update_capacity()

    def report_token_mismatch(self) -> None:
        self.metrics.mismatches.inc()
        self.has_token_mismatch = True
        self.health_check_requested.set()


def _is_warning(finding: Finding) -> bool:
    return finding.status == "warning" or (finding.status, finding.check) == ("failed", "agreement")


def share_slots(leaving: Iterable[Replica], arriving: Iterable[Replica]) -> None:
    """An engine's limit holds for all that it runs, whichever configuration sent it."""
    by_address: dict[bytes, list[Replica]] = {}
    for old in leaving:
        by_address.setdefault(old.identity.rstrip(b"/"), []).append(old)
    for new in arriving:
        for old in by_address.get(new.identity.rstrip(b"/"), ()):
            old.twins.add(new)
            new.twins.add(old)
            old.in_flight += new.running
            new.in_flight += old.running
