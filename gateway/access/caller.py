"""Who sent a request, and what it is charged: its key's requests and tokens a minute, with OpenAI's headers."""

from collections.abc import Callable
from typing import Literal, TypeVar

from msgspec import Struct, field

from gateway.access.buckets import Buckets, MemoryBuckets
from gateway.access.executor import FairExecutor
from gateway.config.schema import KeyConfig
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError, retry_after

T = TypeVar("T")
_MINUTE = 60
_FULL_DEBT = _MINUTE + 1e-6  # allows for rounding when many small costs are added up
_NO_CEILING = 1e12


class KeyLimitError(ApiError):
    """The key has used up its allowance, whichever model it asks."""

    def __init__(self, message: str, headers: dict[str, str]) -> None:
        super().__init__(429, "rate_limit_exceeded", message, headers=headers)


class Resources(Struct, frozen=True):
    """What callers share."""

    metrics: Metrics
    buckets: Buckets = field(default_factory=MemoryBuckets)
    executor: FairExecutor = field(default_factory=FairExecutor)


class Caller:
    """`key` is None on a gateway that has no keys."""

    def __init__(self, key: KeyConfig | None, record: RequestRecord, shared: Resources) -> None:
        self.key, self.record, self._shared = key, record, shared
        if key:
            record.key, record.priority = key.name, key.priority
        self._is_charged, self._reserved = False, 0

    async def run(self, work: Callable[[], T], *, inline: bool = False) -> T:
        """On a thread, in this key's turn. `inline` is for work that costs less than a thread."""
        return work() if inline else await self._shared.executor.run(self.record, work)

    async def charge_request(self) -> None:
        """Before the request's first costly step. It counts once, however many of those it has."""
        if self.key and self.key.requests_per_minute and not self._is_charged:
            self._is_charged = True
            await self._spend("requests", 1, self.key.requests_per_minute)

    async def reserve_tokens(self, tokens: int) -> None:
        if self.key and (limit := self.key.tokens_per_minute):
            if tokens > limit:
                message = f"This prompt has {tokens} tokens, and this key may use {limit} a minute."
                raise KeyLimitError(message, {"x-should-retry": "false"})
            await self._spend("tokens", tokens, limit)
            self._reserved = tokens
            self._shared.metrics.reserved.inc(tokens)

    async def settle(self) -> None:
        """Charges the tokens used beyond those reserved, or refunds a prompt that no model read."""
        if self.key and (limit := self.key.tokens_per_minute) and (reserved := self._reserved):
            self._reserved, usage = 0, self.record.usage
            self._shared.metrics.reserved.dec(reserved)
            if owed := usage.prompt_tokens + usage.completion_tokens - reserved:
                await self._shared.buckets.spend(self._bucket("tokens", limit), owed * _MINUTE / limit, _NO_CEILING)

    async def _spend(self, unit: Literal["requests", "tokens"], amount: int, limit: int) -> None:
        cost, headers = amount * _MINUTE / limit, self.record.headers
        spent, debt = await self._shared.buckets.spend(self._bucket(unit, limit), cost, _FULL_DEBT)
        headers[f"x-ratelimit-limit-{unit}"] = str(limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int((_FULL_DEBT - debt) * limit / _MINUTE)))
        headers[f"x-ratelimit-reset-{unit}"] = f"{debt:.3f}s"
        if not spent:
            raise KeyLimitError(f"This key has used its {limit} {unit} a minute.", retry_after(debt + cost - _MINUTE))

    def _bucket(self, unit: str, limit: int) -> str:
        """A debt is in seconds at one rate, so a new limit needs a new bucket."""
        return f"{unit}:{limit}:{self.record.key}"
