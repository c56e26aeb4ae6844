"""What is stored for a key, and the store in this process or in a file that its workers share.

An entry lasts `ttl_seconds`. Beyond `max_bytes`, the owner that holds the most loses its oldest entries, so that one
key cannot push out what the others have stored.

An entry may have a history, which is a list of parts. Where an owner's histories begin alike, those parts are kept
once, until the last entry that has them goes.
"""

import asyncio
import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from prometheus_client import Counter

from gateway.telemetry.logs import log

if TYPE_CHECKING:
    from sqlite3 import Connection

T = TypeVar("T")
TIMEOUT_SECONDS = 2
PART_OVERHEAD = 200  # bytes that count for a part's name and links, since one request can have thousands of tiny parts

History = Sequence[tuple[str, bytes]]


def history_of(parts: Iterable[bytes]) -> History:
    """Names each part by a hash of it and of all before it."""
    digest, history = hashlib.sha256(), []
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
        history.append((f"#{digest.hexdigest()[:32]}", part))
    return history


class StoreUnavailableError(Exception):
    pass


class Retention(Protocol):
    @property
    def ttl_seconds(self) -> float: ...

    @property
    def max_bytes(self) -> int: ...


class Store(ABC):
    """An entry's name has no colon and no `#`. With `renew`, the time of an entry that is read begins again."""

    def __init__(self, retention: Retention, evictions: Counter) -> None:
        self._retention, self._evictions = retention, evictions

    async def put(self, owner: str, entries: Mapping[str, bytes], history: History = ()) -> bool:
        """Keeps all or none, and gives which. The last entry has the history. One that exists is replaced."""
        size = sum(map(len, entries.values())) + sum(len(part) + PART_OVERHEAD for _, part in history)
        if size > self._retention.max_bytes:
            return False
        is_kept, evicted = await self._put(owner, entries, history) if entries else (True, 0)
        self._evictions.inc(evicted)
        return is_kept

    async def get(self, owner: str, name: str, *, renew: bool) -> bytes | None:
        return (await self.get_many(owner, [name], renew=renew))[0]

    @abstractmethod
    async def get_many(self, owner: str, names: Sequence[str], renew: bool) -> list[bytes | None]: ...

    @abstractmethod
    async def get_with_history(self, owner: str, name: str, *, renew: bool) -> tuple[bytes, bytes] | None:
        """The entry, and its history's parts joined."""

    @abstractmethod
    async def delete(self, owner: str, names: Sequence[str]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _put(self, owner: str, entries: Mapping[str, bytes], history: History) -> tuple[bool, int]:
        """Gives whether they are kept, and how many entries were evicted."""


_TABLES = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (
  owner TEXT, name TEXT, expires REAL, last_part TEXT, value BLOB, PRIMARY KEY (owner, name)
);
CREATE INDEX IF NOT EXISTS by_age ON entries (expires);
CREATE INDEX IF NOT EXISTS by_owner_and_age ON entries (owner, expires);
CREATE INDEX IF NOT EXISTS by_last_part ON entries (owner, last_part);
CREATE TABLE IF NOT EXISTS parts (owner TEXT, name TEXT, parent TEXT, value BLOB, PRIMARY KEY (owner, name));
CREATE INDEX IF NOT EXISTS by_parent ON parts (owner, parent);
CREATE TABLE IF NOT EXISTS usage (owner TEXT PRIMARY KEY, bytes INTEGER);
CREATE INDEX IF NOT EXISTS by_bytes ON usage (bytes);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS bytes;
""" + "".join(
    f"""
CREATE TRIGGER IF NOT EXISTS {table}_{event} AFTER {event} ON {table} BEGIN
  INSERT INTO usage VALUES ({row}.owner, {sign}(length({row}.value) + {overhead}))
  ON CONFLICT (owner) DO UPDATE SET bytes = bytes + excluded.bytes;
  UPDATE total SET bytes = bytes {sign} (length({row}.value) + {overhead});
END;"""
    for table, overhead in (("entries", 0), ("parts", PART_OVERHEAD))
    for event, row, sign in (("INSERT", "new", "+"), ("DELETE", "old", "-"))
)
_NAMED = "owner = ? AND name = ?"
_NEXT_TO_EVICT = """
rowid = (
  SELECT rowid FROM entries WHERE owner = (SELECT owner FROM usage ORDER BY bytes DESC LIMIT 1) ORDER BY expires LIMIT 1
) AND (SELECT bytes FROM total) > ?
"""
_DROP_UNUSED_PART = """
DELETE FROM parts WHERE owner = :owner AND name = :name
AND NOT EXISTS (SELECT 1 FROM entries WHERE owner = :owner AND last_part = :name)
AND NOT EXISTS (SELECT 1 FROM parts WHERE owner = :owner AND parent = :name)
RETURNING parent
"""
_PARTS_FROM_LAST = """
WITH RECURSIVE history (parent, value) AS (
  SELECT last_part, x'' FROM entries WHERE owner = :owner AND name = :name
  UNION ALL
  SELECT parts.parent, parts.value FROM history JOIN parts ON parts.owner = :owner AND parts.name = history.parent
) SELECT value FROM history
"""


class LocalStore(Store):
    """SQLite, in memory unless workers share it. It has a thread of its own, since an entry can be megabytes."""

    def __init__(
        self, retention: Retention, shared_folder: Path | None, evictions: Counter, file_name: str = "responses.sqlite"
    ) -> None:
        super().__init__(retention, evictions)
        self._path = shared_folder / file_name if shared_folder else ":memory:"
        self._thread = ThreadPoolExecutor(1, "store")
        self._last_expiry: asyncio.TimerHandle | None = None

    async def get_many(self, owner: str, names: Sequence[str], renew: bool) -> list[bytes | None]:
        return await self._run(lambda database: [self._select(database, owner, name, renew) for name in names])

    async def get_with_history(self, owner: str, name: str, *, renew: bool) -> tuple[bytes, bytes] | None:
        def select(database: "Connection") -> tuple[bytes, bytes] | None:
            if (value := self._select(database, owner, name, renew)) is None:
                return None
            rows = database.execute(_PARTS_FROM_LAST, {"owner": owner, "name": name}).fetchall()
            return value, b"".join(part for (part,) in reversed(rows))

        return await self._run(select)

    async def delete(self, owner: str, names: Sequence[str]) -> None:
        await self._run(lambda database: [_drop(database, _NAMED, owner, name) for name in names])

    async def close(self) -> None:
        if self._last_expiry:
            self._last_expiry.cancel()
        self._thread.shutdown(wait=False)

    async def _put(self, owner: str, entries: Mapping[str, bytes], history: History) -> tuple[bool, int]:
        def insert(database: "Connection") -> tuple[bool, int]:
            first, last = next(iter(entries)), list(entries)[-1]
            expires = time.monotonic() + self._retention.ttl_seconds
            for name, value in entries.items():
                _drop(database, _NAMED, owner, name)
                last_part = history[-1][0] if history and name == last else None
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", (owner, name, expires, last_part, value))
            for at, (name, value) in reversed(list(enumerate(history))):
                row = (owner, name, history[at - 1][0] if at else None, value)
                if not database.execute("INSERT INTO parts VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", row).rowcount:
                    break  # it is there, and so are all before it
            evicted = 0
            while _drop(database, _NEXT_TO_EVICT, self._retention.max_bytes):
                evicted += 1
            if not database.execute(f"SELECT 1 FROM entries WHERE {_NAMED}", (owner, first)).fetchall():
                return False, evicted + sum(_drop(database, _NAMED, owner, name) for name in entries)
            return True, evicted

        return await self._run(insert)

    def _select(self, database: "Connection", owner: str, name: str, renew: bool) -> bytes | None:
        if renew:
            expires = time.monotonic() + self._retention.ttl_seconds
            database.execute(f"UPDATE entries SET expires = ? WHERE {_NAMED}", (expires, owner, name))
        rows = database.execute(f"SELECT value FROM entries WHERE {_NAMED}", (owner, name)).fetchall()
        return rows[0][0] if rows else None

    async def _run(self, work: Callable[["Connection"], T]) -> T:
        loop = asyncio.get_running_loop()
        if self._last_expiry:
            self._last_expiry.cancel()
        # Each transaction removes expired entries. This timer runs an empty one, in case no further request comes.
        delay = self._retention.ttl_seconds + 1
        self._last_expiry = loop.call_later(delay, self._thread.submit, self._transaction, bool)
        return await loop.run_in_executor(self._thread, self._transaction, work)

    def _transaction(self, work: Callable[["Connection"], T]) -> T:
        import sqlite3

        try:
            with self._database as database:
                _drop(database, "expires <= ?", time.monotonic())
                return work(database)
        except sqlite3.OperationalError as error:  # a full disk, or a lock that another worker holds too long
            log.warning("store_failed", problem=str(error))
            raise StoreUnavailableError from None

    @cached_property
    def _database(self) -> "Connection":
        import sqlite3

        database = sqlite3.connect(self._path, TIMEOUT_SECONDS, isolation_level="IMMEDIATE")
        database.executescript(_TABLES)
        return database


def _drop(database: "Connection", condition: str, *values: object) -> int:
    """Removes entries, and the parts that only they had. Gives the number of entries."""
    rows = database.execute(f"DELETE FROM entries WHERE {condition} RETURNING owner, last_part", values).fetchall()
    for owner, part in rows:
        while part and (dropped := database.execute(_DROP_UNUSED_PART, {"owner": owner, "name": part}).fetchall()):
            part = dropped[0][0]
    return len(rows)
