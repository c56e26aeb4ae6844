"""A request's way through the gateway, whichever endpoint it came by."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from random import random
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.fleet.fleet import Fleet
from gateway.fleet.hosted import HostedModel
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel, EmbeddingModel, ServedModel
from gateway.fleet.tasks import for_task
from gateway.pipeline.capture import Write, captured
from gateway.pipeline.choice import ChoiceWriter, Deliver
from gateway.pipeline.fallbacks import with_fallbacks
from gateway.pipeline.hosted.run import embed_hosted, generate_hosted
from gateway.pipeline.images import with_images
from gateway.pipeline.plan import Choice, Plan, can_plan_inline, make_plan
from gateway.pipeline.pooling import can_encode_inline, plan_batches, pool_batch
from gateway.pipeline.resolve import first_set, resolve
from gateway.pipeline.steering import SteeredChoiceWriter
from gateway.pipeline.tokenized import tokenized
from gateway.pipeline.turns.comparing import compare
from gateway.pipeline.turns.finding import History, with_history
from gateway.pipeline.turns.keeping import results_of
from gateway.pipeline.turns.splits import targets_of
from gateway.telemetry.record import RequestRecord
from gateway.types.job import Job, ResolvedJob
from gateway.types.pooling import PoolingJob, PoolingResult
from gateway.types.turn import TurnResult
from gateway.types.update import Reasoning, Update

T = TypeVar("T")
Part = TypeVar("Part")


async def run_job(fleet: Fleet, job: Job, caller: Caller, deliver: Deliver) -> list[Update]:
    """Gives each choice's last update. Unless the job is streamed, that is all of it, and `deliver` gets nothing."""
    caller.record.notify(*job.notices)
    attempt = partial(generate, fleet, job, caller, deliver)
    updates = await with_fallbacks(attempt, await targets_of(fleet, job, caller), caller, fleet.metrics)
    if caller.record.notices:
        caller.record.raise_for_notices()  # before anything is stored
    return updates


async def run_pooling_job(fleet: Fleet, job: PoolingJob, caller: Caller) -> list[PoolingResult]:
    """Gives a vector or a score for each input, in their order."""
    targets = fleet.names.resolve(job.model, caller.key, job.query or job.inputs[0])
    return await with_fallbacks(partial(embed, fleet, job, caller), targets, caller, fleet.metrics)


async def generate(fleet: Fleet, asked: Job, caller: Caller, deliver: Deliver, target: Target) -> list[Update]:
    record = caller.record
    found, name = model_for(fleet, target, record), asked.model or target.name
    if record.fails_on or record.fails_on_by_default:
        deliver = partial(_unless_noticed, record, deliver)
    model: ChatModel | HostedModel
    if isinstance(found, HostedModel):
        model = for_task(found, HostedModel, "generate", name)
    else:
        model = for_task(found, ChatModel, "generate", name)
    job = resolve(asked, model, target, caller)
    record.sampling = job.sampling
    write: Write
    async with _Admission(model, caller):
        await caller.charge_request()
        if isinstance(model, HostedModel):
            write = partial(generate_hosted, model, asked, job, target, caller)
            async with caller.place(model.config.routing.queue_timeout_seconds):
                return await (write(deliver) if job.includes_reasoning else _without_reasoning(write, deliver))
        job, history = await with_history(await with_images(job, model, caller), model, target, caller)
        planning = partial(_plan, job, model, history, record.key)
        plan, record.turns = await caller.run(planning, inline=can_plan_inline(job, model))
        record.notify(*plan.notices)
        record.raise_for_notices()
        caller.hold(plan.size)
        await caller.reserve_tokens(plan.prompt_tokens)
        if asked.is_comparable:
            record.comparison = await compare(asked, job, plan.prompt_tokens, caller)
        write = partial(_write_choices, plan, model, caller, history)
        if (captures := caller.shared.captures) and ((caller.key and caller.key.capture) or random() < captures.share):
            write = partial(captured, captures, asked, plan, model.prompter, record, write)
        if job.tokenizes:
            write = partial(tokenized, plan.parts[0], model, caller, write)
        if not job.includes_reasoning:
            write = partial(_without_reasoning, write)
        # With a task of its own, a token resumes only the coroutines below, and not the request's whole stack.
        return await (asyncio.create_task(write(deliver)) if job.streamed else write(deliver))


