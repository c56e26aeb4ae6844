"""One key floods a fleet of 32 slots, with and without `max_concurrency`, while another key asks a little."""

import asyncio
from statistics import median

import aiohttp

from bench.client import Reply, ask_all, connect
from bench.contenders import gateway, remote, serving
from bench.mock.control import mock_upstream
from bench.mock.server import Behaviour
from bench.process import Server
from bench.report import Report, Table, Target, figure, percentile
from bench.text import Prose
from bench.workloads import short_chat

_REPLICAS, _SLOTS, _PLACES, _FLOODERS = 2, 16, 8, 200
# A first token after some 50 ms, and the last a quarter of a second later.
_ENGINE = Behaviour(reply_tokens=11, token_seconds=0.025, prefill_seconds=0.0005, slots=_SLOTS)
_KEYS = {"limited": {"max_concurrency": _PLACES}, "unlimited": {}}
_LABELS = {"idle": "None", "limited": f"With max_concurrency {_PLACES}", "unlimited": "With no limit"}


async def key_share(requests: int) -> Report:
    prose = Prose("key-share")
    keys = [{"name": name, "key": f"sk-bench-{name}", **limits} for name, limits in _KEYS.items()]
    async with (
        mock_upstream(_REPLICAS) as upstream,
        serving(gateway(remote(upstream.urls, max_concurrency=_SLOTS), other_keys=keys)) as server,
    ):
        await upstream.behave(_ENGINE)
        waits = {"idle": await _first_token_ms(server, prose, requests)}
        for name in _KEYS:
            async with connect(f"sk-bench-{name}") as session, asyncio.TaskGroup() as group:
                flood = [group.create_task(_flood(server, prose, session)) for _ in range(_FLOODERS)]
                await asyncio.sleep(1)
                waits[name] = await _first_token_ms(server, prose, requests)
                for task in flood:
                    task.cancel()
    rows = [[_LABELS[name], figure(median(ms)), figure(percentile(ms, 99))] for name, ms in waits.items()]
    title = f"Another key's first token, while {_FLOODERS} clients flood {_REPLICAS * _SLOTS} slots"
    ratio = median(waits["limited"]) / median(waits["idle"])
    return Report(
        [Table(title, ["The flood", "Median ms", "p99"], rows)],
        [Target("Its time to first token, over that on an idle fleet", ratio, "at most", 1.2)],
        {"first_token_ms": waits},
    )


async def _flood(server: Server, prose: Prose, session: aiohttp.ClientSession) -> None:
    chat = short_chat(prose, _ENGINE.reply_tokens, stream=True)
    while True:
        (await Reply(server, chat).fetch(session)).check()


async def _first_token_ms(server: Server, prose: Prose, requests: int) -> list[float]:
    chats = [short_chat(prose, _ENGINE.reply_tokens, stream=True) for _ in range(requests)]
    return [1e3 * (min(reply.token_times().values()) - reply.started) for reply in await ask_all(server, [chats], 1)]
