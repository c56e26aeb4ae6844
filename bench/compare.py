"""The gateway beside its peers. They take turns, so a slow minute of the machine falls on all alike."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from statistics import median

from msgspec import Struct, field

from bench.client import Chat, Reply, ask_all
from bench.contenders import PEERS, contender, serving
from bench.mock.control import Upstream, mock_upstream
from bench.mock.server import Behaviour
from bench.process import Server, profiled
from bench.report import Report, Table, Target, figure, percentile, progress
from bench.text import Prose
from bench.workloads import WORKLOADS, Workload

_TIMES_LESS_THAN_LITELLM = {"short-chat": 25, "stream": 15, "growing-chat": 10, "unlimited-chat": 20, "agent": 10}
_AT_MOST = (
    ("smg's", "stream", ("stream", "smg"), 1.5),
    ("that on stream", "stop-loops", ("stream", "gateway"), 1.1),
    ("that on stream", "parsed-stream", ("stream", "gateway"), 1.3),
)
_WARM_UP_SHARE, _LATENCY_SHARE = 0.25, 0.4  # of a round's conversations
_SETTLE_SECONDS = 0.1  # for work that a server does after its reply, such as logging


class Cost(Struct, frozen=True):
    cpu_us: float  # the median of the rounds
    cpu_us_by_round: list[float]
    added_p50_ms: float
    added_p99_ms: float


class Footprint(Struct, frozen=True):
    ready_seconds: float
    idle_mb: float
    final_mb: float


class _Samples(Struct):
    cpu_us: list[float] = field(default_factory=list)
    latencies_ms: list[float] = field(default_factory=list)

    def cost_over(self, direct: "_Samples") -> Cost:
        p50, p99 = (percentile(self.latencies_ms, rank) - percentile(direct.latencies_ms, rank) for rank in (50, 99))
        return Cost(median(self.cpu_us), self.cpu_us, p50, p99)


class _Field(Struct):
    """A model's mock, and the contenders in front of it."""

    upstream: Upstream
    servers: dict[str, Server] = {}
    idle_mb: dict[str, float] = {}

    def in_turn(self, number: int) -> list[Server]:
        everyone = [self.upstream.server, *self.servers.values()]  # the mock, asked directly, is latency's baseline
        first = number % len(everyone)
        return everyone[first:] + everyone[:first]


async def compare(
    workloads: Sequence[str], names: Sequence[str], rounds: int, scale: float, profile: Path | None
) -> Report:
    prose = Prose("compare")
    samples: dict[tuple[str, str], _Samples] = defaultdict(_Samples)
    async with AsyncExitStack() as stack:
        models = dict.fromkeys(WORKLOADS[key].model for key in workloads)
        fields = {model: await _start(stack, model, names) for model in models}
        main = fields[WORKLOADS[workloads[0]].model]

        for workload in map(WORKLOADS.__getitem__, workloads):
            await fields[workload.model].upstream.behave(workload.behaviour)
            batch = workload.batch(prose, scale * _WARM_UP_SHARE)
            for server in fields[workload.model].in_turn(0):
                await ask_all(server, batch, workload.clients)
        if profile:
            stack.enter_context(profiled(main.servers["gateway"], profile))

        for number in range(rounds):
            progress(f"Round {number + 1} of {rounds}")
            for key in workloads:
                workload = WORKLOADS[key]
                await fields[workload.model].upstream.behave(workload.behaviour)
                together, alone = workload.batch(prose, scale), workload.batch(prose, scale * _LATENCY_SHARE)
                for server in fields[workload.model].in_turn(number):
                    await _take_turn(server, workload, together, alone, samples[key, server.name])

        for each, name in product(fields.values(), PEERS.keys() & names):  # the gateway may ask the Hub for files
            each.servers[name].require_loopback()
        footprints = {
            f"{name}, {Path(model).name}": Footprint(server.ready_seconds, each.idle_mb[name], server.megabytes())
            for model, each in fields.items()
            for name, server in each.servers.items()
        }
    costs = {key: {name: samples[key, name].cost_over(samples[key, "mock"]) for name in names} for key in workloads}
    peers = [PEERS[name] for name in names if name in PEERS]
    return Report(
        [*(_cost_table(key, costs[key]) for key in workloads), _footprint_table(footprints)],
        list(_targets(costs)),
        {"costs": costs, "footprints": footprints, "rounds": rounds, "peers": peers},
    )


