"""Reports the reply format that was found for a model, and whether its template proves it."""

import msgspec

from gateway.config.reply_format import Block, written
from gateway.formats.find import TemplateAnalysis
from gateway.formats.probe import ANSWER, KEY, NAME, QUESTION, THOUGHT, VALUE, reply, tools_for
from gateway.formats.writer import write_calls
from gateway.prompt.prompter import Prompter
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError
from gateway.verify.report import Finding

_FIX = "Describe the format in the model's `reply_format`, or name it in `tool_format`. docs/models.md shows how."


def check_replies(prompter: Prompter) -> Finding:
    found = prompter.format
    if found is None:
        return Finding("replies", "not checked", "there is no chat template")
    description = found.description
    has_tools = bool(description.calls or found.lists_tools or found.shows_calls)
    problems = {
        "an answer": found.answer_problem,
        "reasoning": found.reasoning_problem,
        "tool calls": has_tools and (found.calls_problem or _next_turn_problem(prompter)),
    }
    for part, problem in problems.items():
        if problem:
            cause = f"Requests that need it get a 400, because {problem}."
            shown = msgspec.json.encode(description).decode()
            return Finding("replies", "warning", f"the format of {part} is not proven", shown, cause=cause, fix=_FIX)

    summary = "the model writes " + ", ".join(repr(part) for part in reply_samples(found).values() if part)
    if not has_tools:
        summary += ", and takes no tools"
    elif not found.shows_calls:
        summary += ". The template shows no call, so that is the form that the prompt asks for"
    return Finding("replies", "passed", summary)


def reply_samples(found: TemplateAnalysis) -> dict[str, str | None]:
    """Each part of a reply as the model writes it, or None if it writes no such part."""
    description = found.description
    return {
        "reasoning": _shown(description.reasoning, "REASONING"),
        "answer": _shown(description.answer, "ANSWER") or "ANSWER",
        "call": write_calls(description.calls[0], [("NAME", {"KEY": "VALUE"})]) if description.calls else None,
    }


def _shown(block: Block | None, word: str) -> str | None:
    return written(block.open) + word + written(block.close) if block else None


def _next_turn_problem(prompter: Prompter) -> str | None:
    called = reply("", THOUGHT, [(NAME, {KEY: VALUE})])
    result = {"role": "tool", "content": ANSWER, "tool_call_id": called["tool_calls"][0]["id"]}
    try:
        prompter.from_conversation(Conversation([{"role": "user", "content": QUESTION}, called, result], tools_for([])))
    except ApiError as error:
        return f"the turn after a call does not render: {error.message}"
    return None
