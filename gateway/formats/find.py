"""Finds a model's reply format: the operator's word first, then the publisher's, then what its template shows."""

import re
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.config.reply_format import Block, CallFormat, ReplyFormat, alternatives, written
from gateway.config.schema import ModelConfig
from gateway.formats import hints, known, proof
from gateway.formats.derive import (
    answer_opening,
    answer_padding,
    derive_ending,
    part_break,
    shown_reasoning,
    with_spaces_of_headers,
)
from gateway.formats.derive_calls import derive_calls, derive_end_of_calls, is_broken_object
from gateway.formats.probe import CALL, NAME, SWITCHES, VALUE, Probe, Template, reply
from gateway.formats.published import published_format
from gateway.formats.syntax import Syntax, markers_of

_UNKNOWN_CALLS = "the template does not show how the model writes a call, in any shape that the gateway knows"
_IGNORES_TOOLS = "this model's chat template ignores tools, so it would never see them"
_BROKEN_CALLS = "the template writes a call as invalid JSON, and its prompt asks for no form that the gateway knows"
_CONTROL_TOKEN = re.compile(r"<[|｜][^\s<>]{1,60}[|｜]>")


class TemplateAnalysis(Struct, frozen=True, kw_only=True):
    syntax: Syntax
    end_of_turn: str | None = None
    end_of_calls: str | None = None
    closed_ending: str = ""  # how a prompt ends once its reasoning is closed, without white space
    expects_reasoning: bool = False  # else its markers are only in the tokenizer, and no prompt may have them
    reads_reasoning_in_content: bool = False  # the template looks for the block in an earlier reply's text
    lists_tools: bool = False  # what the template does by itself
    shows_calls: bool = False
    leading_space: str = ""  # the template's own, with which the model begins an answer
    tags: frozenset[str] = frozenset()  # markers that no answer should have, whether or not they are tokens
    kept_markers: frozenset[str] = frozenset()  # which the operator wants left in the answer
    # Why a part is not proven. Requests that need that part are refused.
    answer_problem: str | None = None
    reasoning_problem: str | None = None
    calls_problem: str | None = None

    @property
    def description(self) -> ReplyFormat:
        return self.syntax.description


def configured_format(model: ModelConfig) -> ReplyFormat:
    named = known.NAMED[model.tool_format] if model.tool_format else ReplyFormat()
    return replace(named, **{part: value for part, value in asdict(model.reply_format).items() if value})


def configured_variables(model: ModelConfig) -> dict[str, Any]:
    """Those with which probes and checks render, as requests do. A probe sets the switches itself."""
    variables = model.defaults.chat_template_kwargs if model.defaults else {}
    return {name: value for name, value in variables.items() if name not in (*SWITCHES, "reasoning_effort")}


def find_format(
    template: Template, model: ModelConfig, added_tokens: Collection[str], declared_ends: set[str], published: Any
) -> TemplateAnalysis:
    probe, configured = Probe(template, added_tokens), configured_format(model)
    stated, corrected = published_format(published, declared_ends), known.correction_for(template.source).format

    shown = shown_reasoning(probe)
    derived = shown or corrected.reasoning or hints.hinted_reasoning(probe)
    derived = derived and hints.with_opened_blocks(probe, derived)
    reasoning = configured.reasoning or _with_derived(stated.reasoning, derived)
    expects_reasoning = bool(reasoning or model.reasoning or hints.has_reasoning_switch(probe))
    reasoning = reasoning or hints.marker_pair(added_tokens) or (known.THINK if expects_reasoning else None)

    answer_open = answer_opening(probe, derived)
    answer_close, end_of_turn = derive_ending(probe, reasoning, answer_open, declared_ends)
    answer = Block(open=answer_open, close=answer_close) if answer_open or answer_close else None
    answer = configured.answer or corrected.answer or answer or stated.answer
    if reasoning and not shown:
        answer = _with_hinted_wrapper(answer, probe, reasoning, added_tokens)
    answer = answer or hints.told_answer(probe) or hints.opened_answer(probe)
    end_of_calls = derive_end_of_calls(probe, {end_of_turn, *declared_ends}) if end_of_turn else None
    ends = declared_ends.union(filter(None, (end_of_turn, end_of_calls)))

    lists_tools = NAME in probe.whole_prompt((), tools=True)
    shows_calls = VALUE in probe.render([reply(calls=[CALL])], ())
    shown_form = derive_calls(probe, reasoning, ends)
    is_broken = bool(shown_form and is_broken_object(shown_form))
    told = hints.told_calls(probe.whole_prompt((), tools=True), added_tokens)
    derived_calls = _in_order(None if is_broken else shown_form, corrected)
    calls = configured.calls or _distinct([*derived_calls, *stated.calls, told])
    if not (calls or lists_tools or shows_calls) and known.CHATML_SIGN in template.source:
        calls = (known.HERMES,)

    description = ReplyFormat(reasoning=reasoning, answer=answer, calls=calls, call_id=template.call_id)
    leading_space, trailing_space = answer_padding(probe, end_of_turn)
    if not configured.answer:
        description = _with_closed_answer(probe, description, trailing_space)
        if calls[:1] == (shown_form,) and not configured.reasoning:
            description = with_spaces_of_headers(probe, description)

    syntax, trailing_calls = Syntax(description, added_tokens), False
    answer_problem = None if configured.answer else proof.answer_problem(probe, syntax, ends)
    reasoning_problem = None if configured.reasoning else proof.reasoning_problem(probe, syntax, ends)
    calls_problem = None if configured.calls or is_broken else proof.calls_problem(probe, syntax, ends)
    if calls_problem:
        lenient = Syntax(description, added_tokens, trailing_calls=True)
        if trailing_calls := not proof.calls_problem(probe, lenient, ends):
            syntax, calls_problem = lenient, None
    if not calls:
        calls_problem = _BROKEN_CALLS if is_broken else _UNKNOWN_CALLS if lists_tools or shows_calls else _IGNORES_TOOLS
    elif "markers" not in model.accept:
        calls_problem = calls_problem or _missing_token_problem(probe)
    kept_markers = frozenset[str]()
    if model.reasoning is False:
        kept_markers = frozenset(probe.marker.findall(markers_of(reasoning or known.THINK)))
        syntax = Syntax(replace(description, reasoning=None), added_tokens, trailing_calls=trailing_calls)
        reasoning_problem = None
    elif reasoning_problem and not expects_reasoning:  # no prompt tells whether it will reason, so any reply may
        answer_problem = answer_problem or reasoning_problem
    return TemplateAnalysis(
        syntax=syntax,
        end_of_turn=end_of_turn,
        end_of_calls=end_of_calls,
        closed_ending=_closed_ending(probe, reasoning or Block()),
        expects_reasoning=expects_reasoning and model.reasoning is not False,
        reads_reasoning_in_content=bool(reasoning and _reads_reasoning_in_content(probe, reasoning)),
        lists_tools=lists_tools,
        shows_calls=shows_calls,
        leading_space=leading_space,
        tags=hints.reply_tags(probe, description) - kept_markers,
        kept_markers=kept_markers,
        answer_problem=answer_problem,
        reasoning_problem=reasoning_problem,
        calls_problem=calls_problem,
    )


