"""Finds the messages that a template would leave out.

Looking for a message's own text would not do: templates trim and quote it, and "ok" may stand elsewhere.
So a conversation of the same shape is rendered, with a unique word in place of each text.
"""

import re
import secrets
import threading

import msgspec
from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.prompt.template import ChatTemplate
from gateway.types.conversation import Conversation, Message


class Omissions(Struct, frozen=True):
    whole: int | None = None  # the index of the first message of which nothing is left, or that lost a call
    partial: bool = False  # some message lost its text but kept its calls
    names: bool = False  # some speaker lost their name
    turns_after_lost_thought: int | None = None  # how many of the assistant's follow the last that lost its reasoning


class OmissionFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Unguessable, or one client's tool could quote a word and spoil the verdict that all clients share.
        self._stem = f"Zq{secrets.token_hex(6)}x"
        self._word = re.compile(rf"{self._stem}\d+[tcnr]\d*x")
        self._by_shape: LRUCache[int, Omissions] = LRUCache(4096)
        self._lock = threading.Lock()

    def find(self, conversation: Conversation) -> Omissions:
        shape = hash(
            (
                *map(_shape_of, conversation.messages),
                bool(conversation.tools),
                conversation.add_generation_prompt,
                msgspec.json.encode(conversation.template_kwargs),
            )
        )
        with self._lock:
            known = self._by_shape.get(shape)
        if known is None:
            known = self._by_rendering(conversation)
            if known is None:
                return Omissions()
            with self._lock:
                self._by_shape[shape] = known
        return known

    def _by_rendering(self, conversation: Conversation) -> Omissions | None:
        stand_ins = [_stand_in(f"{self._stem}{at}", message) for at, message in enumerate(conversation.messages)]
        rendered = self._template.attempt(replace(conversation, messages=[message for message, _ in stand_ins]))
        if rendered is None:
            return None
        found = set(self._word.findall(rendered))
        needed = ({word for word in words if not word.endswith("tx")} or words for _, words in stand_ins)
        whole = next((index for index, words in enumerate(needed) if words - found), None)
        names = {message["name"] for message, _ in stand_ins if _has_speaker(message)}
        thoughts = [m.get("reasoning_content") for m, _ in reversed(stand_ins) if m["role"] == "assistant"]
        later_turns = next((count for count, word in enumerate(thoughts) if word and word not in found), None)
        return Omissions(whole, any(words - found for _, words in stand_ins), bool(names - found), later_turns)


def _shape_of(message: Message) -> tuple[object, ...]:
    calls, thought = message.get("tool_calls", ()), message.get("reasoning_content")
    return message["role"], not message["content"], not thought, "name" in message, len(calls)


def _has_speaker(message: Message) -> bool:
    """A tool result's name only repeats its call's."""
    return "name" in message and message["role"] != "tool"


def _stand_in(stem: str, message: Message) -> tuple[Message, set[str]]:
    text = f"{stem}tx" if message["content"] else ""
    names = [f"{stem}c{number}x" for number in range(len(message.get("tool_calls", ())))]
    stand_in = message | {"content": text} | ({"name": f"{stem}nx"} if _has_speaker(message) else {})
    if message.get("reasoning_content"):
        stand_in["reasoning_content"] = f"{stem}rx"
    if names:
        stand_in["tool_calls"] = [
            call | {"function": {"name": name, "arguments": {}}}
            for name, call in zip(names, message["tool_calls"], strict=True)
        ]
    return stand_in, {text, *names} - {""}
