"""Turns a job into a plan: for each choice, what to ask of a replica and what to look for in its reply."""

from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gateway.backends.base import Backend, Refusal
from gateway.fleet.served import ChatModel
from gateway.formats.parse_options import ParseOptions
from gateway.grammar.relaxing import FOR_WEAKER_GRAMMARS
from gateway.pipeline.grammar import Grammars, grammars_for
from gateway.pipeline.prompts import prompts_that_fit, starts_freely
from gateway.pipeline.turns.resuming import Resumed
from gateway.prompt.prompter import Prompter
from gateway.prompt.text_form import TextForm, text_form
from gateway.routing.prefixes import Affinity
from gateway.routing.request import GenerationRequest
from gateway.types.conversation import Conversation, is_instruction
from gateway.types.errors import invalid, unsupported
from gateway.types.job import ResolvedJob, Texts
from gateway.types.notice import Notices
from gateway.types.prompt import Prompt

# Beyond these sizes, encoding would hold up other streams for more than a few milliseconds.
INLINE_BYTES, INLINE_BYTES_FAST = 12_000, 48_000
_INLINE_RESUMED_BYTES = 2**20
_SEEDS = 2**63
Part = TypeVar("Part")


class Choice(Struct, frozen=True):
    index: int
    request: GenerationRequest
    parsing: ParseOptions
    counts_prompt: bool  # a prompt is counted once, however many choices it has
    # For a choice that takes several generations:
    prompt: Prompt
    grammars: Grammars


class Plan(Struct, Generic[Part], frozen=True):
    parts: list[Part]  # choices, or batches
    prompt_tokens: int
    notices: Notices
    size: int  # roughly, in bytes of memory


def can_plan_inline(job: ResolvedJob, model: ChatModel) -> bool:
    """Whether the work may be done on the event loop. A thread costs more than a short prompt does."""
    if job.needs_grammar or job.trim_history:
        return False
    chat = job.input
    if not isinstance(chat, Conversation):
        return job.size <= INLINE_BYTES
    if (job.tools and _has_tool_grammars(job)) or chat.image_parts or _may_need_trials(chat):
        return False
    size = job.size
    if isinstance(chat, Resumed) and size <= _INLINE_RESUMED_BYTES and not model.needs_text:
        size = chat.resumption.new_bytes
    return size <= (INLINE_BYTES_FAST if model.prompter.encoder.is_fast else INLINE_BYTES)


def _may_need_trials(conversation: Conversation) -> bool:
    """The form of a late instruction is found anew for each setting of the template's variables."""
    return bool(conversation.template_kwargs) and any(map(is_instruction, conversation.messages[1:]))


def _has_tool_grammars(job: ResolvedJob) -> bool:
    return job.tool_choice.allowed is not None or any(tool["function"].get("strict") for tool in job.tools.values())


def make_plan(job: ResolvedJob, model: ChatModel, key_name: str | None) -> Plan[Choice]:
    _require_sound_sampling(job, model.prompter)
    grammars, sampling = grammars_for(job), job.sampling
    prompts, size = prompts_that_fit(job, model, grammars)
    notices = [notice for prompt in prompts for notice in prompt.notices]
    if grammars.has_unenforced_tools:
        notices.append("strict_not_enforced")
    refusals = _refusals(job, model, grammars) if job.needs_grammar else {}
    for relaxation in FOR_WEAKER_GRAMMARS:
        if refusals and all(refusals.values()) and (weaker := grammars.relaxed(relaxation)) is not grammars:
            grammars, refusals = weaker, _refusals(job, model, weaker)
    if grammars.is_relaxed:
        notices.append("schema_relaxed")
        sampling = sampling.under(grammars.answer)
    chat, choices = job.input if isinstance(job.input, Conversation) else None, list[Choice]()
    namespace = f"{job.adapter} {job.cache_salt}"  # engines cache these apart
    for prompt in prompts:
        if not prompt.ids:
            raise invalid(job.prompt_parameter, "gives the model no token to begin from")
        parsing = _parse_options(job, model.prompter, prompt, grammars)
        if (cut := prompt.continues) and not parsing.may_hand_over:  # its tokens are read again, from where it began
            began = replace(prompt, new_turn=cut.new_turn, in_reasoning=cut.in_reasoning)
            parsing = replace(_parse_options(job, model.prompter, began, grammars), max_reasoning_tokens=None)
        request = GenerationRequest(
            job=job,
            ids=prompt.ids,
            images=prompt.images,
            text=text_for_backends(model, prompt if _adds_special_tokens(job) else Prompt(prompt.ids)),
            sampling=sampling,
            refusals=refusals,
            max_tokens=job.max_tokens,
            affinity=Affinity.of_chat(chat, namespace) if chat else Affinity.of_ids(prompt.ids, namespace),
            key_name=key_name,
            priority=sampling.priority,
            stop_strings=parsing.stop_strings,
            engine_may_stop=parsing.is_plain,
            schema_parameter="tools" if grammars.answer is None else job.schema_parameter,
            needs_grammar=job.needs_grammar,
        )
        for number in range(job.choices_per_prompt):
            own = _with_own_seed(request, number)
            choices.append(Choice(len(choices), own, parsing, number == 0, prompt, grammars))
    return Plan(choices, sum(prompt.length for prompt in prompts), tuple(notices), size)


