"""For the routes that show or count a prompt. They also serve a model that failed its checks, to show why."""

from functools import partial

from gateway.access.caller import Caller
from gateway.fleet.fleet import Fleet
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel, EmbeddingModel, ServedModel
from gateway.fleet.tasks import for_task
from gateway.pipeline.images import with_images
from gateway.pipeline.pooling import uncut_ids
from gateway.pipeline.prompts import make_prompts
from gateway.pipeline.resolve import resolve
from gateway.pipeline.run import model_for
from gateway.prompt.limit import PromptTooLongError
from gateway.types.errors import invalid
from gateway.types.job import Job, Texts
from gateway.types.prompt import Prompt


async def find_model(fleet: Fleet, name: str, caller: Caller, input_: object = None) -> tuple[ServedModel, Target]:
    target = fleet.names.resolve(name, caller.key, input_)[0]
    model = model_for(fleet, target, caller.record)
    await caller.charge_request()
    return model, target


async def prompt_for(fleet: Fleet, job: Job, caller: Caller) -> tuple[ServedModel, Prompt]:
    model, target = await find_model(fleet, job.model, caller, job.input)
    return model, await prompt_on(model, target, job, caller)


async def prompt_on(model: ServedModel, target: Target, asked: Job, caller: Caller) -> Prompt:
    try:
        if isinstance(model, EmbeddingModel) and isinstance(asked.input, Texts):
            if not asked.input.add_special_tokens:  # it is always served with them
                caller.record.notify("parameter_ignored")
            return Prompt(await caller.run(partial(uncut_ids, str(asked.input.prompts[0]), model, target)))
        chat = for_task(model, ChatModel, "generate", asked.model or target.name)
        job = await with_images(resolve(asked, chat, target, caller.record), chat, caller)
        prompt = await caller.run(lambda: next(make_prompts(job, chat, chat.prompt_limit(chat.outer_window))))
    except PromptTooLongError as error:
        message = f"has {error}, which is too far beyond the model's context to be counted"
        raise invalid(asked.prompt_parameter, message, "context_length_exceeded") from None
    caller.record.notify(*asked.notices, *prompt.notices)
    return prompt
