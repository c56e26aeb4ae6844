"""All models by name. A change of configuration is made whole, or not at all."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.backends.embedded import in_daemon_thread
from gateway.config.schema import AliasConfig, KeyConfig, ModelConfig
from gateway.fleet.hosted import HostedModel
from gateway.fleet.memory import settle_memory
from gateway.fleet.names import Names, Target
from gateway.fleet.served import Groups, ServedModel, served_model
from gateway.fleet.tasks import require_alike_targets
from gateway.fleet.tokenizers import Once, Tokenizers, tokenizer_settings
from gateway.model.adapter import read_adapters
from gateway.model.generation_config import read_defaults
from gateway.telemetry.logs import log
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import OutageError, SetupError, invalid, no_replica
from gateway.types.job import Job
from gateway.types.pooling import Task
from gateway.verify.report import Finding, failures

_Loaded = tuple[ModelConfig, ServedModel, list[Finding]]
_Agree = Callable[[str | None], str | None]
_VERDICT_SECONDS = 20  # a reload waits this long for new replicas to be verified, so that service is not interrupted


class Fleet:
    def __init__(self, metrics: Metrics, workers: int, once: Once | None = None) -> None:
        self.models: dict[str, ServedModel] = {}
        self.hosted: dict[str, HostedModel] = {}
        self.names = Names()
        self.metrics = metrics
        self._workers = workers
        self._retiring: set[asyncio.Task[None]] = set()
        self._tokenizers = Tokenizers(once)

    @property
    def is_ready(self) -> bool:
        """A hosted model counts only where there is no other, or a gateway that starts would send it everything."""
        return any(model.scheduler.ready for model in self.models.values()) if self.models else bool(self.hosted)

    def find(self, name: str, key: KeyConfig | None) -> ServedModel:
        """For routes that only describe a model. For a weighted split, gives the model with the most weight."""
        return self.model_of(self.names.resolve(name, key)[0])

    def targets_of(self, job: Job, key: KeyConfig | None, *, by_opening: bool = True) -> list[Target]:
        """The model that gets the job, then its fallbacks. Token ids never reach another vocabulary."""
        targets = self.names.resolve(job.model, key, job.input, job.preferred_model, by_opening=by_opening)
        if targets[0].alias is None or (parameter := job.ids_parameter) is None:
            return targets
        if parameter != "unfinished_ids":  # a continuation goes to the model that wrote them
            self.require_one_vocabulary(targets[0], parameter)
        return [target for target in targets if self._vocabulary_of(target) == self._vocabulary_of(targets[0])]

    def require_one_vocabulary(self, target: Target, parameter: str) -> None:
        """The client of a split cannot know which model will read its ids."""
        if (alias := target.alias) and len(set(map(self._vocabulary_of, self.names.sides_of(alias)))) > 1:
            problem = f"has token ids, and `{alias.name}` leads to models with different vocabularies. Name one of them"
            raise invalid(parameter, problem)

    def _vocabulary_of(self, target: Target) -> bytes:
        if target.model in self.hosted:  # unknown, so like no other
            return target.model.encode()
        return self.model_of(target).tokenizer.vocabulary.fingerprint

    def model_of(self, target: Target) -> ServedModel:
        if target.model in self.hosted:
            problem = f"`{target.name}` is hosted by someone else, so the gateway does not have its tokenizer"
            raise invalid("model", problem, "hosted_model")
        if target.model not in self.models:
            raise no_replica(f"The model `{target.name}` was removed while this request waited.", 1)
        return self.models[target.model]

    async def start(self, configs: Sequence[ModelConfig], aliases: Sequence[AliasConfig], snapshot: int) -> None:
        loaded = await self._load_all(configs, aliases, snapshot)
        for config, model, findings in loaded:
            model.switch_to(config, findings, {} if failures(findings) else model.start_groups(config))
            self.models[config.name] = model
        self._use_hosted(configs)
        self._use_names(Names(configs, aliases, _tasks(loaded, configs)))

    async def first_verdicts(self) -> None:
        await asyncio.gather(*(group.first_verdicts() for m in self.models.values() for group in m.groups.values()))

    async def reload(
        self, configs: Sequence[ModelConfig], aliases: Sequence[AliasConfig], snapshot: int, agree: _Agree
    ) -> None:
        """`agree` takes this worker's objection, and gives that of all workers. To cancel it changes nothing."""
        loads_before = self._tokenizers.loads
        try:
            await self._reload(configs, aliases, snapshot, agree)
        finally:
            self._tokenizers.keep_only(model.tokenizer for model in self.models.values())
            if self._tokenizers.loads > loads_before:  # even if the reload was refused
                _settle_memory_soon()

    async def _reload(
        self, configs: Sequence[ModelConfig], aliases: Sequence[AliasConfig], snapshot: int, agree: _Agree
    ) -> None:
        if _engines(configs) != _engines(model.config for model in self.models.values()):
            raise SetupError("it changes an in-process engine or its model, which takes a restart")
        loaded = await self._load_all(configs, aliases, snapshot)
        for config, model, findings in loaded:
            old = self.models.get(config.name)
            if (failed := failures(findings)) and not (old and failures(old.findings)):
                raise SetupError(f"{config.name} fails the check `{failed[0].check}`: {failed[0].summary}")
            if old and old.groups and old is not model and any(backend.in_process for backend in config.backends):
                raise SetupError(
                    f"{config.name} has an in-process engine, so a new template or tokenizer takes a restart"
                )

        planned: list[Groups] = []
        names = Names(configs, aliases, _tasks(loaded, configs))
        try:
            planned.extend({} if failures(found) else model.start_groups(config) for config, model, found in loaded)
            with suppress(TimeoutError):
                async with asyncio.timeout(_VERDICT_SECONDS):
                    remote = (group for groups in planned for group in groups.values() if not group.config.in_process)
                    await asyncio.gather(*(group.first_verdicts() for group in remote))
            if problem := agree(self._outage(names, loaded, planned)):
                raise OutageError(problem)
        except BaseException:
            for (_, model, _), groups in zip(loaded, planned, strict=False):
                for group in set(groups.values()) - set(model.groups.values()):
                    self._in_background(group.close())
            raise

        for model_name, backend in _series(m.config for m in self.models.values()) - _series(configs):
            self.metrics.of(model_name, backend).is_shown = False
        before, self.models = self.models, {config.name: model for config, model, _ in loaded}
        self._use_hosted(configs)
        self._use_names(names)
        for (config, model, findings), groups in zip(loaded, planned, strict=True):
            for unused in model.switch_to(config, findings, groups):
                self._in_background(unused.close())
        for name, model in before.items():
            if self.models.get(name) is not model:
                model.hand_over(new for each, new in self.models.items() if before.get(each) is not new)
                self._in_background(model.retire()).add_done_callback(_settle_memory_soon)

    async def close(self) -> None:
        await asyncio.gather(*self._retiring, *(model.retire() for model in (self.models | self.hosted).values()))

    def _use_hosted(self, configs: Sequence[ModelConfig]) -> None:
        for model in self.hosted.values():
            self._in_background(model.retire())
        self.hosted = {config.name: HostedModel(config, self.metrics) for config in configs if config.upstream}

    def _use_names(self, names: Names) -> None:
        self.names = names
        for alias in names.aliases.values():
            self.metrics.count_fallbacks_from_zero(alias.name, alias.fallbacks)

    def _outage(self, names: Names, loaded: list[_Loaded], planned: list[Groups]) -> str | None:
        """Says so if requests that are served now would go to a model or adapter with no ready replica."""
        problems = {
            served: _why_not_ready(served, config, groups)
            for (config, _, _), groups in zip(loaded, planned, strict=True)
            for served in config.served_names
        }
        for name in names.allowed(None):
            was_ready = {
                target.name: target.model in self.hosted or self.models[target.model].can_serve(target.name)
                for target in self.names.targets(name)
            }
            for target in names.targets(name):
                if problems.get(target.name) and was_ready.get(target.name, any(was_ready.values())):
                    who = f"{name} would lead to {target.name}, which" if target.alias else name
                    return f"{who} would have no ready replica ({problems[target.name]}). SIGHUP tries again"
        return None

    async def _load_all(
        self, configs: Sequence[ModelConfig], aliases: Sequence[AliasConfig], snapshot: int
    ) -> list[_Loaded]:
        loaded = [await self._load(config, aliases, snapshot) for config in configs if not config.upstream]
        require_alike_targets(aliases, _tasks(loaded, configs), configs)
        return loaded

    async def _load(self, config: ModelConfig, aliases: Sequence[AliasConfig], snapshot: int) -> _Loaded:
        try:
            tokenizer, findings = await self._tokenizers.get(config, snapshot)
            model = self.models.get(config.name)
            if model is None or model.tokenizer is not tokenizer:
                model = served_model(config, tokenizer, self.metrics, self._workers)
            if _reads_generation_config(config, aliases):
                read_defaults(model.tokenizer.files)  # so that a bad value is found now, and not by a request
            await in_daemon_thread(partial(read_adapters, config, model.tokenizer.files))
        except SetupError as error:
            raise SetupError(f"model {config.name}: {error}") from None
        for finding in findings:
            if finding.status in ("failed", "warning") and finding not in model.findings:
                _log_finding(config.name, finding)
        await model.create_series(config)
        return config, model, findings

    def _in_background(self, closing: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(closing)
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        return task


def _tasks(loaded: list[_Loaded], configs: Sequence[ModelConfig]) -> dict[str, Task]:
    declared: dict[str, Task] = {config.name: config.task or "generate" for config in configs}
    return declared | {config.name: model.task for config, model, _ in loaded}


def _settle_memory_soon(_retired: object = None) -> None:
    """After a delay, since the caller and tasks that were just cancelled still refer to the model."""
    asyncio.get_running_loop().call_later(0.2, settle_memory)


def _why_not_ready(served_name: str, config: ModelConfig, groups: Groups) -> str | None:
    """None if a replica can serve the name. Also None if every backend drains, since the operator chose that."""
    wanted = [name for name, backend in config.named_backends() if not backend.drain]
    replicas = [replica for name in wanted if name in groups for replica in groups[name].replicas]
    if not wanted:
        return None
    if not (ready := [replica for replica in replicas if replica.status.health == "ready"]):
        return "; ".join(f"{r.name}: {r.status.problem or r.status.health}" for r in replicas) or "no address was found"
    if (
        served_name == config.name
        or "adapters" in config.accept
        or any(served_name in r.status.adapters for r in ready)
    ):
        return None
    return "none has shown that it has this adapter"


def _reads_generation_config(config: ModelConfig, aliases: Sequence[AliasConfig]) -> bool:
    names = set(config.served_names)
    layers = [config.defaults, *(alias.defaults for alias in aliases if names & {*alias.weights, *alias.fallbacks})]
    return any(layer and layer.generation_config for layer in layers)


def _engines(configs: Iterable[ModelConfig]) -> dict[tuple[str, str], object]:
    return {
        (config.name, name): (
            replace(backend, drain=False),
            config.context_length,
            config.adapters,
            tokenizer_settings(config),
        )
        for config in configs
        for name, backend in config.named_backends()
        if backend.in_process
    }


def _series(configs: Iterable[ModelConfig]) -> set[tuple[str, str]]:
    return {(config.name, name) for config in configs for name, _ in config.named_backends()}


def _log_finding(model: str, finding: Finding) -> None:
    where = {"model": model, "check": finding.check, "problem": finding.summary}
    if finding.status == "failed":
        log.error("check_failed", **where, cause=finding.cause, fix=finding.fix)
    else:
        log.warning("check_warning", **where)