def _require_sound_sampling(job: ResolvedJob, prompter: Prompter) -> None:
    sampling = job.sampling
    if sampling.stop_token_ids:
        prompter.from_ids(list(sampling.stop_token_ids), "stop_token_ids")
    if sampling.logit_bias:
        prompter.from_ids(list(sampling.logit_bias), "logit_bias")
    if job.needs_grammar and (name := next(filter(sampling.uses, ("min_tokens", "ignore_eos")), None)):
        raise invalid(name, "a constrained reply ends where its grammar does")


def _refusals(job: ResolvedJob, model: ChatModel, grammars: Grammars) -> dict[str, Refusal | None]:
    """Judged here, because that takes time, and the scheduler asks for each choice and replica.

    They cover every grammar of the reply, so that no replica begins one that it cannot finish.
    """
    backends = {replica.config.type: replica.backend for replica in model.scheduler.replicas}

    def first_refusal(backend: Backend) -> Refusal | None:
        for schema, is_answer in grammars.schemas:
            if refusal := backend.refusal(job.sampling.under(schema)):
                is_tools = refusal.parameter == "schema" and not is_answer
                return replace(refusal, parameter="tools") if is_tools else refusal
        return None

    return {kind: first_refusal(backend) for kind, backend in backends.items()}


def _parse_options(job: ResolvedJob, prompter: Prompter, prompt: Prompt, grammars: Grammars) -> ParseOptions:
    found, tools, choice = prompter.format, job.tools, job.tool_choice
    plain = ParseOptions(
        new_turn=prompt.new_turn,
        is_json=isinstance(grammars.answer, dict),
        stop_strings=job.stop_strings,
        unfinished_ids=prompt.unfinished_ids,
    )
    if found is None or isinstance(job.input, Texts):
        return plain
    needed = (
        ("messages", found.answer_problem),
        ("messages", prompt.may_reason and found.reasoning_problem),
        ("tools", tools and found.calls_problem),
    )
    for parameter, problem in needed:
        if problem:
            advice = "Set the model's `reply_format` or `tool_format`"
            raise unsupported(parameter, f"this model's replies did not pass the check `replies`: {problem}. {advice}")
    if not job.sampling.ignore_eos:
        plain = replace(plain, stop_strings=job.stop_strings + prompter.stop_strings)
    may_reason = found.description.reasoning is not None and (prompt.new_turn or prompt.in_reasoning)
    if not tools and not (starts_freely(job, prompt) and (may_reason or found.syntax.wraps_answer)):
        return plain
    is_free = choice.mode == "auto"
    return replace(
        plain,
        syntax=found.syntax,
        may_reason=may_reason,
        in_reasoning=prompt.in_reasoning,
        tools={name: job.schema_of(name) for name in (tools if is_free else job.callable_tools)},
        parallel_calls=choice.parallel and not choice.only,
        must_write="call" if choice.mode == "required" else "answer" if job.needs_grammar else None,
        checked_tools=frozenset(grammars.arguments) - grammars.unchecked if is_free else frozenset(),
        forbidden_tools=frozenset(tools).difference(job.callable_tools) if is_free else frozenset(),
        max_reasoning_tokens=job.max_reasoning_tokens if may_reason else None,
    )


def _adds_special_tokens(job: ResolvedJob) -> bool:
    """If not, a backend that adds its own BOS would make other ids of the text."""
    return not isinstance(job.input, Texts) or job.input.add_special_tokens


def text_for_backends(model: ChatModel, prompt: Prompt, *, is_continued: bool = False) -> TextForm | None:
    if not model.needs_text:
        return None
    spelt = model.prompter.as_text(prompt) if prompt.earlier or is_continued else prompt
    form = text_form(model.prompter, spelt)
    if form is None or (form.neutralized and model.config.typed_markers == "refuse"):
        return None
    is_same = spelt.ids[: prompt.settled] == prompt.ids[: prompt.settled]
    return form if is_same else replace(form, respelt_ids=spelt.ids)


def _with_own_seed(request: GenerationRequest, number: int) -> GenerationRequest:
    seed = request.sampling.seed
    if seed is None:
        return request
    return replace(request, sampling=replace(request.sampling, seed=(seed + number) % _SEEDS))
