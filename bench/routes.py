"""The CPU of the other routes and features, small and large, beside an earlier commit. The engines are the tests'."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from bench.against import exported
from bench.process import ROOT, BenchError, cpu_seconds
from bench.report import Report, Table, figure, progress
from bench.text import MODEL, Prose
from tests.support.process import Gateway, user
from tests.support.retrieval import CROSS_ENCODER, MINILM
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_pooler import ScriptedPooler
from tests.support.vision import SeeingEngine, picture, turn, vision_folder

Json = dict[str, Any]
_CHAT = "/v1/chat/completions"
_REQUESTS = {"small": 30, "large": 4}  # in a round
_REPLY_TOKENS = {"small": 20, "large": 1000}
_ITEMS = {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "string"}}}}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "items", "schema": _ITEMS}}


def _cases(prose: Prose, is_large: bool) -> dict[str, tuple[str, Callable[[], Json]]]:
    """A large history has 41 new messages of 400 tokens. A large batch has 256 texts."""

    def history() -> list[Json]:
        roles = ["user", "assistant"] * (20 if is_large else 0) + ["user"]
        return [{"role": role, "content": prose.text(400 if is_large else 100)} for role in roles]

    def texts() -> list[str]:
        return [prose.text(100) for _ in range(256 if is_large else 1)]

    def question(**fields: object) -> Json:
        return {"model": "chat", "messages": user(prose.text(100)), **fields}

    photo = picture((3000, 2000) if is_large else (256, 256), kind="JPEG")
    return {
        "Responses": ("/v1/responses", lambda: {"model": "chat", "input": history()}),
        "Responses, streamed": ("/v1/responses", lambda: {"model": "chat", "input": history(), "stream": True}),
        "Messages": ("/v1/messages", lambda: {"model": "chat", "messages": history(), "max_tokens": 2000}),
        "A schema": (_CHAT, lambda: question(response_format=_FORMAT)),
        "Logprobs": (_CHAT, lambda: question(logprobs=True, top_logprobs=1)),
        "An image": (_CHAT, lambda: {"model": "vision", "messages": [turn(photo, prose.text(20))]}),
        "Embeddings": ("/v1/embeddings", lambda: {"model": "embed", "input": texts(), "encoding_format": "base64"}),
        "Rerank": ("/v1/rerank", lambda: {"model": "rerank", "query": prose.text(10), "documents": texts()}),
    }


@contextmanager
def _serving(checkouts: list[Path]) -> Iterator[tuple[list[Gateway], ScriptedEngine]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        seeing = vision_folder(folder)
        chat, pooler = stack.enter_context(ScriptedEngine(context=2**15)), stack.enter_context(ScriptedPooler())
        vision = stack.enter_context(SeeingEngine(seeing, patch=64))
        served = {
            "chat": (MODEL, chat),
            "vision": (seeing, vision),
            "embed": (MINILM, pooler),
            "rerank": (CROSS_ENCODER, pooler),
        }
        models = [
            {"name": name, "model": str(model), "backends": [on.backend()]} for name, (model, on) in served.items()
        ]
        gateways = []
        for number, checkout in enumerate(checkouts):
            options = {"command": [sys.executable, "-m", "gateway"], "env": {"PYTHONPATH": str(checkout)}}
            gateways.append(stack.enter_context(Gateway(folder / str(number), {"models": models}, **options)))
            gateways[-1].wait_for_states(*["ready"] * len(models), seconds=120)
        yield gateways, chat


def _cpu_us(gateway: Gateway, path: str, bodies: list[Json]) -> float:
    before = cpu_seconds(gateway.process.pid)
    for body in bodies:
        if (response := gateway.http.post(path, json=body)).status_code != 200 or '"error":{' in response.text:
            raise BenchError(f"{path} answered {response.status_code}: {response.text[-300:]}")
    return 1e6 * (cpu_seconds(gateway.process.pid) - before) / len(bodies)


async def routes(commit: str, rounds: int) -> Report:
    earlier, prose, rows, ratios = exported(commit), Prose("routes"), [], {}
    with _serving([earlier, ROOT]) as (gateways, engine):
        for size, count in _REQUESTS.items():
            engine.script = Script(json.dumps({"items": [prose.text(8) for _ in range(_REPLY_TOKENS[size] // 10)]}))
            for name, (path, new_body) in _cases(prose, size == "large").items():
                samples: list[list[float]] = [[], []]
                for number in range(rounds + 1):  # the first warms up
                    bodies = [new_body() for _ in range(count)]
                    for at in (0, 1) if number % 2 else (1, 0):
                        samples[at].append(_cpu_us(gateways[at], path, bodies))
                old, new = samples[0][1:], samples[1][1:]
                ratios[title := f"{name}, {size}"] = ratio = median(b / a for a, b in zip(old, new, strict=True))
                rows.append([title, figure(median(old)), figure(median(new)), f"{ratio:.2f}"])
                progress(f"{title}: {ratio:.2f}")
    columns = ["", f"CPU µs, {earlier.name}", "CPU µs, now", "Ratio"]
    return Report([Table("One request at a time", columns, rows)], [], ratios)
