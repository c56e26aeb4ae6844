"""A reply as Anthropic's message, or as its events."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from gateway.api.anthropic.blocks import INVALID_JSON
from gateway.api.anthropic.errors import anthropic_error
from gateway.api.http.parsing import Json, decode, require_shallow
from gateway.api.http.wire import event
from gateway.api.protocol import Reply
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError
from gateway.types.job import Usage
from gateway.types.turn import Comparison
from gateway.types.update import CallArguments, CallStart, Finish, Part, Reasoning, Text, Update

_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty
# For each kind of part: the type of its delta, and the field that has its text.
_DELTAS = {Text: ("text_delta", "text"), Reasoning: ("thinking_delta", "thinking")}
_ARGUMENTS = ("input_json_delta", "partial_json")
_MISS_REASONS = {part: f"{part}_changed" for part in ("model", "system", "tools", "messages")} | {
    "not_found": "previous_message_not_found",
    **dict.fromkeys(("unavailable", "effort", "variables"), "unavailable"),  # Anthropic has no name for the last two
}


class MessageReply(Reply):
    def __init__(self, record: RequestRecord, model: str, stop_sequences: list[str]) -> None:
        self._record = record
        self._head = {"id": f"msg_{record.reply_id}", "type": "message", "role": "assistant", "model": model}
        self._stop_sequences = stop_sequences
        self._has_begun = False
        self._index = -1  # of the open block
        self._open: object = None  # that block's `_block_key`
        self._ending: Json = {}

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        (update,) = updates
        assert update.finish is not None
        content = [_whole_block(list(parts)) for _, parts in groupby(update.parts, _block_key)]
        return self._message(content, usage) | self._ending_of(update.finish) | self._record.notices_field

    def _message(self, content: list[Json], usage: Usage) -> Json:
        message = self._head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        comparison = self._record.comparison
        return message | {"diagnostics": _diagnostics(comparison)} if comparison else message

    def events(self, update: Update) -> bytes:
        return b"".join(self._events(update))

    def _events(self, update: Update) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            yield _event("message_start", message=self._message([], Usage(self._record.prompt_length, 0)))
        for part in update.parts:
            if (key := _block_key(part)) != self._open:
                yield from self._close_block()
                self._open, self._index = key, self._index + 1
                yield _event("content_block_start", index=self._index, content_block=_empty_block(part))
            if not isinstance(part, CallStart):
                kind, field = _DELTAS.get(type(part), _ARGUMENTS)
                yield _event("content_block_delta", index=self._index, delta={"type": kind, field: part.text})
        if update.finish:
            yield from self._close_block()
            self._ending = self._ending_of(update.finish)

    def _close_block(self) -> Iterator[bytes]:
        if self._open is Reasoning:
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=self._index, delta=signature)
        if self._open is not None:
            yield _event("content_block_stop", index=self._index)

    def last_events(self, usage: Usage) -> bytes:
        notices = self._record.notices_field  # in both, since the SDK's helper writes its own `message_stop`
        ending = _event("message_delta", delta=self._ending, usage=_usage(usage), **notices)
        return ending + _event("message_stop", **notices)

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\n" + event(anthropic_error(error)[1])

    def keepalive_event(self) -> bytes:
        return _event("ping")

    def _ending_of(self, finish: Finish) -> Json:
        truncation = finish.truncation
        return self._reason_of(finish) | ({"truncation": truncation} if truncation else {})

    def _reason_of(self, finish: Finish) -> Json:
        if (truncation := finish.truncation) and not truncation.is_by_stop:
            reason = "model_context_window_exceeded" if truncation.cause == "context_window" else "max_tokens"
            return {"stop_reason": reason, "stop_sequence": None}
        if finish.stop_string in self._stop_sequences:  # else it is an end of turn that the model wrote as text
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
        return {"stop_reason": "tool_use" if finish.reason == "tool_calls" else "end_turn", "stop_sequence": None}


class WarmingReply(MessageReply):
    """For `max_tokens: 0`, which only fills the engine's cache. No engine writes less than one token."""

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        return super().whole([replace(update, parts=[]) for update in updates], _only_of_prompt(usage))

    def events(self, update: Update) -> bytes:
        return super().events(replace(update, parts=[]))

    def last_events(self, usage: Usage) -> bytes:
        return super().last_events(_only_of_prompt(usage))

    def _ending_of(self, finish: Finish) -> Json:
        return {"stop_reason": "max_tokens", "stop_sequence": None}


def _only_of_prompt(usage: Usage) -> Usage:
    return Usage(usage.prompt_tokens, usage.cached_tokens)


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind} | fields))


def _block_key(part: Part) -> object:
    """Equal for the neighbouring parts that make one block."""
    return part.index if isinstance(part, CallStart | CallArguments) else type(part)


def _empty_block(first: Part) -> Json:
    if isinstance(first, CallStart):
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": {}}
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_block(parts: list[Part]) -> Json:
    first, text = parts[0], "".join([part.text for part in parts if not isinstance(part, CallStart)])
    if isinstance(first, CallStart):
        return _empty_block(first) | {"input": _input_of(text)}
    if isinstance(first, Reasoning):
        return _empty_block(first) | {"thinking": text, "signature": _SIGNATURE}
    return _empty_block(first) | {"text": text}


def _input_of(arguments: str) -> Json:
    """A call's `input` must be an object. Malformed or cut arguments are wrapped in one, and never repaired."""
    with suppress(ApiError):
        if isinstance(value := decode(arguments), dict):
            require_shallow(value, "input")
            return value
    return {INVALID_JSON: arguments}


def _diagnostics(comparison: Comparison) -> Json | None:
    if comparison.change is None:
        return None
    missed = {"cache_missed_input_tokens": comparison.missed_tokens} if comparison.missed_tokens else {}
    return {"cache_miss_reason": {"type": _MISS_REASONS[comparison.change], **missed}}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - (usage.cached_tokens or 0),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
