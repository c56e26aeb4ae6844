"""Places a system message that stands in the middle of a history, as an agent's reminders do.

Many templates refuse one, drop it or move it to the top, and a user's turn in its place ends the reasoning that they
keep. Trial renderings choose its form, whatever the history is, so that each step is shaped as the last one was.
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal

from gateway.formats.probe import KEY, NAME, VALUE, Switch, switch_for, tools_for
from gateway.prompt.reshape import first_accepted, joined_texts
from gateway.prompt.template import ChatTemplate
from gateway.types.conversation import Conversation, Message, is_instruction, tool_call
from gateway.types.errors import ApiError, invalid

_Form = Literal["unchanged", "as_user", "joined"]
_FORMS: tuple[_Form, ...] = ("unchanged", "as_user", "joined")  # from the smallest change to the largest
_TEXT, _THOUGHT = re.compile(r"Zqtext\d+x"), re.compile(r"Zqthought\d+x")
_SYSTEM_PROMPT = {"role": "system", "content": "Zqtext0x"}
# By the role that an instruction follows. `*` is the instruction.
_TRIALS = {
    "tool": "user call tool * assistant user call tool * * call tool *",
    "user": "user * assistant user * call tool assistant user *",
    "assistant": "user assistant * user assistant * user",
}
_REMEMBERED_FORMS = 256


class InstructionPlacer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._form_after = lru_cache(_REMEMBERED_FORMS)(self._best_form)

    def placed(self, messages: list[Message], variables: dict[str, Any] | None) -> list[Message]:
        placed, after = list[Message](), ""
        for message in messages:
            if not is_instruction(message):
                after = message["role"]
            if is_instruction(message) and after in _TRIALS:
                _append(placed, message, self._form_after(after, message["role"], self._switch(variables or {})))
            else:
                placed.append(message)
        return placed

    def _switch(self, variables: dict[str, Any]) -> Switch:
        """Reasoning is on, and the request's other flags hold: some tell a template which thoughts to keep."""
        flags = {
            name: on for name, on in variables.items() if isinstance(on, bool) and name in self._template.variables
        }
        return tuple(sorted((flags | switch_for(self._template, reasoning=True)).items()))

    def _best_form(self, after: str, role: str, switch: Switch) -> _Form:
        """The first of those with the best score. Nothing is joined to the assistant's turn, which the model wrote."""
        forms = _FORMS[:-1] if after == "assistant" else _FORMS
        return max(forms, key=lambda form: self._score(_trial(_TRIALS[after], role), form, switch))

    def _score(self, trial: list[Message], form: _Form, switch: Switch) -> tuple[int, ...]:
        """Over the steps of a conversation, with what matters most first."""
        messages: list[Message] = []
        for message in trial:
            _append(messages, message, form if is_instruction(message) else "unchanged")
        ends = [at for at, message in enumerate(messages) if message["role"] == "assistant"] + [len(messages)]
        in_order = thoughts = extended = 0
        for start in ([], [_SYSTEM_PROMPT]):  # some templates take the first system message for it, wherever that is
            prompts = [self._render(start + messages[:end], switch) for end in ends]
            in_order += sum(_is_in_order(messages[:end], text) for end, text in zip(ends, prompts, strict=True))
            thoughts += sum(len(set(_THOUGHT.findall(text))) for text in prompts)
            extended += sum(_extension(short, long) for short, long in pairwise(prompts))
        plain = [message for message in trial if not is_instruction(message)]
        return in_order, thoughts, self._opens_turn(messages, switch) >= self._opens_turn(plain, switch), extended

    def _opens_turn(self, messages: list[Message], switch: Switch) -> bool:
        return self._render(messages, switch) != self._render(messages, switch, prompt=False)

    def _render(self, messages: list[Message], switch: Switch, *, prompt: bool = True) -> str:
        """Empty if the template takes it only with its instructions changed again, or with turns that nobody took."""

        def render(conversation: Conversation) -> tuple[str, list[Message]]:
            text = self._template.render(conversation, "\0")
            if set(_texts_of(messages)) - set(_TEXT.findall(text)):
                raise invalid("messages", "a message is lost")
            return text, conversation.messages

        try:
            (text, shaped), _ = first_accepted(Conversation(messages, tools_for([]), dict(switch), prompt), render)
        except ApiError:
            return ""
        return (
            text if _late_instructions(shaped) == _late_instructions(messages) and len(shaped) <= len(messages) else ""
        )


def _append(messages: list[Message], message: Message, form: _Form) -> None:
    if form == "joined":
        messages[-1] = messages[-1] | {"content": joined_texts(messages[-1]["content"], message["content"])}
    else:
        messages.append(message | {"role": "user"} if form == "as_user" else message)


def _trial(shape: str, instruction_role: str) -> list[Message]:
    messages: list[Message] = []
    for at, kind in enumerate(shape.split(), 1):
        message: Message = {"role": instruction_role if kind == "*" else kind, "content": f"Zqtext{at}x"}
        if kind == "call":
            call = tool_call(f"zqcall{at:03}", NAME, {KEY: VALUE})
            message = {"role": "assistant", "content": "", "tool_calls": [call]}
        elif kind == "tool":
            message["tool_call_id"] = f"zqcall{at - 1:03}"
        if message["role"] == "assistant":
            message["reasoning_content"] = f"Zqthought{at}x"
        messages.append(message)
    return messages


def _texts_of(messages: list[Message]) -> list[str]:
    return [word for message in messages for word in _TEXT.findall(message["content"])]


def _is_in_order(messages: list[Message], prompt: str) -> bool:
    """The system prompt aside, which some templates put beside the last question."""
    return [word for word in _TEXT.findall(prompt) if word != _SYSTEM_PROMPT["content"]] == _texts_of(messages)


def _late_instructions(messages: list[Message]) -> int:
    return sum(is_instruction(second) and not is_instruction(first) for first, second in pairwise(messages))


def _extension(short: str, long: str) -> int:
    """2 if a prompt begins with all of the last one, and 1 if it does up to that one's last text."""
    ends = [word.end() for word in _TEXT.finditer(short)]
    return long.startswith(short) + long.startswith(short[: ends[-1]]) if ends else 0
