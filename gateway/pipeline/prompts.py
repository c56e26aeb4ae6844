"""Turns a job's input into the prompts that the model gets."""

from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from gateway.fleet.served import ChatModel
from gateway.formats import writer
from gateway.pipeline.grammar import Grammars
from gateway.pipeline.turns.resuming import Resumed
from gateway.prompt.budget import Window
from gateway.prompt.effort import NO_REASONING
from gateway.prompt.limit import PromptLimit, PromptTooLongError, context_length_exceeded
from gateway.prompt.prompter import Prompter
from gateway.prompt.trim import trimmed_prompt
from gateway.prompt.unfinished import with_unfinished_ids
from gateway.types.conversation import Conversation
from gateway.types.errors import invalid
from gateway.types.job import LISTED_TOKEN_BYTES, ResolvedJob, Texts
from gateway.types.prompt import Prompt

# Each choice is sent with its own copy of the prompt and the sampling. These are rough bytes of memory.
MAX_REQUEST_BYTES = 128 * 2**20
_ID_BYTES, _SENT_ID_BYTES, _SENT_BIAS_BYTES = 16, 12, 64
_SENT_IMAGE_BYTES = 3  # for each byte of a file: as base64, and in the body


def prompts_that_fit(job: ResolvedJob, model: ChatModel, grammars: Grammars) -> tuple[list[Prompt], int]:
    """Stops at the first prompt that no replica has room for, or that makes the whole request too large.

    Also gives the memory that they take.
    """
    window = model.outer_window
    sampling_bytes = _SENT_BIAS_BYTES * len(job.sampling.logit_bias or ())
    if job.choices_per_prompt > 1:
        sampling_bytes += 2 * max((len(msgspec.json.encode(schema)) for schema, _ in grammars.schemas), default=0)
    token_bytes = _SENT_ID_BYTES
    if job.echoes_prompt:
        token_bytes += LISTED_TOKEN_BYTES * (1 + (job.sampling.prompt_logprobs or 0))
    prompts, size = list[Prompt](), 0
    try:
        for prompt in make_prompts(job, model, model.prompt_limit(window)):
            # On the replica that makes least of the images. The scheduler then picks one on which the prompt fits.
            tokens = len(prompt.ids) + sum(min(image.added_tokens.values()) for image in prompt.images)
            if window and tokens > window.max_prompt_tokens:
                raise PromptTooLongError(f"{tokens} tokens")
            sent = tokens * token_bytes + _text_bytes(prompt, model)
            size += tokens * _ID_BYTES + job.choices_per_prompt * (sent + sampling_bytes)
            size += job.choices_per_prompt * _SENT_IMAGE_BYTES * sum(len(each.data) for each in prompt.images)
            if size > MAX_REQUEST_BYTES and (prompts or job.choices_per_prompt > 1 or job.echoes_prompt):
                problem = (
                    "each choice carries its own copy of the prompt, its logprobs, the schema and `logit_bias`, and "
                    f"together they would take more than {MAX_REQUEST_BYTES >> 20} MiB. Ask for less in one request"
                )
                raise invalid("n" if job.choices_per_prompt > 1 else job.prompt_parameter, problem)
            prompts.append(prompt)
    except PromptTooLongError as error:
        limits = (window.context_length, window.max_prompt_tokens) if window else (model.context_length, None)
        raise context_length_exceeded(str(error), job.prompt_parameter, *limits) from None
    return prompts, size


def _text_bytes(prompt: Prompt, model: ChatModel) -> int:
    """Sent as text, a prompt of long tokens is many times the size of its ids."""
    return sum(map(len, map(model.prompter.vocabulary.bytes_of, prompt.ids))) if model.needs_text else 0


