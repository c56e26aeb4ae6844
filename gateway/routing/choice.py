"""Which replica gets a request: rendezvous hashing within a bound on load. No I/O."""

import hashlib
import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from cachetools import LRUCache
from msgspec import Struct

from gateway.prompt.conversation import Conversation, is_instruction

_LONG_PREFIX_CHARACTERS = 1000
_OPENING_TOKENS = 128
# A conversation leaves the replica that has its history only at this multiple of an even share, plus slack.
_STAY_FACTOR, _STAY_SLACK = 1.25, 3


class Affinity(Struct, frozen=True):
    home: bytes  # ranks the replicas
    conversation: bytes
    returning: bool

    @classmethod
    def of_chat(cls, chat: Conversation) -> "Affinity":
        """A conversation is known by its opening. Those that share a long system prompt share a home."""
        first = next((at for at, message in enumerate(chat.messages) if not is_instruction(message)), 0)
        shared = "".join([str(chat.tools or ""), *(message["content"] for message in chat.messages[:first])])
        prefix = _digest(shared.encode())
        conversation = _digest(prefix + chat.messages[first]["content"].encode())
        home = prefix if len(shared) >= _LONG_PREFIX_CHARACTERS else conversation
        return cls(home, conversation, len(chat.messages) > first + 1)

    @classmethod
    def of_ids(cls, ids: list[int]) -> "Affinity":
        opening = _digest(str(ids[:_OPENING_TOKENS]).encode())
        return cls(opening, opening, False)


class Loaded(Protocol):
    identity: bytes
    capacity: int
    in_flight: int


R = TypeVar("R", bound=Loaded)


class Chooser:
    """Hashing makes separate processes agree. Memory only covers conversations that load pushed elsewhere."""

    def __init__(self) -> None:
        self._displaced: LRUCache[bytes, bytes] = LRUCache(20_000)

    def choose(self, affinity: Affinity, tier: Sequence[R]) -> R:
        """At least one of the replicas must have a free slot."""
        if len(tier) == 1:
            return tier[0]
        ranked = sorted(tier, key=lambda replica: _digest(affinity.home + replica.identity))
        share = (1 + sum(replica.in_flight for replica in tier)) / sum(replica.capacity for replica in tier)
        free = [replica for replica in ranked if replica.in_flight < replica.capacity]
        if affinity.returning:
            last = self._displaced.get(affinity.conversation, ranked[0].identity)
            for replica in free:
                if replica.identity == last:
                    if replica.in_flight < _STAY_FACTOR * share * replica.capacity + _STAY_SLACK:
                        return replica
                    break
        chosen = next((r for r in free if r.in_flight < math.ceil(share * r.capacity)), free[0])
        if chosen is ranked[0]:
            self._displaced.pop(affinity.conversation, None)
        else:
            self._displaced[affinity.conversation] = chosen.identity
        return chosen


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
