"""A batch of 64 texts to embed. Its servers are apart, so that it adds nothing to the others' memory."""

import asyncio
import base64
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median

import msgspec

from bench.client import connect
from bench.contenders import Starting, gateway, litellm, remote
from bench.mock.embedder import EMBEDDER, numbers_of, tokenizer, vector_for
from bench.process import BenchError, Server, free_port, running
from bench.report import Report, Table, Target, figure, progress
from bench.text import Prose

WORKLOAD = "embeddings"
_INPUTS, _TOKENS = 64, 100
_REQUESTS, _CLIENTS = 40, 4  # in a round
_FORMATS = ("base64", "float")
_SETTLE_SECONDS = 0.1


def mock_embedder(port: int) -> Starting:
    return running("mock", [sys.executable, "-m", "bench.mock.embedder", port], port)


def batches(prose: Prose, share: float) -> list[list[str]]:
    """That share of a round's requests, and at least one."""
    return [[prose.text(_TOKENS) for _ in range(_INPUTS)] for _ in range(max(1, round(_REQUESTS * share)))]


async def embeddings(names: Sequence[str], rounds: int, scale: float) -> Report:
    prose, port = Prose("embeddings"), free_port()
    urls = [f"http://127.0.0.1:{port}"]
    starts = {"gateway": partial(gateway, remote(urls), model=EMBEDDER), "litellm": partial(litellm, urls, EMBEDDER)}
    cpu_ms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    with ExitStack() as stack:
        stack.enter_context(mock_embedder(port))
        servers = [stack.enter_context(starts[name]()) for name in names if name in starts]
        first, warm_up = batches(prose, 0), batches(prose, scale)
        for server in servers:
            await server.wait_until(partial(cpu_ms_of, server, first, "base64"), seconds=600)
            await cpu_ms_of(server, warm_up, "base64")
        for number in range(rounds):
            progress(f"Round {number + 1} of {rounds}")
            for form in _FORMATS:
                texts = batches(prose, scale)
                for server in servers[:: -1 if number % 2 else 1]:
                    cpu_ms[server.name][form].append(await cpu_ms_of(server, texts, form))

    rows = [
        [f"{name}, {form}", figure(median(samples)), f"{figure(min(samples))} to {figure(max(samples))}"]
        for name, by_format in cpu_ms.items()
        for form, samples in by_format.items()
    ]
    title = f"{WORKLOAD}: {_INPUTS} texts of {_TOKENS} tokens"
    targets = []
    if cpu_ms.keys() == starts.keys():
        for form in _FORMATS:
            ratio = median(cpu_ms["litellm"][form]) / median(cpu_ms["gateway"][form])
            targets.append(Target(f"{WORKLOAD}, {form}: LiteLLM's CPU over the gateway's", ratio, "at least", 5))
    return Report([Table(title, ["", "CPU ms a request", "Range of rounds"], rows)], targets, {"cpu_ms": cpu_ms})


async def cpu_ms_of(server: Server, requests: list[list[str]], form: str) -> float:
    bodies = [msgspec.json.encode({"model": EMBEDDER, "input": texts, "encoding_format": form}) for texts in requests]
    turns = asyncio.Semaphore(_CLIENTS)

    async def ask(body: bytes) -> bytes:
        async with turns, session.post(f"{server.url}/v1/embeddings", data=body) as response:
            if response.status != 200:
                raise BenchError(f"{server.name} gave HTTP {response.status}, {(await response.read())[:300]!r}")
            return await response.read()

    async with connect() as session:
        before = server.cpu_seconds()
        replies = await asyncio.gather(*map(ask, bodies))
    await asyncio.sleep(_SETTLE_SECONDS)
    seconds = server.cpu_seconds() - before
    for texts, reply in zip(requests, replies, strict=True):
        _check(server, texts, reply, form)
    return 1e3 * seconds / len(requests)


def _check(server: Server, texts: list[str], reply: bytes, form: str) -> None:
    """The gateway must have sent the reference tokenizer's ids, and LiteLLM the texts."""
    sent = [each.ids for each in tokenizer().encode_batch_fast(texts)] if server.name == "gateway" else texts
    expected = [base64.b64encode(v).decode() if form == "base64" else numbers_of(v) for v in map(vector_for, sent)]
    if [item["embedding"] for item in msgspec.json.decode(reply)["data"]] != expected:
        raise BenchError(f"{server.name} gave other vectors than those of its inputs")
