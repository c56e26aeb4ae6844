"""A reply of /v1/responses: its output items, and the events that announce them."""

import time

from msgspec import Struct

from gateway.api.parsing import Json
from gateway.api.wire import Reply, error_body, event, logprob_body
from gateway.errors import ApiError
from gateway.job import Usage
from gateway.output.parts import CallArguments, CallStart, Finish, Part, Reasoning, Update


class _Kind(Struct, frozen=True):
    item_type: str
    id_prefix: str
    event: str  # what its `.delta` and `.done` events are called


_MESSAGE = _Kind("message", "msg", "response.output_text")
_REASONING = _Kind("reasoning", "rs", "response.reasoning_text")
_CALL = _Kind("function_call", "fc", "response.function_call_arguments")


class _Item:
    def __init__(self, kind: _Kind, request_id: str, index: int, call: CallStart | None) -> None:
        self.kind = kind
        self.call = call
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

    def body(self, status: str) -> Json:
        body: Json = {"type": self.kind.item_type, "id": self.id, "status": status}
        if self.call:
            return body | {"call_id": self.call.id, "name": self.call.name, "arguments": "".join(self.pieces)}
        content = [] if status == "in_progress" else [self.part()]
        own: Json = {"summary": []} if self.kind is _REASONING else {"role": "assistant"}
        return body | {"content": content} | own


class ResponseReply(Reply):
    def __init__(self, request_id: str, repeated: Json) -> None:
        self._request_id = request_id
        self._head = {"id": f"resp_{request_id}", "object": "response", "created_at": int(time.time())} | repeated
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._logprobs: list[Json] = []  # of tokens whose text is still held back
        self._finish: Finish | None = None
        self._events: list[bytes] = []
        self._sequence = 0

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        self.events(updates[0])
        return self._final(usage)

    def events(self, update: Update) -> bytes:
        if not self._sequence:
            for name in ("response.created", "response.in_progress"):
                self._emit(name, response=self._response("in_progress"))
        self._logprobs += [logprob_body(token) for token in update.logprobs or () if not token.in_reasoning]
        for part in update.parts:
            self._add(part)
        if update.finish:
            self._finish = update.finish
            if self._item is None and not self._output:
                self._open(_MESSAGE)
            is_broken_off = self._item and self._item.call and update.finish.reason != "tool_calls"
            self._close("incomplete" if update.finish.truncation or is_broken_off else "completed")
        return self._take_events()

    def last_events(self, usage: Usage) -> bytes:
        response = self._final(usage)
        self._emit(f"response.{response['status']}", response=response)
        return self._take_events()

    def error_event(self, error: ApiError) -> bytes:
        # The SDK raises on an `error` field, and other clients read the event's own.
        self._emit("error", code=error.code, message=error.message, param=error.param, **error_body(error))
        failure = {"code": "server_error", "message": error.message}
        self._emit("response.failed", response=self._response("failed") | {"error": failure})
        return self._take_events()

    def _add(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self._open(_CALL, part)
            return
        kind = _CALL if isinstance(part, CallArguments) else _REASONING if isinstance(part, Reasoning) else _MESSAGE
        item = self._item if self._item and self._item.kind is kind else self._open(kind)
        item.pieces.append(part.text)
        logprobs, self._logprobs = ([], self._logprobs) if kind is _REASONING else (self._logprobs, [])
        item.logprobs += logprobs
        self._emit(f"{kind.event}.delta", **item.place, delta=part.text, **_logprobs_field(kind, logprobs))

    def _open(self, kind: _Kind, call: CallStart | None = None) -> _Item:
        self._close("completed")
        self._item = item = _Item(kind, self._request_id, len(self._output), call)
        self._emit("response.output_item.added", output_index=item.index, item=item.body("in_progress"))
        if not call:
            self._emit("response.content_part.added", **item.place, part=item.part())
        return item

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is None:
            return
        done, text = f"{item.kind.event}.done", "".join(item.pieces)
        if item.call:
            self._emit(done, **item.place, name=item.call.name, arguments=text)
        else:
            self._emit(done, **item.place, text=text, **_logprobs_field(item.kind, item.logprobs))
            self._emit("response.content_part.done", **item.place, part=item.part())
        self._output.append(item.body(status))
        self._emit("response.output_item.done", output_index=item.index, item=self._output[-1])

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": self._output, "error": None, "incomplete_details": None}

    def _final(self, usage: Usage) -> Json:
        truncation = self._finish.truncation if self._finish else None
        response = self._response("incomplete" if truncation else "completed")
        if truncation:
            # At the top, the name `truncation` is taken by a parameter of OpenAI's.
            response["incomplete_details"] = {"reason": "max_output_tokens", "truncation": truncation}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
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


def _logprobs_field(kind: _Kind, logprobs: list[Json]) -> Json:
    return {"logprobs": logprobs} if kind is _MESSAGE else {}
