"""Runs one side and then the other, so that both fit on one GPU, and prints the figures."""

import asyncio
import json
import math
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from gateway.cli.compare.figures import Estimate, Figures, Pair, figures_of
from gateway.cli.compare.sides import Reply, Side, side_named, started
from gateway.cli.request_files import SavedRequest, read_requests
from gateway.cli.terminal import engines_kept_quiet, new_console, visible
from gateway.config.schema import Config
from gateway.types.errors import ApiError, SetupError

_EXIT_STATUS = {"alike": 0, "different": 1, "undecided": 3}
_INTERRUPTED = 130  # as in a shell. click would give 1, which is a verdict here
_SHARES = {"failed": "Failed requests", "cut": "Cut replies", "invalid_calls": "Replies with an invalid call"}


class Options(Struct, frozen=True):
    limit: int
    max_tokens: int
    max_difference: float
    concurrency: int
    as_json: bool


class Run(Struct):
    name: str
    system_fingerprints: list[str]
    vocabulary: bytes | None
    replies: list[Reply]
    scores: list[list[float]] = []  # of A's replies
    why_unscored: str | None = None


def run_compare(path: Path, config: Config, names: tuple[str, str], options: Options) -> int:
    for name in names:
        side_named(name, config)
    requests = sample_of(path, options.limit, options.max_tokens)
    try:
        with engines_kept_quiet():
            a = asyncio.run(run_side(names[0], requests, config, options.concurrency, None))
            b = asyncio.run(run_side(names[1], requests, config, options.concurrency, a))
    except KeyboardInterrupt:
        return _INTERRUPTED
    figures = compared(requests, a, b, options.max_difference)
    why = a.why_unscored or b.why_unscored
    if options.as_json:
        sides = {
            key: {"name": run.name, "system_fingerprints": run.system_fingerprints} for key, run in (("a", a), ("b", b))
        }
        print(json.dumps(sides | msgspec.to_builtins(figures) | {"why_unscored": why}, indent=2))
    else:
        _print(figures, names, why)
    return _EXIT_STATUS[figures.verdict]


def sample_of(path: Path, limit: int, max_tokens: int) -> list[SavedRequest]:
    """Every line is checked. The same file gives the same sample, in bounded memory."""
    sample, chance = list[SavedRequest](), random.Random(0)
    for seen, request in enumerate(read_requests(path)):
        if seen < limit:
            sample.append(request)
        elif (at := chance.randrange(seen + 1)) < limit:
            sample[at] = request
    if not sample:
        raise SetupError(f"{path} holds no request")
    return [replace(each, job=replace(each.job, max_tokens=each.job.max_tokens or max_tokens)) for each in sample]


async def run_side(name: str, requests: list[SavedRequest], config: Config, concurrency: int, a: Run | None) -> Run:
    """`a` is None for A itself."""
    async with started(*side_named(name, config), concurrency) as side:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:

            def step(what: str) -> Callable[[], None]:
                return partial(progress.advance, progress.add_task(f"{'B' if a else 'A'}: {what}", total=len(requests)))

            replies = await side.each(side.answer, [each.job for each in requests], step("replies"))
            if not a and all(reply.error for reply in replies):
                raise SetupError(f"{visible(name)} answered no request. {visible(replies[0].error or '')}")
            run = Run(name, side.fingerprints, side.vocabulary, replies)
            pairs = list(zip(replies, (a or run).replies, strict=True))
            run.scores = await side.each(partial(_score, side, run, a or run), pairs, step("logprobs"))
    return run


def compared(requests: list[SavedRequest], a: Run, b: Run, max_difference: float) -> Figures:
    pairs = [
        Pair(request.id, reply, other, [abs(x - y) for x, y in zip(own, theirs, strict=False) if math.isfinite(x - y)])
        for request, reply, other, own, theirs in zip(requests, a.replies, b.replies, a.scores, b.scores, strict=True)
    ]
    return figures_of(pairs, max_difference, by_token=a.vocabulary is not None and a.vocabulary == b.vocabulary)


async def _score(side: Side, run: Run, first: Run, replies: tuple[Reply, Reply]) -> list[float]:
    """Of the first side's reply, after this side's own prompt."""
    own, scored = replies
    if run.vocabulary is None or run.vocabulary != first.vocabulary:
        run.why_unscored = "the sides do not have one known vocabulary"
    elif own.prompt_ids and scored.ids and (run is first or any(first.scores)):
        try:
            return await side.score(own.prompt_ids, scored.ids)
        except ApiError as error:
            run.why_unscored = f"{run.name}: {error.message}"
    return []


def _print(figures: Figures, names: tuple[str, str], why_unscored: str | None) -> None:
    console, parting = new_console(), figures.parting
    console.print(f"A is {visible(names[0])}, and B is {visible(names[1])}.")
    console.print(f"{figures.requests:,} requests, with 95% intervals in brackets.\n")
    if logprobs := figures.logprobs:
        amount = f"{_shown(logprobs.difference, '.4f')} nats a token"
        basis = f"{logprobs.tokens:,} tokens of {logprobs.requests:,} replies"
        console.print(f"Difference in logprobs: {logprobs.size}. {amount}, on {basis}.")
    else:
        console.print(f"Logprobs were not compared: {visible(why_unscored or 'no reply could be scored')}")
    where = f", at {parting.unit} {parting.median:g} in the median" if parting.median else ""
    console.print(f"Greedy replies that part: {_shown(parting.share)}{where}.\n")
    table = Table("", "A", "B", box=None, pad_edge=False)
    for name, shares in figures.shares.items():
        table.add_row(_SHARES[name], _shown(shares.a), _shown(shares.b))
    console.print(table)
    for example in figures.examples:
        gap = "" if example.difference is None else f", {example.difference:.3f} nats a token"
        place = f", parts at {parting.unit} {example.parts_at}" if example.parts_at else ""
        console.print(f"\n{visible(example.id)}{gap}{place}", style="bold")
        for label, text in (("both", example.shared), ("A", example.a), ("B", example.b)):
            console.print(f"  {label:4}  {visible(text)}", soft_wrap=True)
    console.print(f"\n{figures.verdict.capitalize()}: {figures.reason}.", style="bold")


def _shown(estimate: Estimate, form: str = ".1%") -> str:
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"
