"""Values that only someone who has their secret can find, read or forge. The secrets are made from a conversation."""

import asyncio
import hashlib
import os
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gateway.access.memory_store import MemoryStore
from gateway.access.redis_store import RedisStore
from gateway.access.store import LocalStore, Store, StoreUnavailableError
from gateway.config.schema import Config
from gateway.telemetry.metrics import Metrics

T = TypeVar("T")
_NONCE_BYTES = 12
_PATIENCE_SECONDS = 0.5  # a request goes on without a store that is slower


class SealedStore:
    """A secret has 32 bytes. What stays in this process's memory is not encrypted."""

    def __init__(self, store: Store | MemoryStore, *, is_on: bool = True) -> None:
        self.is_on = is_on
        self._store = store
        self._running: set[asyncio.Task[Any]] = set()
        self._overdue: asyncio.Task[Any] | None = None

    async def get_many(self, owner: str, secrets: Sequence[bytes]) -> list[bytes | None]:
        if isinstance(self._store, MemoryStore):
            return await self._store.get_many(owner, secrets, renew=True)
        values = await self._in_time(self._store.get_many(owner, list(map(_name_of, secrets)), renew=True))
        return [value and _opened(secret, value) for secret, value in zip(secrets, values, strict=True)]

    async def put(self, owner: str, entries: Mapping[bytes, bytes]) -> None:
        """A failure is not reported: whoever looks for the entries will find none."""
        if isinstance(self._store, MemoryStore):
            await self._store.put(owner, entries)
            return
        sealed = {_name_of(secret): _sealed(secret, value) for secret, value in entries.items()}
        with suppress(StoreUnavailableError):
            await self._in_time(self._store.put(owner, sealed))

    async def close(self) -> None:
        await self._store.close()

    async def _in_time(self, call: Coroutine[Any, Any, T]) -> T:
        """The call runs on, so that its own timeout can tell that the store is down."""
        if self._overdue and not self._overdue.done():
            call.close()
            raise StoreUnavailableError
        self._running.add(task := asyncio.create_task(call))
        task.add_done_callback(self._forget)
        if not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
            self._overdue = task
            raise StoreUnavailableError
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # or asyncio would report one that nobody waited for


def turn_store(config: Config, shared_folder: Path | None, metrics: Metrics) -> SealedStore:
    """Shared as stored responses are."""
    turns, evictions = config.turns, metrics.evictions
    store: Store | MemoryStore = MemoryStore(turns, evictions)
    if config.redis_url:
        store = RedisStore(turns, config.redis_url, metrics.redis_failures, evictions, "turns")
    elif shared_folder:
        store = LocalStore(turns, shared_folder, evictions, "turns.sqlite")
    return SealedStore(store, is_on=turns.keep)


def _name_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()[:32]


def _sealed(secret: bytes, value: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return (nonce := os.urandom(_NONCE_BYTES)) + AESGCM(secret).encrypt(nonce, value, None)


def _opened(secret: bytes, sealed: bytes) -> bytes | None:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(secret).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None
