"""The learning of a capacity, on simulated time: engines that the other tests cannot afford, or cannot time."""

import math
import random
from collections import deque
from dataclasses import dataclass, field

import pytest

from gateway.backends.base import Load
from gateway.replicas.capacity import CapacityLearner, Sent

STEP, STEPS = 0.025, 2400  # a minute


@dataclass
class Process:
    """A gateway whose queue is never empty."""

    learner: CapacityLearner = field(default_factory=lambda: CapacityLearner(256, is_assumed=True))
    sent: dict = field(default_factory=dict)
    in_flight: int = 0
    served: int = 0
    next_reading: int = 10


def simulate(limits, gateways=1, streamed=True, lag=1, admits_every=1, tokens=120):
    """Gives how busy the slots were, and for the last third the engine's mean queue and what each gateway served."""
    draw, processes = random.Random(1), [Process() for _ in range(gateways)]
    waiting, running, load = deque(), {}, Load(0, 0)
    used = offered = queued = 0
    for step in range(STEPS):
        now, limit = step * STEP, limits[step * len(limits) // STEPS]
        for sent, (owner, end) in list(running.items()):
            if end == step:
                del running[sent]
                owner.sent.pop(sent, None)
                owner.in_flight, owner.served = owner.in_flight - 1, owner.served + (step >= STEPS * 2 // 3)
        while waiting and len(running) < limit and step % admits_every == 0:
            sent, owner = waiting.popleft()
            running[sent] = owner, step + draw.randint(tokens // 2, tokens * 3 // 2)
            if streamed:
                del owner.sent[sent]
        load = load if step % lag else Load(len(running), len(waiting))
        used, offered = used + min(limit, len(running)), offered + limit
        queued += len(waiting) if step >= STEPS * 2 // 3 else 0
        for each in processes:
            if step == each.next_reading:
                before = each.learner.capacity
                recalled = each.learner.read(now, load, each.in_flight, list(each.sent), math.inf)
                each.next_reading += 10 if recalled or each.learner.capacity != before else 40
                for sent in recalled:
                    waiting.remove((sent, each))  # raises if it was running
                    del each.sent[sent]
                    each.in_flight -= 1
            while each.in_flight < each.learner.capacity:
                each.sent[sent := Sent(now, 0, streamed, print)] = None
                each.in_flight += 1
                waiting.append((sent, each))
    return used / offered, queued / (STEPS / 3), [each.served for each in processes]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ([4], {}),
        ([4], {"gateways": 2}),
        ([64], {"gateways": 4}),
        ([64], {"tokens": 12}),
        ([64], {"lag": 40}),
        ([1000], {"tokens": 400}),
        ([64, 8, 200], {}),
        ([200, 8, 8], {"gateways": 2}),
    ],
    ids=str,
)
def test_an_engine_is_kept_busy_with_a_short_queue_and_no_gateway_starves(limits, options, streamed):
    busy, queue, served = simulate(limits, streamed=streamed, **options)
    assert busy >= 0.95
    assert queue <= 2 * len(served) + limits[-1] / (options.get("tokens", 120) * STEP)  # a second's worth
    assert min(served) >= sum(served) / len(served) / 2


def test_an_engine_that_gathers_requests_into_batches_does_not_pass_for_a_small_one():
    _, _, [served] = simulate([8, 128, 128], admits_every=19)
    assert served >= 0.95 * 128 * (STEPS / 3) / (120 + 19 / 2)  # a slot stands empty until the next batch


def test_a_limit_is_forgotten_once_it_is_not_met_and_a_stated_one_is_never_exceeded():
    learner, sent = CapacityLearner(16, is_assumed=False), [Sent(0, 0, True, print) for _ in range(12)]
    assert not learner.read(1, Load(0, 16), 16, sent, math.inf) and learner.capacity == 16
    assert learner.read(1, Load(4, 12), 16, sent, math.inf) == sent[1:] and learner.capacity == 5
    assert not learner.read(30, Load(0, 0), 0, [], math.inf) and learner.capacity == 5
    assert not learner.read(62, Load(0, 0), 0, [], math.inf) and learner.capacity == 16
    assert not learner.read(63, Load(16, 0), 16, [], math.inf) and learner.capacity == 16


def stepwise(slots, tokens, step_seconds, streamed, steps=400):
    """As vLLM: a request joins two steps after it is sent, and the gauges count before free slots are filled."""
    each, arriving, waiting, running, used = Process(), {}, [], {}, 0
    load, next_step, next_reading, step = Load(0, 0), 0.0, 0.25, 0
    while step < steps:
        now = min(next_step, next_reading)
        if now == next_step:
            step, next_step = step + 1, now + step_seconds
            for sent in [sent for sent, end in running.items() if end == step]:
                del running[sent]
                each.sent.pop(sent, None)
                each.in_flight -= 1
            load = Load(len(running), len(waiting))
            waiting += arriving.pop(step, [])
            while waiting and len(running) < slots:
                running[waiting.pop(0)] = step + tokens
            each.sent = {sent: None for sent in each.sent if not streamed or running.get(sent) != step + tokens - 1}
            used += len(running)
        else:
            before = each.learner.capacity
            recalled = each.learner.read(now, load, each.in_flight, list(each.sent), math.inf)
            next_reading += 0.25 if recalled or each.learner.capacity != before or not load.waiting else 1
            for sent in recalled:
                next(queue for queue in (waiting, *arriving.values()) if sent in queue).remove(sent)  # not running
                del each.sent[sent]
                each.in_flight -= 1
        while each.in_flight < each.learner.capacity:
            each.sent[sent := Sent(now, 0, streamed, print)] = None
            each.in_flight += 1
            arriving.setdefault(step + 2, []).append(sent)
    return used / (slots * (steps - 2)), each.learner.capacity


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("step_seconds", [0.03, 0.2, 0.33, 0.7])
@pytest.mark.parametrize(("slots", "tokens"), [(4, 8), (4, 64), (32, 8)])
def test_replies_that_end_together_leave_no_slot_idle(slots, tokens, step_seconds, streamed):
    busy, capacity = stepwise(slots, tokens, step_seconds, streamed)
    assert busy >= 0.95
    assert capacity <= 3 * slots * max(1, 1 / (tokens * step_seconds))  # it may just have risen


def test_a_reading_that_still_counts_what_was_called_back_takes_no_long_prefill():
    learner, sent = CapacityLearner(256, is_assumed=True), [Sent(0, 0, True, print) for _ in range(30)]
    assert learner.read(1, Load(4, 26), 30, sent, math.inf) == sent[5:]
    assert learner.read(1.25, Load(4, 26), 5, sent[:5], math.inf) == [] and learner.capacity == 5
    assert learner.read(1.5, Load(4, 26), 5, sent[:5], urgency=-1) == [sent[4]]
