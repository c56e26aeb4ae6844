"""Runs the requests on one side, through the pipeline that serves them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.access.caller import Caller, Resources
from gateway.backends import require_installed
from gateway.config.schema import Config, ModelConfig
from gateway.fleet.fleet import Fleet
from gateway.output.conformance import call_fault, whole_calls
from gateway.pipeline.run import run_job
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError, SetupError
from gateway.types.generation import Sampling
from gateway.types.job import Job, Texts
from gateway.types.settings import SamplingSettings
from gateway.types.update import CallStart, Update
from gateway.verify.report import failures

T = TypeVar("T")
R = TypeVar("R")


class Reply(Struct, frozen=True):
    """A greedy one."""

    error: str | None = None
    text: str = ""  # with its reasoning and calls
    ids: list[int] = []
    prompt_ids: list[int] | None = None  # None where ids do not tell the whole prompt
    is_cut: bool = False
    has_invalid_call: bool = False


def side_named(name: str, config: Config) -> tuple[ModelConfig, str]:
    """The model, with only the backend that is meant, and the name that reaches it."""
    sides: dict[str, list[tuple[ModelConfig, str]]] = {}
    for model in config.models:
        for backend_name, backend in model.named_backends():
            alone = replace(model, backends=(replace(backend, name=backend_name, drain=False),))
            sides.setdefault(backend_name, []).append((alone, model.name))
            sides |= {f"{served}/{backend_name}": [(alone, served)] for served in model.served_names}
    sides |= {served: [(model, served)] for model in config.models for served in model.served_names}
    if len(sides.get(name, ())) != 1:
        choices = ", ".join(sorted(each for each, found in sides.items() if len(found) == 1))
        raise SetupError(f"{name} is not one model or one backend of this file. Choose from: {choices}")
    return sides[name][0]


class Side:
    def __init__(self, name: str, fleet: Fleet, concurrency: int) -> None:
        self._name, self._fleet, self._shared = name, fleet, Resources(fleet.metrics)
        model = next(iter(fleet.models.values()), None)
        self.vocabulary = model.tokenizer.vocabulary.fingerprint if model else None
        self.fingerprints = sorted(
            {each.system_fingerprint for each in model.provenance[name].values()} if model else ()
        )
        self._turns = asyncio.Semaphore(min(concurrency, model.capacity) if model else concurrency)

    async def each(self, run: Callable[[T], Awaitable[R]], items: Sequence[T], advance: Callable[[], None]) -> list[R]:
        async def in_turn(item: T) -> R:
            async with self._turns:
                result = await run(item)
            advance()
            return result

        return await asyncio.gather(*map(in_turn, items))

    async def answer(self, job: Job) -> Reply:
        try:
            update = await self._run(_one_choice(job))
        except ApiError as error:
            return Reply(error.message)
        assert update.finish is not None
        text = "".join([f"{part.name}: " if isinstance(part, CallStart) else part.text for part in update.parts])
        has_images = isinstance(job.input, Conversation) and job.input.image_parts
        ids, is_cut = update.finish.tokens.ids if update.finish.tokens else [], update.finish.truncation is not None
        is_invalid = await asyncio.to_thread(_has_invalid_call, job, update)
        return Reply(None, text, ids, None if has_images else update.prompt_ids, is_cut, is_invalid)

    async def score(self, prompt: list[int], reply: list[int]) -> list[float]:
        """The logprob of each of the reply's tokens after this prompt. Raises an ApiError if the engine cannot tell."""
        job = Job(
            model=self._name,
            input=Texts([prompt + reply]),
            size=8 * len(prompt),
            settings=SamplingSettings(temperature=0),
            sampling=Sampling(prompt_logprobs=0),
            max_tokens=1,
            echoes_prompt=True,
            prompt_parameter="prompt",
        )
        return [token.logprob for token in ((await self._run(job)).prompt or [])[len(prompt) :]]

    async def _run(self, job: Job) -> Update:
        caller = Caller(None, RequestRecord("compare", fails_on=False), self._shared)
        try:
            return (await run_job(self._fleet, replace(job, model=self._name), caller, _nowhere))[0]
        finally:
            caller.let_go()


@asynccontextmanager
async def started(model: ModelConfig, name: str, concurrency: int) -> AsyncIterator[Side]:
    for backend in model.backends:
        require_installed(backend.type)
    fleet = Fleet(Metrics(), 1)
    try:
        await fleet.start([model], (), 0)
        for served in fleet.models.values():
            await asyncio.gather(*(group.first_verdicts(patient=True) for group in served.groups.values()))
            if not served.can_serve(name):
                problems = [f"{each.check}: {each.summary}" for each in failures(served.findings)]
                problems += [f"{each.name}: {each.status.problem}" for each in served.scheduler.replicas]
                raise SetupError(f"{name} has no ready replica. {' '.join(problems)}. `gateway verify` says more")
        yield Side(name, fleet, concurrency)
    finally:
        await fleet.close()


def _one_choice(job: Job) -> Job:
    """Of the first prompt."""
    given = replace(job.input, prompts=job.input.prompts[:1]) if isinstance(job.input, Texts) else job.input
    return replace(
        job,
        input=given,
        sampling=replace(job.sampling, logprobs=None, prompt_logprobs=None, return_token_ids=False),
        choices_per_prompt=1,
        streamed=False,
        echoes_prompt=False,
    )


def _has_invalid_call(job: Job, update: Update) -> bool:
    offered = (job.input.tools if isinstance(job.input, Conversation) else None) or ()
    tools = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in offered}
    truncation = update.finish.truncation if update.finish else None
    return any(call_fault(tools, *call) for call in whole_calls(update.parts, truncation))


async def _nowhere(_: Update) -> None:
    pass
