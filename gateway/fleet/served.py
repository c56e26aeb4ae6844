"""One model as it is served: its tokenizer, the verdict on its files, and its replicas."""

import asyncio
import time
from collections.abc import Iterable
from functools import cached_property, partial
from weakref import WeakSet

from msgspec.structs import asdict

from gateway.backends import backend_class
from gateway.config.schema import Defaults, ModelConfig
from gateway.model.generation_config import read_defaults
from gateway.prompt.budget import Window
from gateway.prompt.inputs import InputEncoder
from gateway.prompt.limit import PromptLimit
from gateway.prompt.prompter import Prompter
from gateway.replicas.agreement import Agreement
from gateway.replicas.group import ReplicaGroup
from gateway.replicas.replica import Replica, share_slots
from gateway.routing.image_tokens import ImageCounter
from gateway.routing.scheduler import Scheduler
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import ApiError
from gateway.types.provenance import Provenance
from gateway.verify.report import Finding, failures

Groups = dict[str, ReplicaGroup]
_ASSUMED_CONTEXT = 2**17  # used while neither the model's files nor a replica give a context length


class ServedModel:
    def __init__(self, config: ModelConfig, tokenizer: Prompter | InputEncoder, metrics: Metrics, workers: int) -> None:
        self.config = config
        self.tokenizer, self.task = tokenizer, tokenizer.files.task
        self.scheduler = Scheduler(config.routing, metrics.queued.labels(config.name), workers)
        self.findings: list[Finding] = []
        self.groups: Groups = {}
        self.provenance: dict[str, dict[str, Provenance]] = {}  # by served name, and then by backend
        self.open_requests = 0
        self.needs_text = False  # some backend takes text, not ids
        self._failed: list[Finding] = []
        self._agreement = Agreement()
        self._next_review: asyncio.TimerHandle | None = None
        self._departed: WeakSet[Replica] = WeakSet()  # no longer used, but they may still run generations
        self._unpublished: set[str] = set()  # groups
        self._is_retired = False
        self._metrics = metrics
        self._workers = workers
        metrics.count_refusals_from_zero(config.name)

    def can_serve(self, served_name: str) -> bool:
        """Whether a ready replica serves this name: the model's own, or an adapter's."""
        return any(served_name == self.config.name or served_name in r.status.adapters for r in self.scheduler.ready)

    @property
    def widest_window(self) -> Window | None:
        windows = [replica.window for replica in self.scheduler.ready or self.scheduler.replicas if replica.window]
        return max(windows, key=lambda window: window.max_prompt_tokens, default=None)

    @property
    def capacity(self) -> int:
        return sum(replica.capacity for replica in self.scheduler.ready)

    @property
    def context_length(self) -> int | None:
        window = self.widest_window
        return window.context_length if window else self.config.context_length or self.tokenizer.files.context_length

    @property
    def outer_window(self) -> Window | None:
        """No replica takes a longer prompt than this, ready or not. None until every replica has reported its own."""
        windows = [replica.window for replica in self.scheduler.replicas if replica.window]
        if not windows or len(windows) < len(self.scheduler.replicas):
            return None
        return max(windows, key=lambda window: window.max_prompt_tokens)

    def prompt_limit(self, outer_window: Window | None) -> PromptLimit:
        length = outer_window.context_length if outer_window else self.context_length or _ASSUMED_CONTEXT
        return PromptLimit.beyond(length, self.tokenizer.longest_token)

    def require_verified(self) -> None:
        if self._failed:
            first = self._failed[0]
            message = f"This model's files failed the check `{first.check}`: {first.summary}. {first.fix or ''}".strip()
            raise ApiError(503, "model_not_verified", message, headers={"x-should-retry": "false"})

    async def create_series(self, config: ModelConfig) -> None:
        """Ahead of `start_groups`, which would otherwise hold the event loop for a millisecond for each backend."""
        for name, _ in config.named_backends():
            self._metrics.of(config.name, name)
            await asyncio.sleep(0)

    def start_groups(self, config: ModelConfig) -> Groups:
        """The groups for a configuration. New ones begin to verify, but get no traffic before `switch_to`."""
        groups = {}
        for name, backend in config.named_backends():
            group = self.groups.get(name)
            if group is None or not group.can_become(config, backend):
                changed = partial(self._changed, name)
                group = ReplicaGroup(name, config, self.tokenizer, self._metrics, self._workers, changed)
            groups[name] = group
        return groups

    def switch_to(self, config: ModelConfig, findings: list[Finding], groups: Groups) -> list[ReplicaGroup]:
        """Gives the groups that are no longer used."""
        unused = [group for name, group in self.groups.items() if groups.get(name) is not group]
        self.config, self.scheduler.config, self.groups = config, config.routing, groups
        self.findings, self._failed = findings, failures(findings)
        self.needs_text = any(backend_class(backend.type).takes_text for backend in config.backends)
        backends = dict(config.named_backends())
        for name, group in groups.items():
            group.reconfigure(config, backends[name])
        self._note_provenance(config)
        if self._failed:
            for name, _ in config.named_backends():
                self._metrics.of(config.name, name).show_replicas(["quarantined"], 0, verified=False)
        self._changed(*groups)
        return unused

    def _note_provenance(self, config: ModelConfig) -> None:
        before, self.provenance = self.provenance, {}
        for served, adapter in {config.name: None, **{a.name: a.path or a.name for a in config.adapters}}.items():
            self.provenance[served] = {}
            for name, backend in config.named_backends():
                self.provenance[served][name] = found = self.tokenizer.provenance(config, backend, adapter)
                if found not in before.get(served, {}).values():
                    log.info("serving", name=served, backend=name, **asdict(found))

    def hand_over(self, successors: Iterable["ServedModel"]) -> None:
        """To the models that a reload has made, so that they count what this one still runs on their engines."""
        leaving = {*self.scheduler.replicas, *self._still_running(self.scheduler.replicas)}
        share_slots(leaving, (replica for model in successors for replica in model.scheduler.replicas))

    async def retire(self) -> None:
        """Requests that have begun keep their replicas to the end, failover included."""
        self._is_retired = True
        while self.open_requests:
            await asyncio.sleep(0.1)
        await asyncio.gather(*(group.close() for group in self.groups.values()))

    def _changed(self, *group_names: str) -> None:
        replicas = [replica for group in self.groups.values() for replica in group.replicas]
        if replicas != self.scheduler.replicas:
            self._use(replicas)
        judged = self._review()
        self.scheduler.dispatch_waiting()
        self._publish_soon(*group_names, *(replica.name for replica in judged))

    def _publish_soon(self, *group_names: str) -> None:
        if not self._unpublished:
            asyncio.get_running_loop().call_soon(self._publish)
        self._unpublished.update(group_names)

    def _use(self, replicas: list[Replica]) -> None:
        before, self.scheduler.replicas = set(self.scheduler.replicas), replicas
        share_slots(self._still_running(before.difference(replicas)), set(replicas) - before)
        for replica in replicas:
            replica.queue, replica.publish = self.scheduler, partial(self._publish_soon, replica.name)

    def _still_running(self, leaving: Iterable[Replica]) -> list[Replica]:
        """Of these, and of all that left before them."""
        for replica in leaving:
            self._departed.update((replica, *replica.twins))
        return [replica for replica in self._departed if replica.running]

    def _review(self) -> list[Replica]:
        agreement, required = self._agreement, self.config.require_agreement
        expects_more = not all(group.is_resolved for group in self.groups.values())
        judged = agreement.review(self.scheduler.replicas, required=required, expects_more=expects_more)
        if self._next_review:
            self._next_review.cancel()
        if agreement.deadline:
            seconds = agreement.deadline - time.monotonic()
            self._next_review = asyncio.get_running_loop().call_later(seconds, self._changed)
        return judged

    def _publish(self) -> None:
        names, self._unpublished = self._unpublished, set()
        if not self._is_retired:  # the model that replaced it writes the same metrics
            for name in names & self.groups.keys():
                self.groups[name].publish()


class ChatModel(ServedModel):
    def __init__(self, config: ModelConfig, prompter: Prompter, metrics: Metrics, workers: int) -> None:
        super().__init__(config, prompter, metrics, workers)
        self.prompter = prompter
        self.image_counter = ImageCounter(self.scheduler)

    @cached_property
    def publisher_defaults(self) -> Defaults:
        return read_defaults(self.prompter.files)


class EmbeddingModel(ServedModel):
    """It embeds or reranks."""

    def __init__(self, config: ModelConfig, encoder: InputEncoder, metrics: Metrics, workers: int) -> None:
        super().__init__(config, encoder, metrics, workers)
        self.encoder = encoder
        self.input_count = metrics.inputs.labels(config.name)
        self.truncation_count = metrics.input_truncations.labels(config.name)


def served_model(
    config: ModelConfig, tokenizer: Prompter | InputEncoder, metrics: Metrics, workers: int
) -> ServedModel:
    if isinstance(tokenizer, Prompter):
        return ChatModel(config, tokenizer, metrics, workers)
    return EmbeddingModel(config, tokenizer, metrics, workers)
