"""Small values in this process, under the rules of a `Store`, at the cost of a dictionary."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress, count

from prometheus_client import Counter as Metric

from gateway.access.store import Retention

_ENTRY_OVERHEAD = 300


class MemoryStore:
    def __init__(self, retention: Retention, evictions: Metric) -> None:
        self._retention, self._evictions = retention, evictions
        # By owner, from the first to expire on.
        self._entries: defaultdict[str, OrderedDict[bytes, tuple[float, bytes]]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()
        self._total = 0
        self._next_sweep = 0.0

    async def get_many(self, owner: str, names: Sequence[bytes], renew: bool) -> list[bytes | None]:
        now, entries = time.monotonic(), self._entries[owner]
        values: list[bytes | None] = [None] * len(names)
        for at in compress(count(), map(entries.__contains__, names)):
            expires, value = entries[name := names[at]]
            if expires > now:
                values[at] = value
                if renew:
                    entries[name] = now + self._retention.ttl_seconds, value
                    entries.move_to_end(name)
        return values

    async def put(self, owner: str, entries: Mapping[bytes, bytes]) -> bool:
        now, own, size = time.monotonic(), self._entries[owner], 0
        if sum(map(len, entries.values())) > self._retention.max_bytes:
            return False
        for name, value in entries.items():
            if name in own:
                self._drop(owner, name)
            own[name] = now + self._retention.ttl_seconds, value
            size += len(value) + _ENTRY_OVERHEAD
        self._sizes[owner] += size
        self._total += size
        if now >= self._next_sweep:
            self._sweep(now)
        while self._total > self._retention.max_bytes:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._drop(largest, next(iter(self._entries[largest])))
            self._evictions.inc()
        return True

    async def close(self) -> None:
        self._entries.clear()

    def _sweep(self, now: float) -> None:
        self._next_sweep = now + 1
        for owner, entries in self._entries.items():
            while entries and entries[oldest := next(iter(entries))][0] <= now:
                self._drop(owner, oldest)

    def _drop(self, owner: str, name: bytes) -> None:
        size = len(self._entries[owner].pop(name)[1]) + _ENTRY_OVERHEAD
        self._sizes[owner] -= size
        self._total -= size
