"""Which replica gets a request: rendezvous hashing past the shared prefix, within bounds on load. No I/O."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol, TypeVar

from gateway.routing.prefixes import Affinity, Node, PrefixTree

# A replica takes a request while its load is under factor * its even share + slack.
Bound = tuple[float, float]
# Leaving costs a conversation its whole history, so this is well above the load's chance swings.
_RETURNING: Bound = (2, 8)
# Most conversations should begin at home, the only place where another process can find them.
_NEW: Bound = (1.5, 4)
# A prompt that is all shared prefix has no home of its own to lose.
_SHARED: Bound = (1, 0)
# On the average load, which chance hardly moves, so that separate processes turn away from the same replicas.
_SUSTAINED: Bound = (1.15, 0.25)
_AVERAGED_CHOICES = 1000
# A shared prefix gets this many times the replicas that its part of the requests would fill.
_SPREAD = 1.5


class Loaded(Protocol):
    identity: bytes
    capacity: int
    weight: int  # steady, so that conversations stay and separate processes agree
    in_flight: int
    outside_load: float
    average_load: float  # kept by the Balancer


R = TypeVar("R", bound=Loaded)


class Balancer:
    """Hashing makes separate processes agree. Memory keeps a conversation where load has pushed it."""

    def __init__(self) -> None:
        self._tree = PrefixTree()

    def choose(self, affinity: Affinity, tier: Sequence[R]) -> R:
        """At least one of the replicas must have a free slot."""
        if len(tier) == 1:
            return tier[0]
        for replica in tier:
            replica.average_load += (_load(replica) - replica.average_load) / _AVERAGED_CHOICES
        path = self._tree.path(affinity)
        chosen = _last_replica(path, tier) or self._place(affinity, path, tier)
        self._tree.add(affinity, path, chosen.identity)
        return chosen

    def _place(self, affinity: Affinity, path: list[Node], tier: Sequence[R]) -> R:
        forks = [depth for depth, node in enumerate(path) if node.is_fork]
        ranked, kept = self._rank(affinity, path, forks, tier)
        is_all_shared = len(affinity.prefixes) - 1 in forks
        bound = _SHARED if is_all_shared else _RETURNING if affinity.is_later_turn else _NEW
        free = [replica for replica in ranked if replica.in_flight < replica.capacity]
        able = _within(bound, free, tier) or free
        able = _not_long_overloaded(able, tier) or able
        if able[0] in ranked[:kept]:
            return able[0]
        return _overflow(path[forks[-1]], able, tier)

    def _rank(self, affinity: Affinity, path: list[Node], forks: list[int], tier: Sequence[R]) -> tuple[list[R], int]:
        """All replicas in order, and how many of the first belong to the prompt's shared prefix.

        The prompt's start ranks them all. What follows each fork ranks again those that the prefix so far has kept.
        """
        ranked, kept, start = sorted(tier, key=partial(_distance, affinity.prefixes[0])), len(tier), 0
        for fork in forks:
            kept = max(1, min(kept, math.ceil(_SPREAD * self._tree.share(path[start]) * len(tier))))
            start = fork + 1
            if start < len(affinity.prefixes):
                ranked[:kept] = sorted(ranked[:kept], key=partial(_distance, affinity.prefixes[start]))
        return ranked, kept


def _overflow(fork: Node, able: list[R], tier: Sequence[R]) -> R:
    """A shared prefix's own replicas are too busy. Each other one has to compute it anew, so few are used."""
    if chosen := next((replica for replica in able if replica.identity in fork.overflow), None):
        return chosen
    # The present load settles it while the averages are still alike.
    chosen = min(able, key=lambda replica: (replica.average_load + _load(replica) / 5) / replica.weight)
    fork.overflow = tuple(r.identity for r in tier if r is chosen or r.identity in fork.overflow)
    return chosen


def _last_replica(path: list[Node], tier: Sequence[R]) -> R | None:
    """The replica that had this conversation's last turn, if it has room."""
    if not path or path[-1].is_fork:
        return None
    last = [r for r in tier if r.identity == path[-1].replica and r.in_flight < r.capacity]
    return next(iter(_within(_RETURNING, last, tier)), None)


def _within(bound: Bound, replicas: list[R], tier: Sequence[R]) -> list[R]:
    even = (1 + sum(map(_load, tier))) / sum(replica.weight for replica in tier)  # with this request
    return [replica for replica in replicas if _load(replica) < _limit(bound, even, replica)]


def _not_long_overloaded(replicas: list[R], tier: Sequence[R]) -> list[R]:
    even = sum(replica.average_load for replica in tier) / sum(replica.weight for replica in tier)
    return [replica for replica in replicas if replica.average_load < _limit(_SUSTAINED, even, replica)]


def _limit(bound: Bound, load_per_slot: float, replica: Loaded) -> float:
    factor, slack = bound
    return factor * load_per_slot * replica.weight + slack


def _load(replica: Loaded) -> float:
    """Of the outside load, only what is beyond chance: processes would part ways over the noise in their readings."""
    return replica.in_flight + max(0, replica.outside_load - 2 * math.sqrt(replica.outside_load))


def _distance(prefix: bytes, replica: Loaded) -> float:
    """Exponentially distributed, so that a replica comes first in proportion to its weight."""
    draw = int.from_bytes(hashlib.blake2b(prefix + replica.identity, digest_size=6).digest()) + 1
    return -math.log(draw / 2**48) / replica.weight
