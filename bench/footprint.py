"""The gateway's start-up time and memory, with remote backends."""

import asyncio
from statistics import median

from bench.client import Reply, ask_all, connect
from bench.contenders import gateway, remote, serving
from bench.mock.control import mock_upstream
from bench.mock.server import Behaviour
from bench.process import BenchError
from bench.report import Report, Table, Target, figure, progress
from bench.text import Prose
from bench.workloads import SHORT, short_chat

_SAMPLES = 10
_OPENED_AT_ONCE = 50
# Slow enough that the first stream is still running when the last has begun.
_SLOW = Behaviour(reply_tokens=20, token_seconds=5)


async def ready(starts: int) -> Report:
    """From starting the process to its first reply, which takes a verified replica."""
    seconds = []
    async with mock_upstream() as upstream:
        for _ in range(1 + starts):
            async with serving(gateway(remote(upstream.urls))) as server:
                seconds.append(server.ready_seconds)
    del seconds[0]  # it may have had to download the tokenizer
    row = ["gateway", *map(figure, (median(seconds), min(seconds), max(seconds)))]
    table = Table(f"Seconds to the first reply, in {starts} starts", ["", "Median", "Least", "Most"], [row])
    return Report([table], [Target("Seconds to ready", median(seconds), "at most", 3)], {"seconds": seconds})


async def open_streams(count: int) -> Report:
    prose = Prose("streams")
    async with (
        mock_upstream() as upstream,
        serving(gateway(remote(upstream.urls, max_concurrency=count))) as server,
        connect() as session,
    ):
        await asyncio.sleep(1)
        idle = server.megabytes()
        await upstream.behave(_SLOW)
        replies = [Reply(server, short_chat(prose, _SLOW.reply_tokens, stream=True)) for _ in range(count)]
        fetches: list[asyncio.Task[Reply]] = []
        for start in range(0, count, _OPENED_AT_ONCE):
            group = replies[start : start + _OPENED_AT_ONCE]
            fetches += [asyncio.create_task(reply.fetch(session)) for reply in group]
            while not all(reply.reads for reply in group):
                await asyncio.sleep(0.02)
                if ended := next((fetch for fetch in fetches if fetch.done()), None):
                    ended.result().check()
                    raise BenchError("a stream ended before the last had begun: the machine is too busy")
        await asyncio.sleep(1)
        peak = server.megabytes()
        await upstream.behave(SHORT)  # lets them finish
        for reply in await asyncio.gather(*fetches):
            reply.check()
    each = 1000 * (peak - idle) / count
    columns = ["", "Idle MB", f"With {count:,} open streams MB", "KB a stream"]
    return Report(
        [Table("Resident memory", columns, [["gateway", *map(figure, (idle, peak, each))]])],
        [Target("Idle MB", idle, "at most", 150), Target("KB for each open stream", each, "at most", 100)],
        {"streams": count, "idle_mb": idle, "peak_mb": peak},
    )


async def soak(requests: int) -> Report:
    """Workload A, with every tenth chat streamed. Bounded caches fill at first, so the second half is judged."""
    prose, step = Prose("soak"), requests // _SAMPLES
    async with mock_upstream() as upstream, serving(gateway(remote(upstream.urls))) as server:
        await upstream.behave(SHORT)
        megabytes = {0: server.megabytes()}
        for done in range(step, step * _SAMPLES + 1, step):
            await ask_all(server, ([short_chat(prose, stream=at % 10 == 0)] for at in range(step)), 16)
            megabytes[done] = server.megabytes()
            progress(f"{done:,} requests: {megabytes[done]:.1f} MB")
    rows = [[f"{done:,}", f"{size:.1f}"] for done, size in megabytes.items()]
    return Report(
        [Table("Resident memory", ["Requests", "MB"], rows)],
        [stays_flat(list(megabytes.values()))],
        {"megabytes": megabytes},
    )


def stays_flat(megabytes: list[float]) -> Target:
    middle = len(megabytes) // 2
    growth = 100 * (max(megabytes[middle:]) / megabytes[middle] - 1)
    return Target("Growth of memory in the second half, %", growth, "at most", 2)
