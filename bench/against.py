"""This checkout beside an earlier commit, or without a feature: the ratio of their CPU, and their Python calls."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from msgspec import Struct

from bench import embeddings
from bench.compare import cpu_us_of
from bench.contenders import gateway, remote
from bench.mock.control import mock_upstream
from bench.mock.embedder import EMBEDDER
from bench.process import ROOT, TOOLS, BenchError, Server, free_port
from bench.report import Report, Table, figure, percentile, progress
from bench.text import Prose
from bench.workloads import WORKLOADS

_ROUND_SHARE = 0.5  # rounds are short, so that the machine changes little between the two turns of one
_COUNTED_SHARE = 0.1
_ROUNDS_PER_START = 8  # two processes of the same code can differ by a few percent for as long as they run
# Sends one batch of requests to a server. Gives the CPU µs for each unit, and the number of requests.
Turn = Callable[[Server], Awaitable[tuple[float, int]]]


class _Load(Struct, frozen=True):
    urls: list[str]
    model: str
    unit: str
    new_turn: Callable[[float], Turn]  # of that share of a round's requests


class _Side(Struct, frozen=True):
    name: str
    checkout: Path = ROOT
    settings: dict[str, Any] = {}


class Result(Struct, frozen=True):
    """Each pair has the baseline's figure, and then the checkout's."""

    unit: str
    cpu_us: list[float]
    calls: list[float]
    ratios: list[float]  # by round

    def row(self) -> list[str]:
        middle = f"{percentile(self.ratios, 25):.3f} to {percentile(self.ratios, 75):.3f}"
        return [*map(figure, self.cpu_us), f"{median(self.ratios):.3f}", middle, *map(figure, self.calls)]


async def against(commit: str, workloads: Sequence[str], rounds: int, scale: float) -> Report:
    earlier = exported(commit)
    return await _beside(_Side(earlier.name, earlier), workloads, rounds, scale)


async def cost_of_turns(workloads: Sequence[str], rounds: int) -> Report:
    return await _beside(_Side("no kept turns", settings={"turns": {"keep": False}}), workloads, rounds, 1)


async def _beside(baseline: _Side, workloads: Sequence[str], rounds: int, scale: float) -> Report:
    sides, results = [baseline, _Side("now")], {}
    for name in workloads:
        async with _load(name) as load:
            # An agent's turns follow each other, so one round of them takes as long as ten of the others.
            results[name] = await _measure(load, sides, -(-rounds // 6) if name == "agent" else rounds, scale)
        progress(f"{name}: {median(results[name].ratios):.3f}")
    old = baseline.name
    columns = ["", f"CPU µs, {old}", "CPU µs, now", "Ratio", "Middle half of rounds", f"Calls, {old}", "Calls, now"]
    rows = [[f"{name}, a {result.unit}", *result.row()] for name, result in results.items()]
    table = Table(f"This checkout over {old}. Calls are Python's, for each request", columns, rows)
    return Report([table], [], {"baseline": old, "results": results})


def exported(commit: str) -> Path:
    found = subprocess.run(["git", "rev-parse", "--short", f"{commit}^0"], cwd=ROOT, capture_output=True, text=True)
    if found.returncode:
        raise BenchError(f"there is no commit {commit}")
    folder = TOOLS / "commits" / found.stdout.strip()
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", folder.name], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@asynccontextmanager
async def _load(name: str) -> AsyncIterator[_Load]:
    prose = Prose("against")

    def embedding_turn(share: float) -> Turn:
        requests = embeddings.batches(prose, share)

        async def turn(server: Server) -> tuple[float, int]:
            return 1e3 * await embeddings.cpu_ms_of(server, requests, "base64"), len(requests)

        return turn

    def chat_turn(share: float) -> Turn:
        batch = workload.batch(prose, share)

        async def turn(server: Server) -> tuple[float, int]:
            cpu_us, replies = await cpu_us_of(server, workload, batch)
            return cpu_us, len(replies)

        return turn

    if name == embeddings.WORKLOAD:
        with embeddings.mock_embedder(free_port()) as mock:
            yield _Load([mock.url], EMBEDDER, "request", embedding_turn)
        return
    workload = WORKLOADS[name]
    async with mock_upstream(model=workload.model) as upstream:
        await upstream.behave(workload.behaviour)
        yield _Load(upstream.urls, workload.model, workload.unit, chat_turn)


async def _measure(load: _Load, sides: list[_Side], rounds: int, scale: float) -> Result:
    samples: list[list[float]] = [[], []]
    with tempfile.TemporaryDirectory() as folder:
        counts = [Path(folder, name) for name in ("earlier", "now")]
        for first in range(0, rounds, _ROUNDS_PER_START):
            async with AsyncExitStack() as stack:
                starts = map(partial(_serving, load), sides, counts)
                servers = [await stack.enter_async_context(start) for start in starts]
                warm_up = load.new_turn(scale * _ROUND_SHARE)
                for server in servers:
                    await warm_up(server)
                for number in range(first, min(rounds, first + _ROUNDS_PER_START)):
                    turn = load.new_turn(scale * _ROUND_SHARE)
                    for at in (0, 1) if number % 2 else (1, 0):
                        samples[at].append((await turn(servers[at]))[0])
                turn = load.new_turn(scale * _COUNTED_SHARE)
                calls = [await _calls_of(turn, *pair) for pair in zip(servers, counts, strict=True)]
    ratios = [new / old for old, new in zip(*samples, strict=True)]
    return Result(load.unit, list(map(median, samples)), calls, ratios)


@asynccontextmanager
async def _serving(load: _Load, side: _Side, counts: Path) -> AsyncIterator[Server]:
    program, first = [ROOT / "bench/count_calls.py", counts], load.new_turn(0)
    with gateway(
        remote(load.urls), model=load.model, checkout=side.checkout, program=program, **side.settings
    ) as server:
        await server.wait_until(lambda: first(server), seconds=600)
        yield server


async def _calls_of(turn: Turn, server: Server, counts: Path) -> float:
    async def count() -> int:
        counts.write_text("")
        os.kill(server.pid, signal.SIGRTMIN)
        async with asyncio.timeout(30):
            while not counts.read_text():
                await asyncio.sleep(0.01)
        return int(counts.read_text())

    before = await count()
    _, requests = await turn(server)
    return (await count() - before) / requests
