"""A reply of /v1/responses: its output items, and the events that announce them."""

import time
from contextlib import suppress

from msgspec import Struct

from gateway.api.http.parsing import Json
from gateway.api.http.wire import error_body, event
from gateway.api.openai.messages import read_arguments
from gateway.api.openai.response_reasoning import packed
from gateway.api.openai.response_tools import Toolset, custom_input
from gateway.api.openai.wire import logprob_body
from gateway.api.protocol import Reply
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError
from gateway.types.generation import Sampling
from gateway.types.job import Usage
from gateway.types.turn import Comparison
from gateway.types.update import CallArguments, CallStart, Finish, Part, Reasoning, Text, Update


class _Kind(Struct, frozen=True):
    item_type: str
    id_prefix: str
    event: str  # what its `.delta` and `.done` events are called


_MESSAGE = _Kind("message", "msg", "response.output_text")
_REASONING = _Kind("reasoning", "rs", "response.reasoning_text")
_CALL = _Kind("function_call", "fc", "response.function_call_arguments")
_CUSTOM_CALL = _Kind("custom_tool_call", "ctc", "response.custom_tool_call_input")
_SEARCH_CALL = _Kind("tool_search_call", "tsc", "")  # it has only the events of every item
_CALLS = {"function": _CALL, "custom": _CUSTOM_CALL, "tool_search": _SEARCH_CALL}
_NO_MISS = {None: "cache_hit", "not_found": "comparison_response_not_found", "unavailable": "unavailable"}
_MISS_REASONS = {"model": "model_changed", "tools": "tools_changed", "effort": "reasoning_effort_changed"}


class _Item:
    def __init__(
        self, kind: _Kind, request_id: str, index: int, call: Json | None = None, is_packed: bool = False
    ) -> None:
        self.kind = kind
        self._is_packed = is_packed  # it has `encrypted_content`
        self.call = call  # the fields that say which call this is
        self.status = "in_progress"
        self.pieces: list[str] = []
        self.logprobs: list[Json] = []
        self.index = index
        self.id = f"{kind.id_prefix}_{request_id}{index}"
        self.place: Json = {"item_id": self.id, "output_index": index} | ({} if call else {"content_index": 0})

    def part(self) -> Json:
        text = "".join(self.pieces)
        if self.kind is _REASONING:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def arguments(self) -> Json:
        text = "".join(self.pieces)
        if self.kind is _SEARCH_CALL:
            with suppress(ApiError):
                return {"arguments": read_arguments(text, "arguments")}
        return {"input": custom_input(text)} if self.kind is _CUSTOM_CALL else {"arguments": text}

    def body(self) -> Json:
        body: Json = {"type": self.kind.item_type, "id": self.id, "status": self.status}
        if self.call:
            return body | self.call | self.arguments()
        content = [] if self.status == "in_progress" else [self.part()]
        own: Json = {"summary": []} if self.kind is _REASONING else {"role": "assistant"}
        if content and self._is_packed:
            own["encrypted_content"] = packed(content[0]["text"])
        return body | {"content": content} | own