def make_prompts(job: ResolvedJob, model: ChatModel, limit: PromptLimit) -> Iterator[Prompt]:
    """Serving, /tokenize and `gateway tokens` all call this, so they cannot differ."""
    prompter = model.prompter
    if isinstance(job.input, Texts):
        for each in job.input.prompts:
            if isinstance(each, str) and job.input.suffix:
                yield prompter.around_gap(each, job.input.suffix, job.input.add_special_tokens, limit)
            elif isinstance(each, str):
                prompt = prompter.from_text(each, add_special_tokens=job.input.add_special_tokens, limit=limit)
                yield _end_of(prompt, job.input.keep_last, prompter)
            else:
                limit.check_tokens(len(each))
                yield prompter.from_ids(each)
        return
    conversation, effort, is_exact = job.input, job.reasoning_effort, True
    variables, own_variables = job.template_defaults or {}, conversation.template_kwargs or {}
    if effort and prompter.efforts:
        for_effort, is_exact = prompter.efforts.variables(effort)
        variables = variables | for_effort
        if any(own_variables.get(name, value) != value for name, value in for_effort.items()):
            effort = None  # the template's own switch was set, and that wins
    if variables:
        conversation = replace(conversation, template_kwargs=variables | own_variables)
    if job.needs_grammar and conversation.continue_final_message:
        raise invalid("continue_final_message", "a grammar cannot begin in the middle of a reply; leave out the schema")
    skip_reasoning = effort in NO_REASONING or job.max_reasoning_tokens == 0
    render, length = (
        partial(prompter.from_conversation, skip_reasoning=skip_reasoning, limit=limit),
        len(conversation.messages),
    )

    def make(chat: Conversation) -> Prompt:
        if isinstance(chat, Resumed) and len(chat.messages) == length:  # and so not trimmed
            prompt = chat.resumption.prompt(chat, prompter, render)
            limit.check_tokens(len(prompt.ids))
        else:
            prompt = render(chat)
        if prompt.continues:  # it has those ids already
            prompter.from_ids(list(job.unfinished_ids), "unfinished_ids")
        elif job.unfinished_ids and model.needs_text:  # the model then writes the character again
            prompt = prompt.with_notice("parameter_ignored")
        elif job.unfinished_ids:
            prompt = with_unfinished_ids(prompter, prompt, job.unfinished_ids)
        if not starts_freely(job, prompt):
            names = None if job.tool_choice.mode == "auto" else job.callable_tools
            prompt = prompter.reencoded(prompter.continued(prompt, [], opening_for(prompter, prompt, names)))
            prompt = replace(prompt, in_reasoning=False, may_reason=False)
        if prompter.template and not job.client_variables <= prompter.template.variables:
            prompt = prompt.with_notice("parameter_ignored")
        return prompt if is_exact else prompt.with_notice("effort_adjusted")

    if job.trim_history and (context := model.context_length):
        window = model.widest_window or Window(context, context - 1, None, True)
        yield trimmed_prompt(conversation, make, window, job.max_tokens or job.configured_limit)
    else:
        yield make(conversation)


def starts_freely(job: ResolvedJob, prompt: Prompt) -> bool:
    """False if a grammar holds from the model's first token: it will not reason, and cannot choose to call."""
    return not job.needs_grammar or prompt.may_reason or (bool(job.tools) and job.tool_choice.mode == "auto")


def opening_for(prompter: Prompter, prompt: Prompt, tools: list[str] | None) -> list[str]:
    """The pieces that end any reasoning, and open the answer, or a call of one of these tools."""
    assert prompter.format is not None
    description = prompter.format.description
    # Also where the model chose not to reason: a server with a reasoning parser enforces a grammar only after a block.
    closing = writer.close_reasoning(description, is_open=prompt.in_reasoning)

    def write(name: str | None) -> str:
        answer = writer.open_answer(description)
        text = answer if tools is None else writer.open_call(description.calls[0], name)
        if prompt.in_reasoning or prompt.may_reason:
            return closing + text
        return text.removeprefix(answer) if prompt.in_answer else text

    return prompter.written(write, tools[0] if tools and len(tools) == 1 else None)


def _end_of(prompt: Prompt, tokens: int | None, prompter: Prompter) -> Prompt:
    """With the BOS, as a tokenizer's own truncation has it."""
    if tokens is None or len(prompt.ids) <= tokens:
        return prompt
    prefix = prompter.vocabulary.special_prefix[: tokens - 1]
    ids = prefix + prompt.ids[len(prefix) - tokens :]
    return replace(prompt, ids=ids, pieces=None).with_notice("input_truncated")
