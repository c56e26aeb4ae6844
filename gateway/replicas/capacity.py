"""How many generations a replica takes now, learnt from what waits inside its engine. No I/O.

The gateway first sends all that the engine may take, so a large one needs no time to ramp up. What the engine then
leaves waiting is called back to our queue, but for a few spare requests. Those fill a slot the moment that it is free,
and show by starting that the limit has risen.
"""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from gateway.backends.base import Load

READING_SECONDS = 0.25  # the shortest time between two readings
_MOVING_SECONDS = 0.3  # a queue in which none has waited so long is no sign of a limit
_STUCK_SECONDS = 1  # an engine that has room starts a request sooner, even if it gathers them into batches
# A limit that is not met again for so long is forgotten. A refusal is cheap to get again; a recall is not.
_QUEUE_MEMORY_SECONDS, _REFUSAL_MEMORY_SECONDS = 60, 2
_MORE_SPARE = 4  # times as many, once the spare requests have run out and left slots idle
_DIP_SECONDS = 2  # vLLM counts after a step's replies have ended and before it fills their slots, so its gauge dips


class Sent(Struct, eq=False):
    """A generation that has given no token yet."""

    at: float
    priority: int
    is_streamed: bool  # else it gives none until it ends, and may well be running
    recall: Callable[[], None]
    is_running: bool = False  # a reading has shown it. A later one may still count what was called back since


class CapacityLearner:
    """`nominal` is the capacity while nothing speaks against it. Only one that was assumed may be exceeded."""

    def __init__(self, nominal: int, *, is_assumed: bool) -> None:
        self.capacity = self.nominal = nominal
        self.is_assumed = is_assumed
        self._step = nominal  # of the next rise
        self._forget_at = self._more_spare_until = 0.0
        self._peak, self._peak_at = 0, 0.0  # the most that ran lately

    def refused(self, now: float, in_flight: int) -> None:
        """The engine has said that it is full, with so many other generations of ours."""
        self.capacity, self._step = min(self.capacity, in_flight), 0
        self._forget_at = max(self._forget_at, now + _REFUSAL_MEMORY_SECONDS)

    def may_forget(self, now: float) -> bool:
        return self.capacity < self.nominal and now >= self._forget_at

    def read(self, now: float, load: Load | None, in_flight: int, sent: Sequence[Sent], urgency: float) -> list[Sent]:
        """Gives those to call back. `sent` is oldest first, and `urgency` is the lowest priority in our own queue."""
        recalled: list[Sent] = []
        if self.may_forget(now):
            self.capacity = self.nominal
        if load and (load.running >= self._peak or now - self._peak_at > _DIP_SECONDS):
            self._peak, self._peak_at = load.running, now
        if load and load.waiting:
            if load.running:  # else the reading is from between two batches, and shows no limit
                recalled = self._follow_queue(now, load, in_flight, sent, urgency)
        else:
            if load and load.running < self._peak and in_flight >= self.capacity:
                self._more_spare_until = now + _QUEUE_MEMORY_SECONDS
            # Gauges lag, so an empty queue is no proof that all of ours run.
            silent = sum(now - each.at >= READING_SECONDS for each in sent)
            self._rise(max(in_flight - silent, min(in_flight, load.running)) if load else in_flight, in_flight)
        if load is None or not self.is_assumed:  # without gauges, nothing would show that it is too much
            self.capacity = min(self.capacity, self.nominal)
        return recalled

    def _rise(self, running: int, in_flight: int) -> None:
        if in_flight >= self.capacity:
            self._step = max(1, min(4 * self._step, running))  # so it at most doubles the load
            self.capacity = max(self.capacity, running + self._step)

    def _follow_queue(self, now: float, load: Load, in_flight: int, sent: Sequence[Sent], urgency: float) -> list[Sent]:
        answering = in_flight - len(sent)
        for each in sent[: max(0, min(in_flight - load.waiting, load.running) - answering)]:
            each.is_running = True
        sent = [each for each in sent if not each.is_running]
        starting = min(load.waiting, self._peak - load.running)
        load = Load(load.running + starting, load.waiting - starting)
        waiting = _surely_waiting(load, in_flight, sent)
        # Beside other gateways, ours are taken to wait in the same proportion as all. That evens out the shares.
        share = round(in_flight * load.waiting / (load.running + load.waiting))
        count = min(len(sent), max(len(waiting), share))
        running = min(in_flight - count, load.running)
        spare = 1 + math.isqrt(load.running) // 3  # the same for all gateways, so that they start requests equally fast
        if now < self._more_spare_until:
            spare *= _MORE_SPARE
        longest_wait = now - sent[-count].at if count else 0
        overtaken = _overtaken(waiting, urgency)
        if longest_wait >= _STUCK_SECONDS:
            self.capacity, self._step, self._forget_at = running + spare, spare, now + _QUEUE_MEMORY_SECONDS
            kept = [each for each in waiting if each not in overtaken][:spare]
            return [each for each in waiting if each not in kept]
        if count > spare and longest_wait < _MOVING_SECONDS:
            self._rise(running, in_flight)
        self.capacity = max(self.capacity, running + spare)
        if count and self._forget_at > now:  # the limit still holds
            self._forget_at = now + _QUEUE_MEMORY_SECONDS
        return [each for each in waiting if each in overtaken]


def _surely_waiting(load: Load, in_flight: int, sent: Sequence[Sent]) -> list[Sent]:
    """An engine starts requests in order, so those that wait are the newest."""
    waiting: list[Sent] = []
    for each in reversed(sent):
        if len(waiting) < (load.waiting if each.is_streamed else min(load.waiting, in_flight - load.running)):
            waiting.append(each)
    return waiting[::-1]


def _overtaken(waiting: list[Sent], urgency: float) -> set[Sent]:
    """Those that have a more urgent request behind them."""
    found = set()
    for each in reversed(waiting):
        if each.priority > urgency:
            found.add(each)
        urgency = min(urgency, each.priority)
    return found
