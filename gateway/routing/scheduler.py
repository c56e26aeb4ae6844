"""A model's replicas and the queue before them. It hands out slots, taking turns between keys."""

import asyncio
import math
import time
from bisect import insort
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain

from msgspec import Struct
from prometheus_client import Gauge

from gateway.config.schema import RoutingConfig
from gateway.replicas.replica import Replica
from gateway.routing.balancer import Balancer
from gateway.routing.request import Request
from gateway.types.errors import ApiError, no_replica, too_many_requests

_PREFERENCE_SECONDS = 1  # how long a request waits for a replica that it prefers, while another is free


class Return(Struct, frozen=True):
    """Of a request that comes back from a full engine."""

    since: float  # when it first asked for a slot
    waited: float  # in the queue, so far
    has_begun: bool


class _Ticket(Struct, eq=False):
    request: Request
    tried: Collection[Replica]
    candidates: list[Replica]
    granted: asyncio.Future[Replica]
    since: float
    has_begun: bool
    prefers_best_replica: bool = True


class Scheduler:
    """No waiting request can use a slot that is free, so a new one may take it without queueing."""

    def __init__(self, config: RoutingConfig, queued: Gauge, workers: int = 1) -> None:
        self.config = config
        self.replicas: list[Replica] = []
        self.waiting = 0
        self._prioritized = 0  # those of them with a priority
        self._workers = workers
        self._gauge = queued
        self._balancer = Balancer()
        self._queues: dict[str | None, deque[_Ticket]] = {}  # in the order of their next turn

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "ready"]

    def refuse_if_overloaded(self, key_name: str | None) -> None:
        """Asked before a prompt is encoded, so that a refusal costs next to nothing."""
        if self._is_full() and not self._has_free_slot() and self._longer_queue_than(key_name) is None:
            raise self._overloaded("its queue is full")

    def can_serve(self, request: Request) -> bool:
        return not all(map(request.refusal_by, self.ready))

    async def acquire(self, request: Request, tried: Collection[Replica] = (), back: Return | None = None) -> Replica:
        candidates = self._candidates(request, tried, prefers_best=True)
        if replica := self._take_slot(request, candidates):
            return replica
        since, has_begun = time.monotonic(), bool(tried or request.spent)
        if back:
            since, has_begun = back.since, has_begun or back.has_begun
        ticket = _Ticket(request, tried, candidates, asyncio.get_running_loop().create_future(), since, has_begun)
        self._enqueue(ticket, is_back=back is not None)
        preference_seconds = min(_PREFERENCE_SECONDS, self.config.queue_timeout_seconds / 2)
        patience_timer = asyncio.get_running_loop().call_later(preference_seconds, self._accept_any_replica, ticket)
        try:
            async with asyncio.timeout(self.config.queue_timeout_seconds - (back.waited if back else 0)):
                return await ticket.granted
        except (TimeoutError, asyncio.CancelledError) as error:
            if ticket in self._queues.get(request.key_name, ()):
                self._dequeue(ticket)
            elif not ticket.granted.cancelled() and not ticket.granted.exception():
                self.release(ticket.granted.result())  # granted in the same instant
            if isinstance(error, TimeoutError):
                raise self._overloaded(f"none came free in {self.config.queue_timeout_seconds:g} s") from None
            raise
        finally:
            patience_timer.cancel()

    def release(self, replica: Replica) -> None:
        replica.free_slot()
        self.dispatch()

    def urgency_for(self, replica: Replica) -> float:
        """The lowest priority of those that wait for this replica."""
        tickets = chain.from_iterable(self._queues.values())
        return min((each.request.priority for each in tickets if replica in each.candidates), default=math.inf)

    def dispatch_waiting(self) -> None:
        """After a replica came, went or changed its state."""
        for ticket in [ticket for queue in self._queues.values() for ticket in queue]:
            self._review(ticket)
        self.dispatch()

    def _accept_any_replica(self, ticket: _Ticket) -> None:
        if not ticket.granted.done():
            ticket.prefers_best_replica = False
            self._review(ticket)
            self.dispatch()

    def _review(self, ticket: _Ticket) -> None:
        try:
            ticket.candidates = self._candidates(ticket.request, ticket.tried, ticket.prefers_best_replica)
        except ApiError as error:
            self._refuse(ticket, error)

    def _candidates(self, request: Request, tried: Collection[Replica], prefers_best: bool) -> list[Replica]:
        refusals = {replica: request.refusal_by(replica) for replica in self.replicas}
        able = [replica for replica, refusal in refusals.items() if refusal is None]
        ready = [replica for replica in able if replica.state == "ready"]
        if not ready:
            raise why_not(refusals)
        if prefers_best and tried:
            ready = [replica for replica in ready if replica not in tried] or ready
        ready = [replica for replica in ready if not replica.suspect] or ready
        if prefers_best:
            ready = [replica for replica in ready if request.has_full_room_on(replica)] or ready
        return ready

    def _take_slot(self, request: Request, candidates: list[Replica]) -> Replica | None:
        tiers = [replica.config.tier for replica in candidates if replica.in_flight < replica.capacity]
        if not tiers:
            return None
        lowest = min(tiers)
        replica = self._balancer.choose(request.affinity, [r for r in candidates if r.config.tier == lowest])
        replica.take_slot()
        return replica

    def dispatch(self) -> None:
        while self.waiting and self._has_free_slot() and self._grant_one():
            pass

    def _grant_one(self) -> bool:
        tickets: Iterable[_Ticket] = chain.from_iterable(self._queues.values())
        if self._prioritized:  # the sort is stable, so keys of one priority still take turns
            tickets = sorted(tickets, key=lambda ticket: (not ticket.has_begun, ticket.request.priority))
        for ticket in tickets:
            if not ticket.granted.done() and (replica := self._take_slot(ticket.request, ticket.candidates)):
                key_name = ticket.request.key_name
                self._queues[key_name] = self._queues.pop(key_name)  # to the back of the line
                self._dequeue(ticket)
                ticket.granted.set_result(replica)
                return True
        return False

    def _enqueue(self, ticket: _Ticket, is_back: bool) -> None:
        key_name = ticket.request.key_name
        if ticket.has_begun:  # its client may be in the middle of a reply
            self._queues = {key_name: self._queues.pop(key_name, deque()), **self._queues}
            self._queues[key_name].appendleft(ticket)
        elif is_back and self.config.queue_size:  # it was admitted, so even a full queue has its old place
            queue = self._queues.setdefault(key_name, deque())
            insort(queue, ticket, key=lambda each: (not each.has_begun, each.since))
            self._queues = {key_name: queue, **self._queues}  # and its key has had no turn
        else:
            if self._is_full():
                longest = self._longer_queue_than(key_name)
                if longest is None:
                    raise self._overloaded("its queue is full")
                self._refuse(longest[-1], self._overloaded("this key has more than its share of the queue"))
            self._queues.setdefault(key_name, deque()).append(ticket)
        self.waiting += 1
        self._prioritized += ticket.request.priority != 0
        self._gauge.inc()

    def _dequeue(self, ticket: _Ticket) -> None:
        queue = self._queues[ticket.request.key_name]
        queue.remove(ticket)
        if not queue:
            del self._queues[ticket.request.key_name]
        self.waiting -= 1
        self._prioritized -= ticket.request.priority != 0
        self._gauge.dec()

    def _refuse(self, ticket: _Ticket, error: ApiError) -> None:
        self._dequeue(ticket)
        if not ticket.granted.done():
            ticket.granted.set_exception(error)

    def _is_full(self) -> bool:
        return self.waiting * self._workers >= self.config.queue_size

    def _has_free_slot(self) -> bool:
        return any(replica.in_flight < replica.capacity for replica in self.ready)

    def _longer_queue_than(self, key_name: str | None) -> deque[_Ticket] | None:
        longest = max(self._queues.values(), key=len, default=deque())
        is_longer = len(longest) > len(self._queues.get(key_name, ())) + 1
        return longest if is_longer and not longest[-1].has_begun else None

    def _overloaded(self, why: str) -> ApiError:
        if not self.ready:
            return _unavailable(self.replicas)
        return too_many_requests(f"All replicas of this model are busy, and {why}.", 1)


def why_not(refusals: dict[Replica, ApiError | None]) -> ApiError:
    """A 400 only if the request would also fail with every known replica up."""
    able = [replica for replica, refusal in refusals.items() if refusal is None]
    refused = [(replica, refusal) for replica, refusal in refusals.items() if refusal]
    if not refused or any(replica.window or replica.state == "starting" for replica in able):
        return _unavailable(able)
    # A refusal that will pass, which is a 503, comes first. Then that of the replica with the most room.
    return max(refused, key=lambda pair: (pair[1].status, pair[0].window.max_prompt_tokens if pair[0].window else 0))[1]


def _unavailable(replicas: list[Replica]) -> ApiError:
    states = ", ".join(sorted({f"{replica.name} is {replica.state}" for replica in replicas})) or "none is known"
    return no_replica(f"No replica can serve this request now: {states}. /admin/status has the reason.")
