"""Who sent a request, and what it is charged: its key's limits for a minute, with OpenAI's headers, and its quotas."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from gateway.access.buckets import Buckets, MemoryBuckets
from gateway.access.checkpoints import Checkpoints
from gateway.access.executor import FairExecutor
from gateway.access.held_bytes import HeldBytes
from gateway.access.places import Places
from gateway.access.quota_file import QuotaFile, default_path
from gateway.access.quotas import Quotas
from gateway.access.sealed_store import SealedStore
from gateway.config.schema import KeyConfig, ServerConfig
from gateway.telemetry.captures import Captures
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.deadline import Deadline, TooSlowError, current_deadline
from gateway.types.errors import ApiError, Refusal, invalid, retry_after

T = TypeVar("T")
_MINUTE = 60
_FULL_DEBT = _MINUTE + 1e-6  # allows for rounding when many small costs are added up
_NO_CEILING = 1e12
_INLINE_SECONDS = 0.003
_HOLDING_STEP = 2**16  # a request takes room in such steps, so that a growing reply seldom has to ask


class KeyLimitError(ApiError):
    """The key has used up its allowance, whichever model it asks."""

    def __init__(
        self, message: str, headers: dict[str, str], limit: Refusal, code: str = "rate_limit_exceeded"
    ) -> None:
        super().__init__(429, code, message, headers=headers, refusal=limit)


class Resources(Struct, frozen=True):
    """What callers share."""

    metrics: Metrics
    buckets: Buckets = field(default_factory=MemoryBuckets)
    held: HeldBytes = field(default_factory=lambda: HeldBytes(ServerConfig().max_held_bytes))
    cache_scopes: set[str] = set()  # of all keys
    quotas: Quotas = field(default_factory=lambda: Quotas(QuotaFile(default_path())))
    turns: SealedStore | None = None
    captures: Captures | None = None
    executor: FairExecutor = field(default_factory=FairExecutor)
    places: Places = field(default_factory=Places)
    checkpoints: Checkpoints[Any] = field(default_factory=Checkpoints)


class Caller:
    """`key` is None on a gateway that has no keys."""

    def __init__(self, key: KeyConfig | None, record: RequestRecord, shared: Resources) -> None:
        self.key, self.record, self.shared = key, record, shared
        if key:
            record.key, record.priority = key.name, key.priority
        self._is_charged, self._reserved, self._owes_quota = False, 0, False
        self.held_bytes = self._unused = 0

    @property
    def has_neighbours(self) -> bool:
        """Whether some key is outside its `cache_group`."""
        return self.key is not None and self.shared.cache_scopes != {self.key.cache_scope}

    async def run(self, work: Callable[[], T], *, inline: bool = False) -> T:
        """On a thread, in this key's turn. `inline` work begins here, and again on a thread if it proves slow."""
        if inline:
            try:
                return _within(Deadline(_INLINE_SECONDS), work)
            except TooSlowError:
                pass
        deadline = Deadline()
        try:
            return await self.shared.executor.run(self.record, partial(_within, deadline, work))
        except TooSlowError as error:
            raise invalid("messages", f"{error} for this request. Shorten it", "template_timeout") from None
        finally:
            deadline.is_abandoned = True

    def hold(self, size: int) -> None:
        """Counts memory that the request keeps until it ends."""
        self._unused -= size
        if self._unused < 0:
            size, held = max(-self._unused, _HOLDING_STEP), self.shared.held
            if 2 * (self.held_bytes + size) > held.limit:
                problem = f"The request needs more than half of the {held.limit} bytes of `server.max_held_bytes`."
                raise ApiError(413, "request_too_large", problem)
            if not held.take(self.record.key, size):
                message = "This key's open requests hold all the memory that it may have. Send fewer at a time."
                raise KeyLimitError(message, retry_after(1), "max_held_bytes")
            self.held_bytes, self._unused = self.held_bytes + size, self._unused + size
            self.shared.metrics.held_bytes.inc(size)

    def let_go(self) -> None:
        if size := self.held_bytes:
            self.held_bytes = self._unused = 0
            self.shared.held.give_back(self.record.key, size)
            self.shared.metrics.held_bytes.dec(size)

    @asynccontextmanager
    async def place(self, seconds: float) -> AsyncIterator[None]:
        """For one generation or batch. Waits so long for its turn under the key's `max_concurrency`, if it has one."""
        if not (self.key and (limit := self.key.max_concurrency)):
            yield
            return
        async with self.shared.places.hold(self.key.name, limit, seconds, self.shared.metrics.places) as has_place:
            if not has_place:
                message = f"This key may run {limit} generations at once, and its turn did not come in {seconds:g} s."
                raise KeyLimitError(message, retry_after(1), "max_concurrency")
            await self.confirm_quota()
            yield

    async def charge_request(self) -> None:
        """Before the request's first costly step. It counts once, however many of those it has."""
        if self.key and self.key.requests_per_minute and not self._is_charged:
            self._is_charged = True
            await self._spend("requests", 1, self.key.requests_per_minute)

    async def reserve_tokens(self, tokens: int) -> None:
        if self.key and (self.key.tokens_per_day or self.key.tokens_per_month):
            await self._require_quota(self.key)
        if self.key and (limit := self.key.tokens_per_minute):
            if tokens > limit:
                message = f"This prompt has {tokens} tokens, and this key may use {limit} a minute."
                raise KeyLimitError(message, {"x-should-retry": "false"}, "tokens_per_minute")
            await self._spend("tokens", tokens, limit)
            self._reserved = tokens
            self.shared.metrics.reserved.inc(tokens)

    async def confirm_quota(self) -> None:
        """After a wait, in which the key's other requests may have spent it. One that has begun may end."""
        if self._owes_quota and self.key and not self.record.usage.prompt_tokens and not self.record.prompt_length:
            await self._require_quota(self.key)

    async def settle(self) -> None:
        """Charges the tokens used beyond those reserved, or refunds a prompt that no model read."""
        if self._owes_quota and self.key:
            self._owes_quota, usage = False, self.record.usage
            await self.shared.quotas.charge(self.key.name, usage.prompt_tokens + usage.completion_tokens)
        if self.key and (limit := self.key.tokens_per_minute) and (reserved := self._reserved):
            self._reserved, usage = 0, self.record.usage
            self.shared.metrics.reserved.dec(reserved)
            if owed := usage.prompt_tokens + usage.completion_tokens - reserved:
                await self.shared.buckets.spend(self._bucket("tokens", limit), owed * _MINUTE / limit, _NO_CEILING)

    async def standing(self) -> dict[str, dict[str, object] | None]:
        """Each limit of the key with what is left of it, or None where it has none. To ask costs nothing."""
        limits: dict[str, dict[str, object] | None] = {"tokens_per_day": None, "tokens_per_month": None}
        for unit in ("requests", "tokens"):
            limits[setting := f"{unit}_per_minute"] = None
            if limit := getattr(self.key, setting, None):
                _, debt = await self.shared.buckets.spend(self._bucket(unit, limit), 0, _NO_CEILING)
                limits[setting] = {"limit": limit, "remaining": _remaining(debt, limit)}
        if self.key and self.key.has_quota:
            for setting, limit, used, resets in await self.shared.quotas.of(self.key):
                limits[setting] = {"limit": limit, "used": used, "remaining": max(0, limit - used), "resets": resets}
        return limits

    async def _require_quota(self, key: KeyConfig) -> None:
        for setting, limit, used, resets in await self.shared.quotas.of(key):
            if used >= limit:
                period = setting.removeprefix("tokens_per_")
                message = (
                    f"This key has used its {limit} tokens a {period}. It has more on {resets:%Y-%m-%d} at 00:00 UTC."
                )
                raise KeyLimitError(message, {"x-should-retry": "false"}, setting, "insufficient_quota")
        self._owes_quota = True

    async def _spend(self, unit: Literal["requests", "tokens"], amount: int, limit: int) -> None:
        cost, headers = amount * _MINUTE / limit, self.record.headers
        spent, debt = await self.shared.buckets.spend(self._bucket(unit, limit), cost, _FULL_DEBT)
        headers[f"x-ratelimit-limit-{unit}"] = str(limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(_remaining(debt, limit))
        headers[f"x-ratelimit-reset-{unit}"] = f"{debt:.3f}s"
        if not spent:
            message, wait = f"This key has used its {limit} {unit} a minute.", retry_after(debt + cost - _MINUTE)
            raise KeyLimitError(message, wait, "tokens_per_minute" if unit == "tokens" else "requests_per_minute")

    def _bucket(self, unit: str, limit: int) -> str:
        """A debt is in seconds at one rate, so a new limit needs a new bucket."""
        return f"{unit}:{limit}:{self.record.key}"


def _remaining(debt: float, limit: int) -> int:
    return max(0, int((_FULL_DEBT - debt) * limit / _MINUTE))


def _within(deadline: Deadline, work: Callable[[], T]) -> T:
    before = current_deadline.set(deadline)
    try:
        return work()
    finally:
        current_deadline.reset(before)