class ResponseReply(Reply):
    keeps_stream = True

    def __init__(self, record: RequestRecord, echoed_fields: Json, toolset: Toolset, packs_reasoning: bool) -> None:
        self._packs_reasoning = packs_reasoning
        self._record = record
        self._request_id = request_id = record.reply_id
        self._toolset = toolset
        self._head = {"id": f"resp_{request_id}", "object": "response", "created_at": int(time.time())} | echoed_fields
        self._items: list[_Item] = []
        self._logprobs: list[Json] = []  # of tokens whose text is still held back
        self._finish: Finish | None = None
        self._final: Json | None = None
        self._events: list[bytes] = []
        self._sequence = 0

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        (update,) = updates
        self._hold_logprobs(update)
        for part in update.parts or [Text("")]:
            if item := self._item_opened_by(part):
                self._items.append(item)
            self._add(part)
        for item in self._items:
            item.status = "completed"
        self._end(update)
        return self.final(usage)

    def events(self, update: Update) -> bytes:
        self._announce_start()
        self._hold_logprobs(update)
        for part in update.parts or ([Text("")] if update.finish and not self._items else []):
            if item := self._item_opened_by(part):
                self._announce(item)
            logprobs, item = self._add(part), self._items[-1]
            if not isinstance(part, CallStart) and part.text and item.kind is not _CUSTOM_CALL and item.kind.event:
                self._emit(f"{item.kind.event}.delta", **item.place, delta=part.text, **logprobs)
        if update.finish:
            self._end(update)
            self._announce_done(self._items[-1])
        return self._take_events()

    def last_events(self, usage: Usage) -> bytes:
        response = self.final(usage)
        self._emit(f"response.{response['status']}", response=response)
        return self._take_events()

    def error_event(self, error: ApiError) -> bytes:
        self._announce_start()
        # The SDK raises on an `error` field, and other clients read the event's own.
        self._emit("error", code=error.code, message=error.message, param=error.param, **error_body(error))
        failure = {"code": "server_error", "message": error.message}
        self._emit("response.failed", response=self._response("failed") | {"error": failure})
        return self._take_events()

    def keepalive_event(self) -> bytes:
        """An SDK may take a response in an event for the whole state, so inside an item it is an empty delta."""
        if self._finish or (self._items and not self._items[-1].kind.event):
            return b""
        if self._items:
            item = self._items[-1]
            self._emit(f"{item.kind.event}.delta", **item.place, delta="", **_logprobs_field(item.kind, []))
        elif self._sequence:
            self._emit("response.in_progress", response=self._response("in_progress"))
        else:
            self._announce_start()
        return self._take_events()

    def final(self, usage: Usage) -> Json:
        """The finished response. Every call gives the same dict, so the caller can change it before it is sent."""
        self._final = self._final or self._finished(usage)
        self._final |= self._record.notices_field
        return self._final

    def _hold_logprobs(self, update: Update) -> None:
        self._logprobs += [logprob_body(token) for token in update.logprobs or ()]

    def _item_opened_by(self, part: Part) -> _Item | None:
        if isinstance(part, CallStart):
            tool = self._toolset.name_of(part.name)
            named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            call = {"call_id": part.id} | ({"execution": "client"} if tool.kind == "tool_search" else named)
            return _Item(_CALLS[tool.kind], self._request_id, len(self._items), call)
        kind = _REASONING if isinstance(part, Reasoning) else _MESSAGE
        if isinstance(part, CallArguments) or (self._items and self._items[-1].kind is kind):
            return None
        return _Item(kind, self._request_id, len(self._items), is_packed=kind is _REASONING and self._packs_reasoning)

    def _add(self, part: Part) -> Json:
        """Gives the `logprobs` field of the part's event."""
        item = self._items[-1]
        if isinstance(part, CallStart) or not part.text:
            return {}
        item.pieces.append(part.text)
        logprobs, self._logprobs = ([], self._logprobs) if item.kind is _REASONING else (self._logprobs, [])
        item.logprobs += logprobs
        return _logprobs_field(item.kind, logprobs)

    def _end(self, update: Update) -> None:
        assert update.finish is not None
        self._finish, last = update.finish, self._items[-1]
        is_broken_off = last.call and update.finish.reason != "tool_calls"
        last.status = "incomplete" if update.finish.truncation or is_broken_off else "completed"

    def _announce_start(self) -> None:
        if not self._sequence:
            for name in ("response.created", "response.in_progress"):
                self._emit(name, response=self._response("in_progress"))

    def _announce(self, item: _Item) -> None:
        if self._items:
            self._items[-1].status = "completed"
            self._announce_done(self._items[-1])
        self._items.append(item)
        self._emit("response.output_item.added", output_index=item.index, item=item.body())
        if not item.call:
            self._emit("response.content_part.added", **item.place, part=item.part())

    def _announce_done(self, item: _Item) -> None:
        done, text = f"{item.kind.event}.done", "".join(item.pieces)
        if item.kind is _CUSTOM_CALL:  # in one delta, since only whole arguments show what the input is
            text = custom_input(text)
            self._emit(f"{item.kind.event}.delta", **item.place, delta=text)
            self._emit(done, **item.place, input=text)
        elif item.call and item.kind is _CALL:
            self._emit(done, **item.place, name=item.call["name"], arguments=text)
        elif not item.call:
            self._emit(done, **item.place, text=text, **_logprobs_field(item.kind, item.logprobs))
            self._emit("response.content_part.done", **item.place, part=item.part())
        self._emit("response.output_item.done", output_index=item.index, item=item.body())

    def _response(self, status: str) -> Json:
        output = [item.body() for item in self._items if item.status != "in_progress"]
        sampling = self._record.sampling or Sampling()
        defaults = {name: getattr(sampling, name) for name in ("temperature", "top_p") if self._head[name] is None}
        return self._head | defaults | {"status": status, "output": output, "error": None, "incomplete_details": None}

    def _finished(self, usage: Usage) -> Json:
        truncation = self._finish.truncation if self._finish else None
        response = self._response("incomplete" if truncation else "completed")
        if truncation:
            # At the top, the name `truncation` is taken by a parameter of OpenAI's.
            reason = {} if truncation.is_by_stop else {"reason": "max_output_tokens"}  # OpenAI has none for a stop
            response["incomplete_details"] = {**reason, "truncation": truncation}
        if comparison := self._record.comparison:
            response["prompt_cache_diagnostics"] = _diagnostics(comparison)
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response

    def _emit(self, name: str, /, **fields: object) -> None:
        self._events.append(
            f"event: {name}\n".encode() + event({"type": name, "sequence_number": self._sequence} | fields)
        )
        self._sequence += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _diagnostics(comparison: Comparison) -> Json:
    if comparison.change is None or comparison.change in _NO_MISS:
        return {"type": _NO_MISS[comparison.change]}
    return {
        "type": "cache_miss",
        "reason": _MISS_REASONS.get(comparison.change, "input_changed"),
        "cache_missed_tokens": comparison.missed_tokens,
        "comparison_reusable_tokens": comparison.earlier_tokens,
    }


def _logprobs_field(kind: _Kind, logprobs: list[Json]) -> Json:
    return {"logprobs": logprobs} if kind is _MESSAGE else {}
