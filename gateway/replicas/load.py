"""Reads an engine's gauges: seldom while it keeps up, and often while it may be full."""

import asyncio
import math
import time
from contextlib import suppress

from gateway.backends.base import BackendError, Load
from gateway.replicas.capacity import READING_SECONDS
from gateway.replicas.replica import Replica

_STEADY_SECONDS = 1  # between readings that change nothing. Each costs the engine some milliseconds


async def follow_load(replica: Replica) -> None:
    """Apart from the health checks, so that slow or missing statistics never count against a replica."""
    read_at = averaged_at = time.monotonic()
    is_steady = has_room = False
    while True:
        interval = replica.model.routing.health_interval_seconds
        if not replica.running and replica.capacity >= replica.weight:
            replica.in_use.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(replica.in_use.wait(), averaged_at + interval - time.monotonic())
        await asyncio.sleep(min(READING_SECONDS, interval))
        now = time.monotonic()
        if not replica.capacity:  # it refused all that it got, and only a request can show that this is over
            _learn(replica, None, now)
            continue
        is_routine = now - averaged_at >= interval
        may_rise = has_room and replica.learner.is_assumed and replica.in_flight >= replica.capacity
        if not (is_routine or may_rise or _is_due(replica, now, is_steady and now - read_at < _STEADY_SECONDS)):
            continue
        own_before, load = replica.in_flight, None
        with suppress(BackendError):
            load = await replica.backend.reported_load() if replica.status.health == "ready" else None
        if is_routine:
            averaged_at = now
            _average_outside_load(replica, load, max(own_before, replica.in_flight))
        read_at, is_steady = now, _learn(replica, load, now)
        has_room = load is not None and not load.waiting and not replica.tokenizer.files.pooler


def _is_due(replica: Replica, now: float, is_fresh: bool) -> bool:
    if is_fresh:  # only a request that should overtake another cannot wait for the next reading
        priorities = {each.priority for each in replica.sent}
        return bool(priorities) and max(priorities) > min(*priorities, _urgency(replica))
    oldest = next(iter(replica.sent), None)
    is_slow = oldest is not None and now - oldest.at >= READING_SECONDS
    return is_slow or replica.in_flight >= replica.capacity or replica.learner.may_forget(now)


def _learn(replica: Replica, load: Load | None, asked_at: float) -> bool:
    """Gives whether the reading has changed nothing."""
    before = replica.capacity
    if replica.tokenizer.files.pooler:  # its gauges count inputs, and our slots hold batches of them
        load = None
    recalled = replica.learner.read(asked_at, load, replica.in_flight, list(replica.sent), _urgency(replica))
    for each in recalled:
        each.recall()
    replica.update_capacity()
    return replica.capacity == before and not recalled


def _urgency(replica: Replica) -> float:
    return replica.queue.urgency_for(replica) if replica.queue else math.inf


def _average_outside_load(replica: Replica, load: Load | None, own: int) -> None:
    """A reading is old for most of its life, so it is averaged with those before it."""
    replica.outside_load = (replica.outside_load + max(0, load.running + load.waiting - own)) / 2 if load else 0
