"""A key's `max_concurrency`. Its generations stand in one line, whichever model, worker or gateway they came to.

The first so many in the line have a place. The others wait here, and so take no room in any model's queue.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field
from prometheus_client import Counter, Gauge

from gateway.access.redis import PREFIX, RedisDownError, RedisScripts

if TYPE_CHECKING:
    import sqlite3

_REDIS_TIMEOUT_SECONDS = 0.5
_LOOK_SECONDS = 0.02  # for places that other processes have freed
_LEASE_SECONDS, _RENEW_SECONDS = 10, 2  # after the first, a gateway that was killed has lost its places
_SETUP = """
PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS line (ticket INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT, worker INTEGER);
CREATE INDEX IF NOT EXISTS by_key ON line (key, ticket)
"""
_FRONT = "SELECT ticket, worker FROM line WHERE key = ? ORDER BY ticket LIMIT ?"
# A process states all its tickets each time, so a call that is lost leaves nothing wrong behind.
# Gives the length of the line, and those of the process's tickets that have a place.
_STAND_LUA = """
local now, owner, limit, lease = tonumber(redis.call('TIME')[1]), ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local new, line, placed = {}, {}, {}
for at = 4, #ARGV do new[ARGV[at]] = true end
for _, entry in ipairs(cjson.decode(redis.call('GET', KEYS[1]) or '[]')) do
  if entry[1] ~= owner then
    if entry[3] > now then line[#line + 1] = entry end
  elseif new[entry[2]] then
    new[entry[2]], line[#line + 1] = nil, {owner, entry[2], now + lease}
  end
end
for at = 4, #ARGV do
  if new[ARGV[at]] then line[#line + 1] = {owner, ARGV[at], now + lease} end
end
for at = 1, math.min(limit, #line) do
  if line[at][1] == owner then placed[#placed + 1] = tonumber(line[at][2]) end
end
if #line == 0 then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], cjson.encode(line), 'EX', lease) end
return {#line, placed}
"""


class _Line(Struct):
    """This process's part of a key's line."""

    limit: int  # the latest, which holds for those that already wait too
    turns: dict[int, asyncio.Future[None]] = {}  # by ticket, and done once it has a place
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    serving: asyncio.Task[None] | None = None


class Places:
    """Workers share a line in a file. The front of it joins the gateways' line in Redis, while that answers."""

    def __init__(self, shared_folder: Path | None = None) -> None:
        self._path = shared_folder / "places.sqlite" if shared_folder else ":memory:"
        self._redis: RedisScripts | None = None
        self._owner = os.urandom(8).hex()
        self._is_shared = shared_folder is not None
        self._lines: dict[str, _Line] = {}

    def share_through(self, redis_url: str, failures: Counter) -> None:
        self._redis, self._is_shared = RedisScripts(redis_url, _REDIS_TIMEOUT_SECONDS, failures), True

    @asynccontextmanager
    async def hold(self, key: str, limit: int, seconds: float, in_line: Gauge) -> AsyncIterator[bool]:
        """Gives whether a place came free in time."""
        ticket = self._database.execute("INSERT INTO line VALUES (NULL, ?, ?)", (key, os.getpid())).lastrowid or 0
        line = self._lines.setdefault(key, _Line(limit))
        line.limit, line.serving = limit, line.serving or asyncio.create_task(self._serve(key, line))
        turn = line.turns[ticket] = asyncio.get_running_loop().create_future()
        line.changed.set()
        in_line.inc()
        try:
            await asyncio.wait([turn], timeout=seconds)
            yield turn.done()
        finally:
            del line.turns[ticket]
            line.changed.set()
            in_line.dec()
            self._database.execute("DELETE FROM line WHERE ticket = ?", (ticket,))

    async def running(self, key: str, limit: int) -> int:
        """How many places the key holds, on all workers and gateways."""
        length, _ = await self._stand(key, limit, "nobody", [])
        return min(limit, max(length, len(self._front(key, limit))))

    async def close(self) -> None:
        """Once all requests have ended."""
        await asyncio.gather(*(line.serving for line in self._lines.values() if line.serving and not line.turns))
        if self._redis:
            await self._redis.close()

    @cached_property
    def _database(self) -> "sqlite3.Connection":
        import sqlite3

        database = sqlite3.connect(self._path, isolation_level=None)
        database.executescript(_SETUP)
        return database

    async def _serve(self, key: str, line: _Line) -> None:
        try:
            while line.turns or line.changed.is_set():
                line.changed.clear()
                tickets = [ticket for ticket in self._front(key, line.limit) if ticket in line.turns]
                _, placed = await self._stand(key, line.limit, self._owner, tickets)
                for ticket in placed:
                    if (turn := line.turns.get(ticket)) and not turn.done():
                        turn.set_result(None)
                if line.turns:
                    must_look = self._is_shared and len(placed) < len(line.turns)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(line.changed.wait(), _LOOK_SECONDS if must_look else _RENEW_SECONDS)
        finally:
            line.serving = None

    async def _stand(self, key: str, limit: int, owner: str, tickets: list[int]) -> tuple[int, list[int]]:
        if self._redis:
            with suppress(RedisDownError):
                arguments: list[str | float] = [owner, limit, _LEASE_SECONDS, *tickets]
                length, placed = await self._redis.run(_STAND_LUA, [f"{PREFIX}places:1:{key}"], arguments)
                return length, placed
        return len(tickets), tickets

    def _front(self, key: str, limit: int) -> dict[int, int]:
        """This server's first tickets, each with its worker. Those of a worker that was killed leave the line."""
        front = dict(self._database.execute(_FRONT, (key, limit)))
        if dead := [(worker,) for worker in set(front.values()) if not _is_alive(worker)]:
            self._database.executemany("DELETE FROM line WHERE worker = ?", dead)
            return self._front(key, limit)
        return front


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):  # another user's process has its number now
        return False
    return True
