"""What has been worked out about the start of a conversation, in this process's memory."""

import threading
from collections.abc import Iterable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")
Prefix = tuple[bytes, ...]  # whose conversation it is and its settings, and then each message
MAX_BYTES = 128 * 2**20


class Checkpoints(Generic[T]):
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries: LRUCache[Prefix, tuple[T, int]] = LRUCache(max_bytes, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def first_of(self, prefixes: Iterable[Prefix]) -> tuple[Prefix, T | None]:
        with self._lock:
            for prefix in prefixes:
                if entry := self._entries.get(prefix):
                    return prefix, entry[0]
        return (), None

    def replace(self, old: Prefix, new: Prefix, checkpoint: T, size: int) -> None:
        with self._lock:
            self._entries.pop(old, None)
            if size <= self._entries.maxsize // 2:
                self._entries[new] = checkpoint, size
