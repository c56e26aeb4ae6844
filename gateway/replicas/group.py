"""The replicas of one entry under `backends`: one, or one for each address of a DNS name."""

import asyncio
from bisect import insort
from collections.abc import Callable

from msgspec.structs import replace

from gateway.backends import create_backend
from gateway.backends.base import BackendContext
from gateway.config.schema import BackendConfig, ModelConfig
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.replicas.discovery import resolve
from gateway.replicas.replica import Replica
from gateway.replicas.supervisor import Supervisor
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.verify.report import failures

Callback = Callable[[], None]
_HANDOVER_SECONDS = 0.5  # between lookups, while a replica waits for its replacement


class ReplicaGroup:
    def __init__(
        self,
        name: str,
        model: ModelConfig,
        tokenizer: ModelTokenizer,
        metrics: Metrics,
        workers: int,
        changed: Callback,
    ) -> None:
        self.name = name
        self.config = config = dict(model.named_backends())[name]
        self.metrics = metrics.of(model.name, name)
        self._model = model
        self._tokenizer = tokenizer
        self._workers = workers
        self._changed = changed
        self._members: dict[str | None, tuple[Supervisor, asyncio.Task[None]]] = {}
        self.replicas: list[Replica] = []
        self._leaving: set[asyncio.Task[None]] = set()
        self._resolved = asyncio.Event()
        self._following = asyncio.create_task(self._follow_dns()) if config.discover else None
        if not config.discover:
            self._add(config.url)
            self._resolved.set()

    @property
    def is_resolved(self) -> bool:
        return self._resolved.is_set()

    async def first_verdicts(self, *, patient: bool = False) -> None:
        """`patient` also waits for the probes that a start does not wait for."""
        await self._resolved.wait()
        for supervisor, _ in list(self._members.values()):
            await supervisor.has_verdict.wait()
            if patient:
                await supervisor.verifier.first_tries(patient=True)

    def can_become(self, model: ModelConfig, config: BackendConfig) -> bool:
        """Without new replicas, which would have to be verified."""
        changed = replace(self.config, tier=config.tier, max_concurrency=config.max_concurrency, drain=config.drain)
        return changed == config and model.adapters == self._model.adapters

    def reconfigure(self, model: ModelConfig, config: BackendConfig) -> None:
        self._model, self.config = model, config
        for url, (supervisor, _) in self._members.items():
            supervisor.reconfigure(model, replace(config, url=url))

    def publish(self) -> None:
        states = [replica.state for replica in self.replicas]
        capacity = sum(replica.capacity for replica in self.replicas if replica.state == "ready")
        # Weights that disagree say nothing of the tokenizer.
        faults = {r: [each for each in failures(r.status.findings) if each.check != "agreement"] for r in self.replicas}
        is_quarantined = any(replica.status.health == "quarantined" and faults[replica] for replica in self.replicas)
        verified = not is_quarantined and any(r.status.findings and not faults[r] for r in self.replicas)
        self.metrics.show_replicas([*states], capacity, verified)
        wanted = 0 if "adapters" in self._model.accept else len(self._model.adapters)
        lacking = (wanted - len(r.status.adapters) for r in self.replicas if r.state == "ready")
        self.metrics.show_weights(
            divergence=max((r.divergence for r in self.replicas if r.divergence is not None), default=None),
            disagreeing=sum(map(_disagrees, self.replicas)),
            missing_adapters=max([0, *lacking]),
        )

    async def close(self) -> None:
        """Each replica is closed once its generations have ended."""
        if self._following:
            self._following.cancel()
        for url in list(self._members):
            self._remove(url)
        await asyncio.gather(*self._leaving)

    def _add(self, url: str | None) -> None:
        tokenizer, config = self._tokenizer, replace(self.config, url=url)
        context = BackendContext(config, self._model, tokenizer.files, tokenizer.vocabulary, self.metrics)
        replica = Replica(self.name, create_backend(context), tokenizer, self.metrics, self._workers)
        supervisor = Supervisor(replica, self._changed)
        self._members[url] = supervisor, asyncio.create_task(supervisor.run())
        insort(self.replicas, replica, key=lambda each: each.identity)

    def _remove(self, url: str | None) -> None:
        supervisor, supervising = self._members.pop(url)
        self.replicas.remove(supervisor.replica)
        supervising.cancel()
        supervisor.has_verdict.set()
        leaving = asyncio.create_task(supervisor.replica.close())
        self._leaving.add(leaving)
        leaving.add_done_callback(self._leaving.discard)

    async def _follow_dns(self) -> None:
        known, has_answered = None, True
        while True:
            urls = await resolve(self.config.url or "")
            if urls is None and has_answered:
                log.warning("discovery_failed", model=self._model.name, backend=self.name, url=self.config.url)
            has_answered = urls is not None
            is_news = not self.is_resolved or urls not in (None, known)
            if urls is not None and urls != known:
                known = urls
                log.info("replicas_discovered", model=self._model.name, backend=self.name, urls=sorted(urls))
                for new in urls - set(self._members):
                    self._add(new)
            for url in (gone := self._replaced(known or set())):
                self._remove(url)
            self._resolved.set()
            if is_news or gone:
                self._changed()
            interval = self._model.routing.health_interval_seconds
            await asyncio.sleep(min(interval, _HANDOVER_SECONDS) if self._members.keys() - (known or ()) else interval)

    def _replaced(self, listed: set[str]) -> list[str | None]:
        """Those that DNS no longer lists. One that works stays while all that could take over are being verified."""
        health = {url: supervisor.replica.status.health for url, (supervisor, _) in self._members.items()}
        successors = {health[url] for url in listed}
        is_needed = "starting" in successors and "ready" not in successors
        return [url for url in health if url not in listed and not (is_needed and health[url] == "ready")]


def _disagrees(replica: Replica) -> bool:
    return any(each.check == "agreement" and each.status in ("warning", "failed") for each in replica.status.findings)
