"""Stored responses: their form, and how a request's references to them become items.

A response is stored with its whole conversation, so it outlives those before it. Each output item is also stored
under its own id, so that a reference to it does not load the whole conversation.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from gateway.access.executor import FairExecutor
from gateway.access.store import Store, StoreUnavailableError
from gateway.api.http.exchange import SMALL_BODY_BYTES
from gateway.api.http.parsing import Json
from gateway.api.openai.response_items import is_reference, with_continuation
from gateway.api.shapes import MAX_MESSAGES
from gateway.config.schema import Config
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, invalid, unsupported

_RESPONSE_ID, _ITEM_ID = re.compile(r"resp_[0-9a-f]{24}"), re.compile(r"(msg|rs|fc|ctc)_[0-9a-f]{25,32}")
_WHY_NOT_FOUND = "It has expired or been deleted, was not stored, or belongs to another key"
_OFF = "this gateway stores no responses. Send the whole conversation in `input`, with `store: false`"


# Redis outlives an upgrade. A change to these forms needs a new version, and the old ones must still open.
class StoredResponse(Struct, tag_field="version", tag=1, omit_defaults=True):
    response: Json
    input: list[Json]  # the earlier turns too, with references resolved
    is_continuation: bool = False  # the request had `continue_final_message`

    @property
    def conversation(self) -> list[Json]:
        output: list[Json] = self.response["output"]
        return with_continuation(self.input, output) if self.is_continuation else self.input + output


class _StoredItem(Struct, tag_field="version", tag=1):
    item: Json


_Entry = TypeVar("_Entry", StoredResponse, _StoredItem)


class ResolvedInput(Struct):
    earlier: list[Json]  # from `previous_response_id`
    own: list[Json]
    size: int  # in bytes


class ResponseStorage:
    """Every method works on the entries of the record's key, and cannot reach another key's."""

    def __init__(self, store: Store, config: Config, executor: FairExecutor) -> None:
        self.is_on = config.responses.store
        self._store = store
        self._max_bytes = config.responses.max_bytes
        self._max_input_bytes = config.server.max_body_bytes
        self._executor = executor

    async def resolve(
        self, record: RequestRecord, previous_id: str | None, items: list[Json], size: int
    ) -> ResolvedInput:
        resolved = ResolvedInput([], [], size)
        if previous_id is not None:
            if not self.is_on:
                raise unsupported("previous_response_id", _OFF)
            previous, size = await self._read(record, previous_id, StoredResponse, renew=True)
            if previous is None:
                problem = f"there is no response {previous_id[:100]}. {_WHY_NOT_FOUND}"
                raise invalid("previous_response_id", problem, "previous_response_not_found")
            resolved.earlier = previous.conversation
            self._add_size(resolved, size)
        if len(resolved.earlier) + len(items) > MAX_MESSAGES:
            raise invalid("input", f"with the earlier turns, it has more than {MAX_MESSAGES} items")
        for index, item in enumerate(items):
            if is_reference(item):
                item, size = await self._item(record, str(item.get("id")), f"input[{index}]")
                self._add_size(resolved, size)
            resolved.own.append(item)
        return resolved

    async def save(self, record: RequestRecord, response: Json, input_: ResolvedInput, is_continuation: bool) -> bool:
        """Gives whether it is stored."""

        def encode() -> dict[str, bytes]:
            # The response last, so that it is evicted last: only through it can its items be deleted.
            entries: dict[str, Struct] = {item["id"]: _StoredItem(item) for item in response["output"]}
            entries[response["id"]] = StoredResponse(response, input_.earlier + input_.own, is_continuation)
            return {name: msgspec.json.encode(entry) for name, entry in entries.items()}

        entries = encode() if input_.size <= SMALL_BODY_BYTES else await self._executor.run(record, encode)
        if sum(map(len, entries.values())) <= self._max_bytes:
            with suppress(StoreUnavailableError):
                if await self._store.put(_owner(record), entries):
                    return True
                # Some of the entries may have found room, and the client will be told that nothing is kept.
                await self._store.delete(_owner(record), list(entries))
        return False

    async def load(self, record: RequestRecord, id_: str) -> StoredResponse:
        stored, _ = await self._read(record, id_, StoredResponse, renew=False)
        if stored is None:
            raise ApiError(404, "response_not_found", f"There is no response {id_[:100]}. {_WHY_NOT_FOUND}.")
        return stored

    async def delete(self, record: RequestRecord, id_: str) -> None:
        output = (await self.load(record, id_)).response["output"]
        with _outage_as_503():
            await self._store.delete(_owner(record), [*(item["id"] for item in output), id_])

    async def _item(self, record: RequestRecord, id_: str, place: str) -> tuple[Json, int]:
        if not self.is_on:
            raise unsupported(f"{place}.type", _OFF)
        stored, size = await self._read(record, id_, _StoredItem, renew=True)
        if stored is None:
            message = f"{place}.id: there is no output item {id_[:100]}. {_WHY_NOT_FOUND}"
            raise ApiError(404, "item_not_found", message, param=f"{place}.id")
        return stored.item, size

    async def _read(
        self, record: RequestRecord, id_: str, form: type[_Entry], renew: bool
    ) -> tuple[_Entry | None, int]:
        """The entry and its size."""
        if not (_RESPONSE_ID if form is StoredResponse else _ITEM_ID).fullmatch(id_):
            return None, 0
        with _outage_as_503():
            value = await self._store.get(_owner(record), id_, renew=renew)
        if value is None:
            return None, 0
        decode = partial(msgspec.json.decode, value, type=form)
        try:
            return decode() if len(value) <= SMALL_BODY_BYTES else await self._executor.run(record, decode), len(value)
        except msgspec.MsgspecError:
            raise _unavailable(
                f"{id_} is in a form that this release cannot read. A later one may have stored it."
            ) from None

    def _add_size(self, resolved: ResolvedInput, size: int) -> None:
        resolved.size += size
        if resolved.size > self._max_input_bytes:
            message = f"With what it refers to, the request is larger than the limit of {self._max_input_bytes} bytes."
            raise ApiError(413, "request_too_large", message)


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
