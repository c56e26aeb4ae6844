"""For the routes that show or count a prompt. They also serve a model that failed its checks, to show why."""

from functools import partial

from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.fleet.fleet import Fleet
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel, EmbeddingModel, ServedModel
from gateway.fleet.tasks import for_task
from gateway.pipeline.images import with_images
from gateway.pipeline.plan import can_plan_inline, text_for_backends
from gateway.pipeline.pooling import uncut_ids
from gateway.pipeline.prompts import make_prompts
from gateway.pipeline.resolve import resolve
from gateway.pipeline.run import model_for
from gateway.pipeline.turns.finding import with_history
from gateway.pipeline.turns.keeping import results_of
from gateway.pipeline.turns.splits import targets_of
from gateway.prompt.limit import PromptTooLongError
from gateway.types.errors import invalid
from gateway.types.job import Job, Texts
from gateway.types.prompt import Prompt
from gateway.types.turn import respelt


async def find_model(fleet: Fleet, target: Target, caller: Caller) -> ServedModel:
    model_for(fleet, target, caller.record)
    await caller.charge_request()
    return fleet.model_of(target)


async def prompt_for(fleet: Fleet, job: Job, caller: Caller) -> tuple[ServedModel, Prompt]:
    target = (await targets_of(fleet, job, caller))[0]
    model = await find_model(fleet, target, caller)
    return model, await prompt_on(model, target, job, caller)


async def prompt_on(model: ServedModel, target: Target, asked: Job, caller: Caller) -> Prompt:
    try:
        if isinstance(model, EmbeddingModel) and isinstance(asked.input, Texts):
            if not asked.input.add_special_tokens:  # it is always served with them
                caller.record.notify("parameter_ignored")
            return Prompt(await caller.run(partial(uncut_ids, str(asked.input.prompts[0]), model, target)))
        chat = for_task(model, ChatModel, "generate", asked.model or target.name)
        job = await with_images(resolve(asked, chat, target, caller), chat, caller)
        job, history = await with_history(job, chat, target, caller)
        limit = chat.prompt_limit(chat.outer_window)
        prompt = await caller.run(lambda: next(make_prompts(job, chat, limit)), inline=can_plan_inline(job, chat))
    except PromptTooLongError as error:
        message = f"has {error}, which is too far beyond the model's context to be counted"
        raise invalid(asked.prompt_parameter, message, "context_length_exceeded") from None
    caller.record.notify(*asked.notices, *prompt.notices)
    caller.record.turns = results_of(prompt, history)
    if prompt.earlier and all(replica.backend.takes_text for replica in chat.scheduler.replicas):
        text = await caller.run(partial(text_for_backends, chat, prompt))
        if text and text.respelt_ids:
            caller.record.turns = respelt(caller.record.turns)
            return replace(prompt, ids=text.respelt_ids)
    return prompt
