"""The gateway's CPU for a token from real vLLM in its process: while it keeps up, and while it clears a backlog.

The engine's own processes are left out.
"""

import asyncio
import os
import signal
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from statistics import median

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from bench.against import exported
from bench.client import Chat, Reply, ask_all, connect, user
from bench.contenders import gateway
from bench.engine import ENGINE_ARGUMENTS
from bench.process import ROOT, Server, cpu_seconds
from bench.reciter import write_reciter
from bench.report import Report, Table, Target, figure, progress
from bench.text import MODEL

_CASES = {"keeping up": 0.85, "catching up": 0.3}  # and the most CPU that each may take, over commit aa3c0a0
_PATIENCE_SECONDS = 600


class Round(Struct, frozen=True):
    cpu_us: float  # for each token
    tokens_per_event: float
    healthz_ms: float  # the longest wait


async def worker(python: Path, commit: str | None, streams: int, tokens: int, rounds: int) -> Report:
    """`python` is that of an environment with vLLM."""
    checkouts = {"now": ROOT} if commit is None else {commit: exported(commit), "now": ROOT}
    results: dict[str, dict[str, list[Round]]] = {case: {name: [] for name in checkouts} for case in _CASES}
    async with AsyncExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        chat = Chat.of([user("Recite.")], None, True, max_tokens=2 * tokens, temperature=0)
        chat = replace(chat, expected=write_reciter(model, tokens))
        progress("Starting the engines")
        starts = {name: _serving(python, checkout, model, streams, chat) for name, checkout in checkouts.items()}
        servers = [(name, await stack.enter_async_context(start)) for name, start in starts.items()]
        for number in range(rounds):
            progress(f"Round {number + 1} of {rounds}")
            for case, by_checkout in results.items():
                for name, server in servers[:: 1 if number % 2 else -1]:
                    by_checkout[name].append(await _round(server, chat, streams, pauses=case == "catching up"))

    rows, targets = [], []
    for case, by_checkout in results.items():
        for name, found in by_checkout.items():
            cpu_us, per_event = median(r.cpu_us for r in found), median(r.tokens_per_event for r in found)
            figures = cpu_us, round(1e6 / cpu_us, -2), per_event, max(r.healthz_ms for r in found)
            rows.append([f"{case}, {name}", *map(figure, figures)])
        if commit:
            ratio = median(new.cpu_us / old.cpu_us for old, new in zip(*by_checkout.values(), strict=True))
            targets.append(Target(f"CPU over {commit}, {case}", ratio, "at most", _CASES[case]))
    columns = ["", "CPU µs a token", "Tokens a second on one core", "Tokens in an event", "Longest /healthz, ms"]
    return Report([Table(f"{streams} streams of {tokens} tokens, vLLM in process", columns, rows)], targets, results)


@asynccontextmanager
async def _serving(python: Path, checkout: Path, model: Path, streams: int, chat: Chat) -> AsyncIterator[Server]:
    backend = {"type": "vllm", "engine_args": ENGINE_ARGUMENTS | {"max_num_seqs": streams}}
    served = {"name": MODEL, "model": str(model), "backends": [backend], "accept": ["weights"]}
    served["routing"] = {"token_timeout_seconds": _PATIENCE_SECONDS}  # the pause is no stall of the engine's
    with gateway([backend], str(python), checkout=checkout, models=[served]) as server:
        await server.wait_until(lambda: ask_all(server, [[chat]], 1), _PATIENCE_SECONDS)
        yield server


async def _round(server: Server, chat: Chat, streams: int, pauses: bool) -> Round:
    """Counts from the moment at which every stream has begun."""
    replies = [Reply(server, chat) for _ in range(streams)]
    async with connect() as session:
        fetching = asyncio.gather(*(reply.fetch(session) for reply in replies))
        while not (all(reply.reads for reply in replies) or fetching.done()):
            await asyncio.sleep(0.01)
        try:
            if pauses:
                os.kill(server.pid, signal.SIGSTOP)
                await _until_at_rest(server)
            began, cpu_before = time.perf_counter(), cpu_seconds(server.pid)
        finally:
            os.kill(server.pid, signal.SIGCONT)
        waits = [await _healthz_seconds(server, session)]
        while not (await asyncio.wait([fetching], timeout=0.1))[0]:
            waits.append(await _healthz_seconds(server, session))
        spent = cpu_seconds(server.pid) - cpu_before
        await fetching
    for reply in replies:
        reply.check()
    tokens = sum(at > began for reply in replies for at in reply.token_times().values())
    events = sum(data.count(b'"content":') for reply in replies for at, data in reply.reads if at > began)
    return Round(1e6 * spent / tokens, tokens / events, 1e3 * max(waits))


async def _until_at_rest(server: Server) -> None:
    while True:
        before = server.cpu_seconds()
        await asyncio.sleep(1)
        if server.cpu_seconds() - before < 0.01:
            return


async def _healthz_seconds(server: Server, session: aiohttp.ClientSession) -> float:
    began = time.perf_counter()
    async with session.get(f"{server.url}/healthz", raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - began
