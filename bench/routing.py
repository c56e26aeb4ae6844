"""Cache hits and balance on simulated replicas, through real routers."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from statistics import mean

from msgspec import Struct

from bench.client import Reply, connect
from bench.contenders import Starting, gateway, remote, router, serving
from bench.mock.control import Upstream, mock_upstream
from bench.mock.server import Tally
from bench.process import Server
from bench.report import Report, Table, Target, progress
from bench.traffic import PATTERNS, REPLICA, REPLICAS, USERS, Traffic, Turn

POLICIES = ("gateway", "two-gateways", "smg", "round-robin")


class Outcome(Struct, frozen=True):
    hit_rate: float  # of prompt tokens
    busiest_by_requests: float  # times the mean
    busiest_by_time: float
    replicas: list[Tally]

    @classmethod
    def of(cls, tallies: list[Tally]) -> "Outcome":
        hit_rate = sum(tally.cached_tokens for tally in tallies) / sum(tally.prompt_tokens for tally in tallies)
        requests, seconds = [tally.requests for tally in tallies], [tally.busy_seconds for tally in tallies]
        return cls(hit_rate, max(requests) / mean(requests), max(seconds) / mean(seconds), tallies)


async def routing(patterns: Sequence[str], policies: Sequence[str], turns: int, seed: int) -> Report:
    outcomes: dict[str, dict[str, Outcome]] = {pattern: {} for pattern in patterns}
    async with mock_upstream(REPLICAS) as upstream:
        for pattern in patterns:
            scripts = _scripts(pattern, turns, seed)
            for policy in policies:
                progress(f"{pattern}: {policy}")
                async with AsyncExitStack() as stack:  # each router starts with no memory of another pattern
                    servers = [await stack.enter_async_context(serving(each)) for each in _routers(policy, upstream)]
                    outcomes[pattern][policy] = Outcome.of(await _play(upstream, servers, scripts))
    tables = [_table(pattern, by_policy) for pattern, by_policy in outcomes.items()]
    return Report(tables, list(_targets(outcomes)), {"outcomes": outcomes, "requests": USERS * turns, "seed": seed})


def _scripts(pattern: str, turns: int, seed: int) -> list[list[Turn]]:
    """Each user's conversations, one after another. Every policy gets exactly these requests."""
    traffic, conversation = Traffic(seed), PATTERNS[pattern][1]
    scripts: list[list[Turn]] = [[] for _ in range(USERS)]
    for script in scripts:
        while len(script) < turns:
            script += conversation(traffic)
    return [script[:turns] for script in scripts]


def _routers(policy: str, upstream: Upstream) -> list[Starting]:
    if policy in ("smg", "round-robin"):
        return [router("smg", upstream.urls, "cache_aware" if policy == "smg" else "round_robin")]
    return [gateway(remote(upstream.urls)) for _ in range(2 if policy == "two-gateways" else 1)]


async def _play(upstream: Upstream, servers: list[Server], scripts: list[list[Turn]]) -> list[Tally]:
    """Each request goes to any one of the servers, as from a load balancer."""
    await asyncio.sleep(1)  # a router answers as soon as it has one replica
    await upstream.behave(REPLICA)
    await upstream.take_tallies()
    balancer = random.Random(0)

    async def follow(script: list[Turn]) -> None:
        for turn in script:
            await asyncio.sleep(turn.pause)
            (await Reply(balancer.choice(servers), turn.chat).fetch(session)).check()

    async with connect() as session:
        await asyncio.gather(*map(follow, scripts))
    return await upstream.take_tallies()


def _table(pattern: str, outcomes: dict[str, Outcome]) -> Table:
    columns = ["", "Prompt tokens cached", "Busiest over mean, requests", "Busiest over mean, time"]
    rows = [
        [policy, f"{each.hit_rate:.2%}", f"{each.busiest_by_requests:.2f}", f"{each.busiest_by_time:.2f}"]
        for policy, each in outcomes.items()
    ]
    return Table(PATTERNS[pattern][0], columns, rows)


def _targets(outcomes: dict[str, dict[str, Outcome]]) -> Iterator[Target]:
    for pattern, by_policy in outcomes.items():
        if not (ours := by_policy.get("gateway")):
            continue
        for peer, times in (("round-robin", 2), ("smg", 1)):
            if pattern == "chats" and peer in by_policy:
                yield Target(
                    f"chats: hit rate over {peer}'s", ours.hit_rate / by_policy[peer].hit_rate, "at least", times
                )
        busiest = max(ours.busiest_by_requests, ours.busiest_by_time)
        yield Target(f"{pattern}: the busiest replica's load over the mean", busiest, "at most", 1.25)