async def _start(stack: AsyncExitStack, model: str, names: Sequence[str]) -> _Field:
    started = _Field(await stack.enter_async_context(mock_upstream(model=model)))
    await started.upstream.behave(Behaviour(reply_tokens=64))
    for name in names:  # one at a time, as each start is timed
        server = await stack.enter_async_context(serving(contender(name, started.upstream.urls, model), model=model))
        started.servers[name], started.idle_mb[name] = server, server.megabytes()
    return started


async def cpu_us_of(server: Server, workload: Workload, batch: list[list[Chat]]) -> tuple[float, list[Reply]]:
    """For each of the workload's units."""
    before = server.cpu_seconds()
    # Streams that all began in one instant would charge that burst to every token's latency.
    replies = await ask_all(server, batch, workload.clients, stagger=workload.behaviour.token_seconds)
    await asyncio.sleep(_SETTLE_SECONDS)
    microseconds = 1e6 * (server.cpu_seconds() - before) / len(replies)
    return microseconds / (workload.behaviour.reply_tokens if workload.unit == "token" else 1), replies


async def _take_turn(
    server: Server, workload: Workload, together: list[list[Chat]], alone: list[list[Chat]], samples: _Samples
) -> None:
    cpu_us, replies = await cpu_us_of(server, workload, together)
    samples.cpu_us.append(cpu_us)
    if gap := workload.behaviour.token_seconds:
        samples.latencies_ms += [lag for reply in replies for lag in _lags_ms(reply, gap)]
    else:
        # Clients that never pause would measure their own queue, so latency is taken with one.
        samples.latencies_ms += [1e3 * reply.seconds for reply in await ask_all(server, alone, 1)]


def _lags_ms(reply: Reply, gap: float) -> list[float]:
    """How long after its due time each token came."""
    return [1e3 * (moment - reply.started - at * gap) for at, moment in reply.token_times().items()]


def _cost_table(key: str, costs: dict[str, Cost]) -> Table:
    workload = WORKLOADS[key]
    columns = ["", f"CPU µs a {workload.unit}", "Range of rounds", "Added p50 ms", "Added p99 ms"]
    rows = []
    for name, cost in costs.items():
        spread = f"{figure(min(cost.cpu_us_by_round))} to {figure(max(cost.cpu_us_by_round))}"
        rows.append([name, figure(cost.cpu_us), spread, figure(cost.added_p50_ms), figure(cost.added_p99_ms)])
    return Table(f"{key}: {workload.title}", columns, rows)


def _footprint_table(footprints: dict[str, Footprint]) -> Table:
    rows = [[name, *map(figure, (f.ready_seconds, f.idle_mb, f.final_mb))] for name, f in footprints.items()]
    return Table("Start and memory", ["", "First reply s", "Idle MB", "After the run MB"], rows)


def _targets(costs: dict[str, dict[str, Cost]]) -> Iterator[Target]:
    cpu = {(key, name): cost.cpu_us for key, by_name in costs.items() for name, cost in by_name.items()}
    for key, times in _TIMES_LESS_THAN_LITELLM.items():
        if {(key, "gateway"), (key, "litellm")} <= cpu.keys():
            ratio = cpu[key, "litellm"] / cpu[key, "gateway"]
            yield Target(f"{key}: LiteLLM's CPU over the gateway's", ratio, "at least", times)
    for title, ours, other, most in _AT_MOST:
        if {(ours, "gateway"), other} <= cpu.keys():
            yield Target(f"{ours}: the gateway's CPU over {title}", cpu[ours, "gateway"] / cpu[other], "at most", most)
