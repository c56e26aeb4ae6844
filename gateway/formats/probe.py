"""Renders conversations that differ in one thing, with unique words as values, and compares the results."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Protocol

from gateway.formats.syntax import PLACEHOLDER, is_marker_token
from gateway.formats.values import json_type
from gateway.formats.writer import Call
from gateway.types.conversation import Conversation, Message, Tool, tool_call

QUESTION, THOUGHT, ANSWER, FOLLOW_UP = "Zqquestion", "Zqthought", "Zqanswer", "Zqfollowup"
NAME, OTHER_NAME, KEY, VALUE = "zqtool", "zqother", "zqkey", "zqvalue"
CALL: Call = (NAME, {KEY: VALUE})
CALL_IDS = ("zqcallaaa", "zqcallbbb")
# The variables by which templates turn reasoning on and off.
SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "thinking_mode": ("enabled", "disabled"),
    "thinking_budget": (-1, 0),
}
# What looks like a marker, whether or not it is a token.
TAG = r"<[|｜][^\s<>]{1,60}[|｜]>|</?[\w:.|-]{1,60}>|\[/?[A-Z_]{3,60}(?: [A-Z]{1,20}){0,3}\]|◁/?\w{1,60}▷"
Switch = tuple[tuple[str, object], ...]


class Template(Protocol):
    source: str
    variables: frozenset[str]
    call_id: str | None

    def attempt(self, conversation: Conversation) -> str | None: ...


def switch_for(template: Template, *, reasoning: bool) -> dict[str, object]:
    return {name: values[not reasoning] for name, values in SWITCHES.items() if name in template.variables}


def reply(text: str = "", thought: str = "", calls: Sequence[Call] = ()) -> Message:
    message: Message = {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})
    listed = [tool_call(id_, *call) for id_, call in zip(CALL_IDS, calls, strict=False)]
    return message | {"tool_calls": listed} if calls else message


def result_of(called: Message) -> Message:
    return {"role": "tool", "content": "1", "tool_call_id": called["tool_calls"][0]["id"]}


def tools_for(calls: Sequence[Call]) -> list[Tool]:
    arguments: dict[str, Any] = {NAME: {KEY: VALUE}, OTHER_NAME: {KEY: VALUE}} | dict(calls)
    functions = (
        {"name": name, "description": "A tool.", "parameters": _schema(each)} for name, each in arguments.items()
    )
    return [{"type": "function", "function": function} for function in functions]


def _schema(value: Any) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": json_type(value) if value is not None else "string", "description": "A value."}
    if isinstance(value, dict):
        return schema | {"properties": {key: _schema(each) for key, each in value.items()}, "required": []}
    return schema | {"items": _schema(value[0])} if isinstance(value, list) else schema


class Probe:
    """Every rendering is given from the end of the user's question on."""

    def __init__(self, template: Template, added_tokens: Collection[str]) -> None:
        self.template, self.added_tokens = template, frozenset(added_tokens)
        settings = (dict[str, object](), switch_for(template, reasoning=True), switch_for(template, reasoning=False))
        self.switches: list[Switch] = list(dict.fromkeys(tuple(each.items()) for each in settings))
        self.header, self.units = cache(self._header), cache(self._units)
        samples = [self.render([reply(ANSWER, THOUGHT, calls)], ()) for calls in ([], [CALL])]
        seen = "".join([template.source, *samples])
        self.tokens = sorted((text for text in added_tokens if is_marker_token(text) and text in seen), key=len)[::-1]
        self.marker = re.compile("|".join([*map(re.escape, self.tokens), TAG]))
        self._unit = re.compile(rf"\s+|(?:{self.marker.pattern}|{PLACEHOLDER.pattern}|</|\w+|\S)\s*")

    def render(self, later: list[Message], switch: Switch, *, prompt: bool = False, tools: bool = False) -> str:
        """Empty if the template refuses it."""
        calls = [tuple(call["function"].values()) for message in later for call in message.get("tool_calls", ())]
        messages = [{"role": "user", "content": QUESTION}, *later]
        conversation = Conversation(messages, tools_for(calls) if calls or tools else None, dict(switch), prompt)
        return (self.template.attempt(conversation) or "").partition(QUESTION)[2].lstrip()

    def generation_prompts(self) -> list[str]:
        return [self.render([], switch, prompt=True) for switch in self.switches]

    def gap(self, text: str, switch: Switch, *, tools: bool = False) -> str:
        """The white space that a rendered reply has after the generation prompt, and that the model writes."""
        prompt = self.render([], switch, prompt=True, tools=tools)
        rest = text.removeprefix(prompt) if text.startswith(prompt) else ""
        return rest.removesuffix(rest.lstrip())

    def tool_round(self) -> str:
        called = reply(calls=[CALL])
        return self.whole_prompt((), tools=True) + self.render([called, result_of(called)], (), prompt=True)

    def whole_prompt(self, switch: Switch, *, tools: bool = False) -> str:
        messages = [{"role": "user", "content": QUESTION}]
        return self.template.attempt(Conversation(messages, tools_for([]) if tools else None, dict(switch))) or ""

    def plain_turns(self, switch: Switch, *, tools: bool = False) -> list[str]:
        """An answer as the last message, and with another after it: most templates treat the two differently."""
        histories = ([reply(ANSWER)], [reply(ANSWER), {"role": "user", "content": FOLLOW_UP}])
        return [text for later in histories if ANSWER in (text := self.render(later, switch, tools=tools))]

    def _header(self, switch: Switch, tools: bool) -> str:
        """What stands before the model's first token, whatever the reply is."""
        header = self.render([], switch, prompt=True, tools=tools)
        reasoned = self.render([reply(ANSWER, THOUGHT)], switch, tools=tools)
        for text in filter(None, (*self.plain_turns(switch, tools=tools), reasoned)):
            header = "".join(self.units(header)[: self.shared_start(header, text)])
        return header

    def turn(self, message: Message, switch: Switch, *, tools: bool = False) -> str:
        """A reply as the template renders it, without the header."""
        tools = tools or "tool_calls" in message
        return self.after_header(self.render([message], switch, tools=tools), switch, tools=tools)

    def after_header(self, text: str, switch: Switch, *, tools: bool) -> str:
        return "".join(self.units(text)[self.shared_start(self.header(switch, tools), text) :])

    def _units(self, text: str) -> list[str]:
        """Markers, words and single signs, each with the space after it. Two markers often begin alike."""
        return self._unit.findall(text)

    def shared_start(self, left: str, right: str) -> int:
        return shared_length(self.units(left), self.units(right))


def shared_length(left: Sequence[str], right: Sequence[str]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (one, other) in pairs if one.strip() != other.strip()), min(len(left), len(right)))
