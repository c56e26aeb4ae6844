"""A key's tokens for a day and for a month.

Each gateway counts its own in a file, and tells Redis its totals. A total can be sent twice, or late, and still counts
once. So no use is lost or doubled when Redis fails.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from gateway.access.quota_file import Count, QuotaFile
from gateway.access.redis import PREFIX, RedisDownError, RedisScripts
from gateway.config.schema import KeyConfig
from gateway.telemetry.logs import log
from gateway.types.errors import ApiError, SetupError, retry_after

T = TypeVar("T")
_CATCH_UP_SECONDS = 1
_KEPT_MILLISECONDS = 32 * 86_400_000
# For each period, takes one gateway's total and gives that of all others.
_SHARE_LUA = f"""
local others = {{}}
for at, name in ipairs(KEYS) do
  local known, own = tonumber(redis.call('HGET', name, ARGV[1])) or 0, tonumber(ARGV[at + 1])
  others[at] = (tonumber(redis.call('HGET', name, 'total')) or 0) - known
  if own > known then
    redis.call('HSET', name, ARGV[1], ARGV[at + 1], 'total', string.format('%d', others[at] + own))
    redis.call('PEXPIRE', name, {_KEPT_MILLISECONDS})
  end
end
return others
"""


class Quota(NamedTuple):
    setting: Literal["tokens_per_day", "tokens_per_month"]
    limit: int
    used: int
    resets: datetime


class Quotas:
    def __init__(
        self,
        file: QuotaFile,
        redis: RedisScripts | None = None,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._file, self._redis, self._now = file, redis, now
        self._thread = ThreadPoolExecutor(1, "quotas")
        self._catching_up: asyncio.Task[None] | None = None

    def open(self) -> None:
        """So that a file that cannot be used stops the start, and Redis gets what an earlier run could not send."""
        self._thread.submit(lambda: self._file.origin).result()
        self._keep_up()

    async def of(self, key: KeyConfig) -> list[Quota]:
        """Those that the key has."""
        now = self._now()
        try:
            today, this_month = await self._add(key.name, 0, now)
        except SetupError:
            message = "The gateway cannot count this key's tokens now. Its log has the cause."
            raise ApiError(503, "storage_unavailable", message, headers=retry_after(5)) from None
        midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
        next_month = (midnight.replace(day=1) + timedelta(31)).replace(day=1)
        quotas = (
            Quota("tokens_per_month", key.tokens_per_month or 0, this_month, next_month),
            Quota("tokens_per_day", key.tokens_per_day or 0, today, midnight + timedelta(1)),
        )
        return [quota for quota in quotas if quota.limit]

    async def charge(self, key: str, tokens: int) -> None:
        """What cannot be written or sent now is tried again."""
        with suppress(SetupError):
            await self._add(key, tokens, self._now())

    async def close(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()
            await self._catch_up()
        self._thread.shutdown()
        if self._redis:
            await self._redis.close()

    async def _add(self, key: str, tokens: int, now: datetime) -> list[int]:
        """Gives the tokens of the day and of the month."""
        self._keep_up()
        periods = (f"{now:%Y-%m-%d}", f"{now:%Y-%m}")
        counts, origin = await self._on_thread(lambda: (self._file.add(key, periods, tokens), self._file.origin))
        if self._redis:
            with suppress(RedisDownError):
                counts = await self._shared(self._redis, origin, key, periods, counts)
        return [count.own + count.others for count in counts]

    async def _shared(
        self, redis: RedisScripts, origin: str, key: str, periods: Sequence[str], counts: list[Count]
    ) -> list[Count]:
        names = [f"{PREFIX}quota:{period}:{key}" for period in periods]
        totals = await redis.run(_SHARE_LUA, names, [origin, *(count.own for count in counts)])
        # A Redis that has lost its data must not give tokens back.
        shared = [Count(own, own, max(others, total)) for (own, _, others), total in zip(counts, totals, strict=True)]
        if shared != counts:
            await self._on_thread(partial(self._file.note, key, periods, shared))
        return shared

    async def _on_thread(self, work: Callable[[], T]) -> T:
        """Shielded, or a client could escape the charge by leaving."""
        try:
            return await asyncio.shield(asyncio.wrap_future(self._thread.submit(work)))
        except SetupError as error:
            log.error("quota_file_failed", problem=str(error))
            raise

    def _keep_up(self) -> None:
        async def again_and_again() -> None:
            while True:
                await asyncio.sleep(_CATCH_UP_SECONDS)
                await self._catch_up()

        self._catching_up = self._catching_up or asyncio.create_task(again_and_again())

    async def _catch_up(self) -> None:
        behind = partial(self._file.keys_behind, f"{self._now():%Y-%m}", is_shared=self._redis is not None)
        with suppress(SetupError):
            for key in await self._on_thread(behind):
                await self._add(key, 0, self._now())
