"""For `return_token_strs`: a prompt and a reply token by token, with each token's text and origin."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import Raw, json
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.fleet.served import ChatModel, ServedModel
from gateway.formats.writer import close_reasoning
from gateway.pipeline.choice import Deliver
from gateway.pipeline.origins import Origin, PromptText
from gateway.pipeline.plan import Choice
from gateway.pipeline.prompts import opening_for, starts_freely
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.conversation import Conversation
from gateway.types.job import LISTED_TOKEN_BYTES, JobOptions, ResolvedJob
from gateway.types.prompt import Prompt
from gateway.types.update import Update

Json = dict[str, Any]
_INLINE_TOKENS = 256


def token_names(ids: list[int], tokenizer: ModelTokenizer) -> Json:
    vocabulary = tokenizer.vocabulary
    return {
        "token_strs": [vocabulary.piece(id_) for id_ in ids],
        "token_texts": [vocabulary.bytes_of(id_).decode(errors="backslashreplace") for id_ in ids],
        "joined_texts": vocabulary.joined_texts(ids),
        "control_ids": sorted(tokenizer.marker_ids.intersection(ids)),
    }


def prompt_details(ids: list[int], prompt: Prompt, job: JobOptions, model: ServedModel, opening: str = "") -> Json:
    """`ids` are the prompt's, or what a backend that takes text makes of it."""
    details = token_names(ids, model.tokenizer)
    if isinstance(job.input, Conversation):
        text = PromptText(ids, details["joined_texts"], model.tokenizer)
        details |= {"origins": text.origins(prompt, job.input, opening), "typed_markers": text.typed_markers()}
    window = model.widest_window
    return details | {"max_prompt_tokens": window and window.max_prompt_tokens}


async def tokenized(
    choice: Choice,
    model: ChatModel,
    caller: Caller,
    write: Callable[[Deliver], Awaitable[list[Update]]],
    deliver: Deliver,
) -> list[Update]:
    """Adds the tokens to the updates of `write`. Any of a chat's choices will do, since they have one prompt."""
    tokens = _Tokens(choice, model, caller)

    async def deliver_with_tokens(update: Update) -> None:
        await deliver(await tokens.added_to(update))

    endings = await write(deliver_with_tokens)
    return endings if choice.request.job.streamed else [await tokens.added_to(each) for each in endings]


class _Tokens:
    def __init__(self, choice: Choice, model: ChatModel, caller: Caller) -> None:
        self._choice, self._model, self._caller = choice, model, caller
        self._prompt: Raw | None = None
        self._unfinished = defaultdict[int, list[int]](list)  # by choice: ids that end inside a character
        self._are_reported = True

    async def added_to(self, update: Update) -> Update:
        caller, vocabulary = self._caller, self._model.tokenizer.vocabulary
        if update.prompt_ids:  # on each choice's first update, and any of those may be the stream's first
            if self._prompt is None:
                caller.hold(LISTED_TOKEN_BYTES * len(update.prompt_ids))
                self._prompt = await caller.run(partial(self._of_prompt, update.prompt_ids))
            update = replace(update, tokenized_prompt=self._prompt)
        serving = (each for each in self._model.scheduler.replicas if each.name == caller.record.backend)
        self._are_reported &= not any("return_token_ids" in each.backend.unsupported for each in serving)
        ids = self._unfinished.pop(update.choice, []) + update.ids
        if not (update.finish or vocabulary.is_text(last := vocabulary.last_run(ids), is_whole=True)):
            ids, self._unfinished[update.choice] = ids[: -len(last)], last
        if not (self._are_reported and (ids or update.finish)):
            return update
        if not self._choice.request.job.streamed:
            caller.hold(LISTED_TOKEN_BYTES * len(ids))
        reply = await caller.run(partial(self._of_reply, ids, update), inline=len(ids) <= _INLINE_TOKENS)
        return replace(update, tokenized=reply)

    def _of_prompt(self, ids: list[int]) -> Raw:
        model, record, prompt, request = self._model, self._caller.record, self._choice.prompt, self._choice.request
        if request.text and "markers_neutralized" in record.notices:
            ids = model.tokenizer.vocabulary.encode(request.text.text, add_special_tokens=True)
            prompt = prompt.with_notice("markers_neutralized")
        opening = _written_by_gateway(prompt, request.job, model)
        counts = {"count": record.prompt_length, "max_model_len": model.context_length, "tokens": ids}
        return Raw(json.encode(counts | prompt_details(ids, prompt, request.job, model, opening)))

    def _of_reply(self, ids: list[int], update: Update) -> Raw:
        origins: list[Origin] = ["model"] * len(ids)
        if update.finish and update.finish.tokens:  # a choice with inserted tokens has all its ids in its last update
            for start, end in update.finish.tokens.inserted:
                origins[start:end] = ["gateway"] * (end - start)
        return Raw(json.encode({"tokens": ids, **token_names(ids, self._model.tokenizer), "origins": origins}))


def _written_by_gateway(prompt: Prompt, job: ResolvedJob, model: ChatModel) -> str:
    """At a prompt's end: what closes reasoning that is skipped, and what opens a reply under a grammar."""
    prompter, opening = model.prompter, ""
    if not starts_freely(job, prompt):
        opening = "".join(opening_for(prompter, prompt, None if job.tool_choice.mode == "auto" else job.callable_tools))
    if "reasoning_skipped" in prompt.notices and prompter.format:
        return close_reasoning(prompter.format.description, is_open=True) + opening
    return opening
