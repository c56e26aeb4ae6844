"""One budget for the memory that requests hold: their bodies, prompts, images and unsent replies."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.types.errors import ApiError, retry_after

_WAIT_SECONDS = 30


class HeldBytes:
    """A key may hold as much as is still free, so however many keys flood the gateway, room is left for the next."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = self._borrowers = 0
        self._by_key: Counter[str | None] = Counter()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def take(self, key: str | None, size: int) -> bool:
        with self._lock:
            if 2 * size + self._by_key[key] > self.limit - self.total:
                return False
            self._by_key[key] += size
            self.total += size
            return True

    def give_back(self, key: str | None, size: int) -> None:
        with self._lock:
            self._by_key[key] -= size
            self.total -= size
            self._changed.notify_all()

    @contextmanager
    def borrowed(self, size: int) -> Iterator[None]:
        """For a moment's work on a thread, which waits for room. What is larger than most of the budget goes alone."""
        size = min(size, self.limit * 3 // 4)
        with self._changed:
            while not self._changed.wait_for(lambda: self.total + size <= self.limit, _WAIT_SECONDS):
                if not self._borrowers:  # they end by themselves, however slow the machine is
                    raise out_of_memory()
            self.total, self._borrowers = self.total + size, self._borrowers + 1
        try:
            yield
        finally:
            with self._changed:
                self.total, self._borrowers = self.total - size, self._borrowers - 1
                self._changed.notify_all()


def out_of_memory() -> ApiError:
    return ApiError(503, "out_of_memory", "The gateway has no memory for this request now.", headers=retry_after(1))
