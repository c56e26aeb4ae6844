"""A burst of low priority on an engine whose limit the gateway is not told, beside the same burst sent directly."""

import asyncio
import copy
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from bench.client import Chat, Reply, connect, user
from bench.contenders import gateway, remote, serving
from bench.mock.control import Upstream, mock_upstream
from bench.mock.server import Behaviour
from bench.process import BenchError, Server
from bench.report import Report, Table, Target, figure, progress
from bench.text import Prose

_REPLY_SECONDS = 3  # on the mock
_URGENT_AFTER_SECONDS = 2
_PROMPT_TOKENS = 40


class _Case(Struct, frozen=True):
    name: str
    slots: tuple[int, ...]  # the mock's limit, which moves to the next after the time of one reply
    clients: int
    requests_each: int = 1


class _Round(Struct):
    tokens_a_second: float
    ours_waiting: float  # when the urgent request came
    theirs_waiting: float
    overtaken_by: int  # requests whose first token came while the urgent one waited for its own
    urgent_seconds: float


_VLLM = _Case("vllm serve, 4 slots", (), 30)
_MOCKS = (
    _Case("4 slots", (4,), 30),
    _Case("384 slots", (384,), 480, 4),
    _Case("64, 16, 16, then 96 slots", (64, 16, 16, 96), 128, 4),
)


async def capacity(url: str | None, rounds: int, tokens: int) -> Report:
    if url:
        return _report({_VLLM.name: await _compare(_VLLM, url, rounds, tokens, partial(asyncio.sleep, 0))})
    results = {}
    async with mock_upstream(1) as upstream:
        for case in _MOCKS:
            behave = partial(_move_limit, upstream, case, tokens)
            results[case.name] = await _compare(case, upstream.urls[0], rounds, tokens, behave)
    return _report(results)


async def _move_limit(upstream: Upstream, case: _Case, tokens: int) -> None:
    behaviour = Behaviour(reply_tokens=tokens, token_seconds=_REPLY_SECONDS / tokens)
    for slots in case.slots:
        await upstream.behave(replace(behaviour, slots=slots))
        await asyncio.sleep(_REPLY_SECONDS)


async def _compare(
    case: _Case, url: str, rounds: int, tokens: int, behave: Callable[[], Awaitable[None]]
) -> dict[str, list[_Round]]:
    """Each round has a new gateway, which has learnt nothing."""
    prose = Prose("capacity")
    results: dict[str, list[_Round]] = {"direct": [], "gateway": []}
    for number in range(rounds):
        progress(f"{case.name}: round {number + 1} of {rounds}")
        # The last of the burst may wait longer than the queue allows by default.
        async with serving(gateway(remote([url]), routing={"queue_timeout_seconds": 600})) as ours:
            engine = copy.copy(ours)
            engine.name, engine.url = "the engine", url
            for name, server in [("direct", engine), ("gateway", ours)][:: -1 if number % 2 else 1]:
                behaving = asyncio.ensure_future(behave())
                await asyncio.sleep(0.2)
                results[name].append(await _burst(case, server, url, prose, tokens))
                await behaving
    return results


async def _burst(case: _Case, server: Server, engine_url: str, prose: Prose, tokens: int) -> _Round:
    def chat(priority: int) -> Chat:
        ask = user(prose.text(_PROMPT_TOKENS))
        # The mock ends a reply by itself.
        length = {"max_tokens": 2 * tokens} if case.slots else {"max_tokens": tokens, "ignore_eos": True}
        return Chat.of([ask], None, True, temperature=0, priority=priority, **length)

    async def client() -> None:
        while chats:
            replies.append(await Reply(server, chats.pop()).fetch(session))

    chats, urgent = [chat(10) for _ in range(case.clients * case.requests_each)], Reply(server, chat(0))
    replies: list[Reply] = []
    async with connect() as session:
        started = time.perf_counter()
        clients = asyncio.gather(*(client() for _ in range(case.clients)))
        await asyncio.sleep(_URGENT_AFTER_SECONDS)
        ours = await _gauge(session, server.url, "gateway_queued_requests")
        theirs = await _gauge(session, engine_url, "vllm:num_requests_waiting")
        await asyncio.gather(clients, urgent.fetch(session))
        seconds = time.perf_counter() - started
    written, first = sum(reply.check() for reply in (*replies, urgent)), _first_token_at(urgent)
    # Those that ran when it came may still have been reading their prompts.
    first_end = min(reply.ended for reply in replies)
    overtaken_by = sum(max(urgent.started, first_end) < _first_token_at(reply) < first - 0.05 for reply in replies)
    return _Round(written / seconds, ours, theirs, overtaken_by, first - urgent.started)


def _first_token_at(reply: Reply) -> float:
    if moments := [moment for moment, data in reply.reads if re.search(rb'"content": ?"[^"]', data)]:
        return moments[0]
    raise BenchError("a reply has no text")


async def _gauge(session: aiohttp.ClientSession, url: str, name: str) -> float:
    async with session.get(f"{url}/metrics") as response:
        return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", await response.text(), re.MULTILINE)))


def _report(results: dict[str, dict[str, list[_Round]]]) -> Report:
    rows, targets = [], []
    for case, by_way in results.items():
        for way, rounds in by_way.items():
            medians = (median(getattr(each, name) for each in rounds) for name in _Round.__struct_fields__)
            rows.append([f"{case}, {way}", *map(figure, medians)])
        direct, ours = (median(each.tokens_a_second for each in rounds) for rounds in by_way.values())
        targets.append(Target(f"{case}: throughput over going direct", ours / direct, "at least", 0.95))
    columns = ["", "Tokens a second", "In our queue", "In the engine's", "Start before an urgent one", "Its wait, s"]
    return Report([Table("A burst of low priority, and one urgent request", columns, rows)], targets, results)
