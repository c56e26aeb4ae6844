"""Where limits are kept: in this process, in a file that its workers share, or in Redis.

A bucket is one number, the time at which it will be full again. Spending moves that time on.
"""

import asyncio
import time
from pathlib import Path
from typing import Protocol

from prometheus_client import Counter

from gateway.access.redis import LIMIT_TIMEOUT_SECONDS, PREFIX, RedisDownError, RedisScripts

_SPEND_SQL = """
INSERT INTO buckets VALUES (:name, :now + :cost)
ON CONFLICT (name) DO UPDATE SET full_at = max(full_at, :now) + :cost
WHERE max(full_at - :now, 0) + :cost <= :ceiling
RETURNING full_at
"""
# On Redis's clock, so that the gateways' own need not agree.
_SPEND_LUA = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local debt = math.max((tonumber(redis.call('GET', KEYS[1])) or now) - now, 0)
if debt + ARGV[1] > tonumber(ARGV[2]) then return {0, tostring(debt)} end
debt = math.max(debt + ARGV[1], 0)
redis.call('SET', KEYS[1], string.format('%.6f', now + debt), 'EX', math.ceil(debt) + 1)
return {1, tostring(debt)}
"""


class Buckets(Protocol):
    async def spend(self, name: str, cost: float, ceiling: float) -> tuple[bool, float]:
        """The debt is the seconds until the bucket is full. Adds `cost` unless the debt would exceed `ceiling`.

        Gives whether it was added, and the debt.
        """

    async def close(self) -> None: ...


class MemoryBuckets:
    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    async def spend(self, name: str, cost: float, ceiling: float) -> tuple[bool, float]:
        now = time.monotonic()
        debt = max(self._full_at.get(name, now) - now, 0)
        if debt + cost > ceiling:
            return False, debt
        self._full_at[name] = now + debt + cost
        return True, max(debt + cost, 0)

    async def close(self) -> None:
        self._full_at.clear()


class FileBuckets:
    def __init__(self, shared_folder: Path) -> None:
        import sqlite3

        self._database = sqlite3.connect(shared_folder / "limits.sqlite", isolation_level=None)
        self._database.executescript(
            "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS buckets (name TEXT PRIMARY KEY, full_at REAL) WITHOUT ROWID"
        )

    async def spend(self, name: str, cost: float, ceiling: float) -> tuple[bool, float]:
        now = time.monotonic()
        values = {"name": name, "now": now, "cost": cost, "ceiling": ceiling}
        spent = self._database.execute(_SPEND_SQL, values).fetchall()
        rows = spent or self._database.execute("SELECT full_at FROM buckets WHERE name = ?", (name,)).fetchall()
        return bool(spent), max(rows[0][0] - now, 0)

    async def close(self) -> None:
        self._database.close()


class RedisBuckets:
    """While Redis does not answer, each gateway enforces the limits alone, with `fallback`."""

    def __init__(self, url: str, fallback: Buckets, failures: Counter) -> None:
        self._redis = RedisScripts(url, LIMIT_TIMEOUT_SECONDS, failures)
        self._fallback = fallback
        self._spending: set[asyncio.Task[tuple[bool, float]]] = set()

    async def spend(self, name: str, cost: float, ceiling: float) -> tuple[bool, float]:
        # In a task of its own, or a client could escape the charge by leaving.
        task = asyncio.create_task(self._spend(name, cost, ceiling))
        self._spending.add(task)
        task.add_done_callback(self._spending.discard)
        return await asyncio.shield(task)

    async def _spend(self, name: str, cost: float, ceiling: float) -> tuple[bool, float]:
        try:
            spent, debt = await self._redis.run(_SPEND_LUA, [PREFIX + name], [cost, ceiling])
        except RedisDownError:
            return await self._fallback.spend(name, cost, ceiling)
        return bool(spent), float(debt)

    async def close(self) -> None:
        await asyncio.gather(*self._spending)
        await self._redis.close()
