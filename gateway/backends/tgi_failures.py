"""Keeps a grammar that has raised in TGI's shard from doing so again, since that fails every request in the batch.

They all get the same error. So a replica has one new grammar at a time, and only that one can be blamed.
"""

import asyncio
import hashlib
import re
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from cachetools import LRUCache

from gateway.backends.base import BackendError, RejectedError
from gateway.model.vocabulary import Vocabulary
from gateway.types.generation import Delta, Sampling

FAILED_BEFORE = "tgi's shard failed while it compiled this grammar, so it is not sent there again"
# What outlines-core and interegular raise. Any other error, such as a lack of memory, says nothing of the grammar.
COMPILE_ERROR = re.compile(
    r"vocabulary does not allow|max\(\) (arg is an empty|iterable argument is empty)|Invalid Character-range"
    r"|multiply an FSM|Cannot convert token|maximum recursion depth"
)
_REMEMBERED = 4096
# For the whole process, so that neither another replica nor a reloaded one has to learn it again.
_failed = LRUCache[bytes, bool](_REMEMBERED)
_failed_lock = threading.Lock()  # requests are planned in threads


class GrammarGuard:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = LRUCache[bytes, bool](_REMEMBERED)
        self._one_at_a_time = asyncio.Lock()

    def has_failed(self, sampling: Sampling) -> bool:
        return bool(_failed) and _has_failed(self._key(sampling))

    def has_compiled(self, sampling: Sampling) -> bool:
        return self._compiled.get(self._key(sampling), False)

    async def first_use(self, sampling: Sampling, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Delta, None]:
        """The same deltas. The first of them shows that the grammar has compiled."""
        key, first = self._key(sampling), None
        async with aclosing(deltas):
            async with self._one_at_a_time:
                if _has_failed(key):
                    raise RejectedError(FAILED_BEFORE)
                if key not in self._compiled:
                    first = await _first_of(deltas, key)
                    self._compiled[key] = True
            if first:
                yield first
            async for delta in deltas:
                yield delta

    def _key(self, sampling: Sampling) -> bytes:
        return hashlib.sha256(self._vocabulary.fingerprint + msgspec.json.encode(sampling.constraint)).digest()


def _has_failed(key: bytes) -> bool:
    with _failed_lock:
        return _failed.get(key, False)


async def _first_of(deltas: AsyncGenerator[Delta, None], key: bytes) -> Delta:
    try:
        return await anext(deltas)
    except BackendError as error:
        if isinstance(error, RejectedError) or not COMPILE_ERROR.search(error.detail):
            raise
        with _failed_lock:
            _failed[key] = True
        raise RejectedError(FAILED_BEFORE, error.detail) from None