async def embed(fleet: Fleet, job: PoolingJob, caller: Caller, target: Target) -> list[PoolingResult]:
    record = caller.record
    found = model_for(fleet, target, record)
    if job.task == "embed" and not job.dimensions:
        job = replace(job, dimensions=first_set("dimensions", (target.defaults, found.config.defaults)))
    if isinstance(found, HostedModel):
        async with _Admission(for_task(found, HostedModel, job.task, job.model), caller):
            await caller.charge_request()
            async with caller.place(found.config.routing.queue_timeout_seconds):
                return await embed_hosted(found, job, caller)
    model = for_task(found, EmbeddingModel, job.task, job.model)
    async with _Admission(model, caller):
        await caller.charge_request()
        plan = await caller.run(partial(plan_batches, job, model, target, record), inline=can_encode_inline(job, model))
        record.notify(*plan.notices)
        record.raise_for_notices()
        caller.hold(plan.size)
        await caller.reserve_tokens(plan.prompt_tokens)
        batches = await _all_or_none(partial(pool_batch, job, model, caller), plan.parts, model, caller)
        return [result for batch in batches for result in batch]


def model_for(fleet: Fleet, target: Target, record: RequestRecord) -> ServedModel | HostedModel:
    """The target's model, under which the request is then reported."""
    model = fleet.hosted.get(target.model) or fleet.model_of(target)
    record.alias = target.alias.name if target.alias else None
    record.model, record.served_name = target.model, target.name
    record.provenance = model.provenance[target.name]
    layers = (target.defaults, model.config.defaults)
    record.fails_on_by_default = first_set("fail_on_notice", layers) if any(layers) else None
    return model


def _unless_noticed(record: RequestRecord, deliver: Deliver, update: Update) -> Awaitable[None]:
    record.raise_for_notices()
    return deliver(update)


async def _without_reasoning(write: Write, deliver: Deliver) -> list[Update]:
    def hidden(update: Update) -> Update:
        return replace(update, parts=[part for part in update.parts if not isinstance(part, Reasoning)])

    return list(map(hidden, await write(lambda update: deliver(hidden(update)))))


class _Admission(Struct):
    """Refuses before anything costly is done. Inside, a reload does not take the model's replicas away."""

    model: ServedModel | HostedModel
    caller: Caller

    async def __aenter__(self) -> None:
        if isinstance(self.model, ServedModel):
            self.model.require_verified()
            self.model.scheduler.refuse_if_overloaded(self.caller.record.key)
        self.model.open_requests += 1

    async def __aexit__(self, *_: object) -> None:
        self.model.open_requests -= 1


def _plan(
    job: ResolvedJob, model: ChatModel, history: History | None, key: str | None
) -> tuple[Plan[Choice], tuple[TurnResult, ...]]:
    plan = make_plan(job, model, key)
    return plan, results_of(plan.parts[0].prompt, history)


def _write_choices(
    plan: Plan[Choice], model: ChatModel, caller: Caller, history: History | None, deliver: Deliver
) -> Coroutine[None, None, list[Update]]:
    return _all_or_none(partial(_write_choice, model, caller, deliver, history), plan.parts, model, caller)


def _write_choice(
    model: ChatModel, caller: Caller, deliver: Deliver, history: History | None, choice: Choice
) -> Awaitable[Update]:
    kind = SteeredChoiceWriter if choice.parsing.may_hand_over else ChoiceWriter
    return kind(model, caller, deliver, history, choice).run()


async def _in_place(caller: Caller, model: ServedModel, run: Callable[[Part], Awaitable[T]], part: Part) -> T:
    async with caller.place(model.config.routing.queue_timeout_seconds):
        return await run(part)


async def _all_or_none(
    run: Callable[[Part], Awaitable[T]], parts: Sequence[Part], model: ServedModel, caller: Caller
) -> list[T]:
    """Runs a request's choices or batches."""
    if places := caller.key and caller.key.max_concurrency:
        run = partial(_in_place, caller, model, run)
    if len(parts) == 1:
        return [await run(parts[0])]
    # In the queue, a part would run out of time behind the others of its own request.
    turns = asyncio.Semaphore(max(1, min(model.capacity, places or model.capacity)))

    async def in_turn(part: Part) -> T:
        async with turns:
            return await run(part)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(part)) for part in parts]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
