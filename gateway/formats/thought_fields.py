"""Finds the field of a message from which a template reads earlier reasoning."""

import re

from gateway.formats.probe import ANSWER, CALL, QUESTION, THOUGHT, Template, reply, result_of, switch_for, tools_for
from gateway.types.conversation import Conversation

_WORD = re.compile(r"think|thought|reason|plan|analysis", re.IGNORECASE)
_FIELD = re.compile(r"""(?:\w\.|\[["']|get\(["'])([a-z_]{3,40})\b""")
_TAKEN = frozenset(("role", "content", "name", "tool_calls"))
_MARKER_CHARACTERS = 32


def shows_thoughts(template: Template) -> bool:
    """Whether it has any place for the reasoning that a client sends back."""
    return _shown_after(template, "reasoning_content") is not None


def own_thought_fields(template: Template) -> list[str]:
    """Those that it shows, and whose name or marker speaks of reasoning. Empty if it shows the usual field."""
    if not _WORD.search(template.source) or shows_thoughts(template):
        return []
    leads = {name: _shown_after(template, name) for name in sorted(set(_FIELD.findall(template.source)) - _TAKEN)}
    return [name for name, lead in leads.items() if lead is not None and _WORD.search(f"{name} {lead}")]


def _shown_after(template: Template, field: str) -> str | None:
    """What stands just before the field's text, in an answer or beside a call."""
    question, switches = {"role": "user", "content": QUESTION}, switch_for(template, reasoning=True)
    answered, called = (message | {field: THOUGHT} for message in (reply(ANSWER), reply(calls=[CALL])))
    for conversation in (
        Conversation([question, answered], None, switches, add_generation_prompt=False),
        Conversation([question, called, result_of(called)], tools_for([]), switches),
    ):
        before, found, _ = (template.attempt(conversation) or "").partition(THOUGHT)
        if found:
            return before[-_MARKER_CHARACTERS:]
    return None
