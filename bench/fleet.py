"""What a start costs as replicas and models grow in number, and whether the gateway answers meanwhile."""

import asyncio
import time

import aiohttp
from msgspec import Struct

from bench.contenders import base_install, remote, yaml_file
from bench.mock.control import mock_upstream
from bench.process import BenchError, Server, free_port, running
from bench.report import Report, Table, Target, figure, progress
from bench.text import MODEL, source_of

_GROWTH = 10
_START_SECONDS = 300


class Start(Struct, frozen=True):
    cpu_seconds: float
    seconds: float
    megabytes: float
    longest_wait: float  # of /healthz, in seconds: during the start, and during a scrape of /metrics after it


async def fleet(replicas: int, models: int) -> Report:
    """All replicas serve one model. Each of the models has one replica, and all have the same tokenizer."""
    starts: dict[str, Start] = {}
    targets = []
    async with mock_upstream(max(replicas, models)) as upstream:
        await _start([upstream.urls[:1]])  # it may have to download the tokenizer
        for kind, most in (("replicas", replicas), ("models", models)):
            for count in (most // _GROWTH, most):
                progress(f"Starting {count} {kind}")
                urls = upstream.urls[:count]
                starts[f"{count} {kind}"] = await _start([urls] if kind == "replicas" else [[url] for url in urls])
            *_, few, many = starts.values()
            name = f"CPU of {most} {kind} over that of {most // _GROWTH}"
            targets.append(Target(name, many.cpu_seconds / few.cpu_seconds, "at most", 15))
    longest = max(start.longest_wait for start in starts.values())
    targets.append(Target("Longest wait of /healthz, in seconds", longest, "at most", 0.5))
    rows = [
        [name, *map(figure, (start.cpu_seconds, start.seconds, start.megabytes, start.longest_wait))]
        for name, start in starts.items()
    ]
    columns = ["", "CPU seconds", "Seconds", "MB", "Longest wait of /healthz"]
    return Report([Table("From the start until every replica is ready", columns, rows)], targets, {"starts": starts})


async def _start(urls_by_model: list[list[str]]) -> Start:
    port = free_port()
    models = [
        {"name": f"model-{at}", "model": source_of(MODEL), "backends": remote(urls)}
        for at, urls in enumerate(urls_by_model)
    ]
    with (
        yaml_file({"server": {"port": port, "drain_seconds": 1}, "models": models}) as config,
        running("gateway", [base_install(), "-m", "gateway", "serve", "--config", config], port) as server,
    ):
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            await server.wait_until(lambda: _get(session, "/healthz"))
            waits: list[float] = []
            watching = asyncio.create_task(_watch_health(session, waits))
            try:
                await server.wait_until(lambda: _require_ready(server, sum(map(len, urls_by_model))), _START_SECONDS)
                cpu_seconds = server.cpu_seconds()
                await _get(session, "/metrics")
                answered = len(waits)
                while len(waits) == answered and not watching.done():  # the last one may be the slowest
                    await asyncio.sleep(0.01)
                if watching.done():
                    watching.result()
            finally:
                watching.cancel()
        return Start(cpu_seconds, server.ready_seconds, server.megabytes(), max(waits))


async def _require_ready(server: Server, count: int) -> None:
    """From the log, since asking the gateway would add to its CPU."""
    log = server.log.read_text(errors="replace")
    if (ready := log.count('"replica_ready"')) < count or '"ready"' not in log:
        raise BenchError(f"{ready} of {count} replicas are ready")


async def _watch_health(session: aiohttp.ClientSession, waits: list[float]) -> None:
    while True:
        asked = time.monotonic()
        await _get(session, "/healthz")
        waits.append(time.monotonic() - asked)
        await asyncio.sleep(0.02)


async def _get(session: aiohttp.ClientSession, path: str) -> None:
    async with session.get(path) as response:
        await response.read()
