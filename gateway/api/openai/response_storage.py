"""Stored responses: their form, and how a request's references to them become items.

The conversation that a response answered is its history in the store, with one line of JSON for each item. So the
response outlives those before it, and shares their text. Each output item is also stored under its own id, so that
a reference to it does not load the whole conversation.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from gateway.access.executor import FairExecutor
from gateway.access.store import History, Store, StoreUnavailableError, history_of
from gateway.api.http.exchange import SMALL_BODY_BYTES
from gateway.api.http.parsing import Json
from gateway.api.openai.response_items import is_reference, with_continuation
from gateway.api.shapes import MAX_MESSAGES
from gateway.config.schema import Config
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, invalid, unsupported

T = TypeVar("T")
_ITEMS_PER_READ = 64  # few enough that what is read cannot go far beyond the limit of a request
_RESPONSE_ID, _ITEM_ID = re.compile(r"resp_[0-9a-f]{24}"), re.compile(r"(msg|rs|fc|ctc|tsc)_[0-9a-f]{25,32}")
_WHY_NOT_FOUND = "It has expired or been deleted, was not stored, or belongs to another key"
_OFF = "this gateway stores no responses. Send the whole conversation in `input`, with `store: false`"


# Redis outlives an upgrade. A change to these forms needs a new version, and the old ones must still open.
class _FirstStoredResponse(Struct, tag_field="version", tag=1):
    response: Json
    input: list[Json]  # in place of a history
    is_continuation: bool = False


class _StoredResponse(Struct, tag_field="version", tag=2, omit_defaults=True):
    response: Json
    input_count: int  # of the items in its history
    is_continuation: bool = False  # the request had `continue_final_message`
    model: str | None = None
    image_digests: list[str] = []


class _StoredItem(Struct, tag_field="version", tag=1):
    item: Json
    model: str | None = None


_RESPONSES: msgspec.json.Decoder[_FirstStoredResponse | _StoredResponse] = msgspec.json.Decoder(
    _FirstStoredResponse | _StoredResponse
)
_LINES = msgspec.json.Decoder(Json)


class ResolvedInput(Struct):
    earlier: list[Json]  # from `previous_response_id`
    own: list[Json]
    size: int  # in bytes
    model: str | None = None  # that has answered this conversation
    image_digests: list[str] = []  # of the earlier turns' images, as the model first saw them


class ResponseStorage:
    """Every method works on the entries of the record's key, and cannot reach another key's."""

    def __init__(self, store: Store, config: Config, executor: FairExecutor) -> None:
        self.is_on = config.responses.store
        self._store = store
        self._max_input_bytes = config.server.max_body_bytes
        self._executor = executor

    async def resolve(
        self, record: RequestRecord, previous_id: str | None, items: list[Json], size: int
    ) -> ResolvedInput:
        resolved = ResolvedInput([], [], 0) if previous_id is None else await self._after(record, previous_id)
        self._add_size(resolved, size)
        if len(resolved.earlier) + len(items) > MAX_MESSAGES:
            raise invalid("input", f"with the earlier turns, it has more than {MAX_MESSAGES} items")
        resolved.own = list(items)
        references = [(index, str(item.get("id"))) for index, item in enumerate(items) if is_reference(item)]
        for start in range(0, len(references), _ITEMS_PER_READ):
            await self._resolve_references(record, resolved, references[start : start + _ITEMS_PER_READ])
        return resolved

    async def save(self, record: RequestRecord, response: Json, input_: ResolvedInput, is_continuation: bool) -> bool:
        """Gives whether it is stored."""
        # A fallback stands in for one turn.
        model = (input_.model if "model_fallback" in record.notices else None) or record.served_name

        def encode() -> tuple[dict[str, bytes], History]:
            items, output = input_.earlier + input_.own, map(_without_logprobs, response["output"])
            # The response last, so that it is evicted last: only through it can its items be deleted.
            entries: dict[str, Struct] = {item["id"]: _StoredItem(item, model) for item in output}
            digests = record.image_digests or []
            entries[response["id"]] = _StoredResponse(response, len(items), is_continuation, model, digests)
            history = history_of(msgspec.json.encode(item) + b"\n" for item in items)
            return {name: msgspec.json.encode(entry) for name, entry in entries.items()}, history

        with suppress(StoreUnavailableError):
            return await self._store.put(_owner(record), *await self._run(record, input_.size, encode))
        return False

    async def response(self, record: RequestRecord, id_: str) -> Json:
        with _outage_as_503():
            value = await self._store.get(_owner(record), id_, renew=False) if _RESPONSE_ID.fullmatch(id_) else None
        if value is None:
            raise _not_found(id_)
        with _later_form_as_503(id_):
            return (await self._run(record, len(value), lambda: _RESPONSES.decode(value))).response

    async def input_items(self, record: RequestRecord, id_: str) -> list[Json]:
        if (found := await self._read(record, id_, renew=False)) is None:
            raise _not_found(id_)
        return found[1]

    async def delete(self, record: RequestRecord, id_: str) -> None:
        output = (await self.response(record, id_))["output"]
        with _outage_as_503():
            await self._store.delete(_owner(record), [*(item["id"] for item in output), id_])

    async def _after(self, record: RequestRecord, id_: str) -> ResolvedInput:
        if not self.is_on:
            raise unsupported("previous_response_id", _OFF)
        if (found := await self._read(record, id_, renew=True)) is None:
            problem = f"there is no such response. {_WHY_NOT_FOUND}"
            raise invalid("previous_response_id", problem, "previous_response_not_found")
        stored, items, size = found

        def join() -> ResolvedInput:
            output = [_without_logprobs(item) for item in stored.response["output"]]
            earlier = with_continuation(items, output) if stored.is_continuation else items + output
            return ResolvedInput(earlier, [], len(msgspec.json.encode(earlier)), stored.model, stored.image_digests)

        return await self._run(record, size, join)

    async def _read(
        self, record: RequestRecord, id_: str, renew: bool
    ) -> tuple[_StoredResponse, list[Json], int] | None:
        """The response, the conversation that it answered, and the bytes that were read."""
        if not _RESPONSE_ID.fullmatch(id_):
            return None
        with _outage_as_503():
            found = await self._store.get_with_history(_owner(record), id_, renew=renew)
        if found is None:
            return None
        size = sum(map(len, found))
        with _later_form_as_503(id_):
            stored, items = await self._run(record, size, lambda: _decode(*found))
        # A Redis that evicts keys by itself can lose the links of a history.
        return (stored, items, size) if len(items) == stored.input_count else None

    async def _resolve_references(
        self, record: RequestRecord, resolved: ResolvedInput, references: list[tuple[int, str]]
    ) -> None:
        if not self.is_on:
            raise unsupported(f"input[{references[0][0]}].type", _OFF)
        ids = list({id_ for _, id_ in references if _ITEM_ID.fullmatch(id_)})
        with _outage_as_503():
            values = dict(zip(ids, await self._store.get_many(_owner(record), ids, renew=True), strict=True))
        for index, id_ in references:
            if (value := values.get(id_)) is None:
                message = f"input[{index}].id: there is no such output item. {_WHY_NOT_FOUND}"
                raise ApiError(404, "item_not_found", message, param=f"input[{index}].id")
            with _later_form_as_503(id_):
                stored, size = await self._run(record, len(value), partial(_decode_item, value))
            resolved.own[index], resolved.model = stored.item, resolved.model or stored.model
            self._add_size(resolved, size)

    async def _run(self, record: RequestRecord, size: int, work: Callable[[], T]) -> T:
        return work() if size <= SMALL_BODY_BYTES else await self._executor.run(record, work)

    def _add_size(self, resolved: ResolvedInput, size: int) -> None:
        resolved.size += size
        if resolved.size > self._max_input_bytes:
            message = f"With what it refers to, the request is larger than the limit of {self._max_input_bytes} bytes."
            raise ApiError(413, "request_too_large", message)


def _decode(value: bytes, history: bytes) -> tuple[_StoredResponse, list[Json]]:
    stored = _RESPONSES.decode(value)
    if isinstance(stored, _StoredResponse):
        return stored, _LINES.decode_lines(history)
    items = [_without_logprobs(item) for item in stored.input]
    return _StoredResponse(stored.response, len(items), stored.is_continuation), items


def _decode_item(value: bytes) -> tuple[_StoredItem, int]:
    stored = msgspec.json.decode(value, type=_StoredItem)
    stored.item = _without_logprobs(stored.item)
    return stored, len(msgspec.json.encode(stored.item))


def _without_logprobs(item: Json) -> Json:
    """They can be hundreds of times the text, and are no part of a conversation."""
    if item.get("type") != "message" or not isinstance(item.get("content"), list):
        return item
    return item | {"content": [part | {"logprobs": []} if part.get("logprobs") else part for part in item["content"]]}


def _not_found(id_: str) -> ApiError:
    return ApiError(404, "response_not_found", f"There is no response {id_[:100]}. {_WHY_NOT_FOUND}.")


@contextmanager
def _later_form_as_503(id_: str) -> Iterator[None]:
    try:
        yield
    except msgspec.MsgspecError:
        message = f"{id_} is in a form that this release cannot read. A later one may have stored it."
        raise _unavailable(message) from None


def _owner(record: RequestRecord) -> str:
    return record.key or ""


@contextmanager
def _outage_as_503() -> Iterator[None]:
    try:
        yield
    except StoreUnavailableError:
        raise _unavailable("The store of responses does not answer.") from None


def _unavailable(message: str) -> ApiError:
    return ApiError(503, "storage_unavailable", message, headers={"retry-after": "2"})