def _with_hinted_wrapper(
    answer: Block | None, probe: Probe, reasoning: Block, added_tokens: Collection[str]
) -> Block | None:
    """A template that drops reasoning from the history often drops the answer's wrapper with it."""
    if answer and answer.close:
        return answer
    hinted = hints.told_answer(probe) or hints.unwritten_answer(probe, added_tokens)
    if hinted is None:
        return answer
    own = alternatives(answer.open) if answer else ()
    opens = tuple(text for text in (*own, *alternatives(hinted.open)) if text not in alternatives(reasoning.close))
    return Block(open=opens if len(opens) > 1 else "".join(opens), close=hinted.close)


def _in_order(shown: CallFormat | None, corrected: ReplyFormat) -> list[CallFormat | None]:
    """The first is the one that the gateway writes. A correction of another shape was meant for another family."""
    if shown and all(form.shape != shown.shape for form in corrected.calls):
        return [shown, *corrected.calls]
    return [*corrected.calls, shown]


def _missing_token_problem(probe: Probe) -> str | None:
    missing = [text for text in _CONTROL_TOKEN.findall(probe.tool_round()) if text not in probe.added_tokens]
    return f"with tools the template writes {missing[0]}, which is not a token" if missing else None


def _with_closed_answer(probe: Probe, description: ReplyFormat, trailing_space: str) -> ReplyFormat:
    """An answer for which the template shows no end still ends at a new header, or with the template's own space."""
    answer, reasoning = description.answer or Block(), description.reasoning or Block()
    separators = [written(reasoning.close), *(form.separator for form in description.calls)]
    close = part_break(probe, separators) or trailing_space
    return replace(description, answer=replace(answer, close=close)) if close and not answer.close else description


def _reads_reasoning_in_content(probe: Probe, reasoning: Block) -> bool:
    """False also where the turn's own header opens reasoning, since a client's text must never become a header."""
    open_, close = written(reasoning.open).strip(), written(reasoning.close).strip()
    is_header = any(open_ in turn and close not in turn for turn in probe.plain_turns(())[-1:])
    return close in probe.template.source and not is_header


def _closed_ending(probe: Probe, reasoning: Block) -> str:
    """Where each part has a header, every generation prompt ends as reasoning does, so it takes a whole block."""
    open_, close = ("".join(written(marker).split()) for marker in (reasoning.open, reasoning.close))
    prompts = ("".join(prompt.split()) for prompt in probe.generation_prompts())
    return open_ + close if all(prompt.endswith(close) for prompt in prompts) else close


def _with_derived(stated: Block | None, derived: Block | None) -> Block | None:
    """Where the two agree, the template's has the white space that the model was trained on."""
    if stated and derived and written(stated.open).strip() == written(derived.open).strip():
        return derived
    return stated or derived


def _distinct(forms: list[CallFormat | None]) -> tuple[CallFormat, ...]:
    """White space between calls is read in any form, so it makes no other format."""
    keys = [form and replace(form, separator=form.separator.strip()) for form in forms]
    return tuple(form for at, form in enumerate(forms) if form and keys[at] not in keys[:at])
