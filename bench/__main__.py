"""`python -m bench`. A wrong reply fails the run; a missed target is only reported."""

import gc
import json
import resource
import shutil
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import click
import uvloop

from bench import (
    against,
    capacity,
    chaos,
    compare,
    embeddings,
    engine,
    fleet,
    flood,
    footprint,
    key_share,
    long_prompt,
    overload,
    render,
    routing,
)
from bench.contenders import CONTENDERS
from bench.loops.measure import loops
from bench.process import TOOLS, BenchError
from bench.report import Report, progress
from bench.text import MODEL
from bench.traffic import PATTERNS
from bench.worker import worker
from bench.workloads import WORKLOADS

F = TypeVar("F", bound=Callable[..., Any])
_OPEN_FILES = 16_384
_CHARTED = ("short-chat", "stream", "growing-chat", "agent")  # the others vary these


def _some_of(flags: str, choices: Iterable[str]) -> Callable[[F], F]:
    known = list(choices)

    def parse(_context: click.Context, _option: click.Parameter, value: str) -> list[str]:
        chosen = list(dict.fromkeys(value.split(",")))
        if unknown := [name for name in chosen if name not in known]:
            raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return chosen

    help_ = f"Some of {', '.join(known)}, joined by commas."
    return click.option(*flags.split(), default=",".join(known), callback=parse, help=help_)


def _count(flags: str, default: int, least: int = 1) -> Callable[[F], F]:
    return click.option(*flags.split(), default=default, type=click.IntRange(least))


_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=TOOLS / "results",
    show_default=".tools/bench/results",
    help="The folder for Markdown and JSON.",
)


def _run(benchmark: Coroutine[Any, Any, Report], out: Path, name: str) -> Report:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    gc.set_threshold(100_000)  # a pause of the client would pass for a server's latency
    try:
        report = uvloop.run(benchmark)
    except (BenchError, aiohttp.ClientError) as error:
        raise click.ClickException(str(error)) from None
    report.publish(out, name)
    return report


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@_some_of("-w --workloads", [*WORKLOADS, embeddings.WORKLOAD])
@_some_of("-c --contenders", CONTENDERS)
@click.option("--against", "commit", metavar="COMMIT", help="Compare this checkout with a commit, not with its peers.")
@click.option("-r", "--rounds", type=click.IntRange(1), show_default="5, or 24 against a commit")
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies a round's requests.")
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), help="Draw the result in this PNG file.")
@click.option(
    "--profile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Sample the gateway with py-spy: a flame graph if the name ends in .svg, else collapsed stacks.",
)
@_out
@click.pass_context
def main(
    context: click.Context,
    workloads: list[str],
    contenders: list[str],
    commit: str | None,
    rounds: int | None,
    scale: float,
    chart: Path | None,
    profile: Path | None,
    out: Path,
) -> None:
    """With no command: CPU, latency, memory and start-up time of the gateway and its peers."""
    if context.invoked_subcommand:
        return
    if commit:
        _run(against.against(commit, workloads, rounds or 24, scale), out, "against")
        return
    rounds = rounds or 5
    if profile and "gateway" not in contenders:
        raise click.UsageError("--profile needs the gateway among the contenders")
    if embeddings.WORKLOAD in workloads:
        workloads.remove(embeddings.WORKLOAD)
        _run(embeddings.embeddings(contenders, rounds, scale), out, "embeddings")
    if not workloads:
        return
    report = _run(compare.compare(workloads, contenders, rounds, scale, profile), out, "compare")
    if chart:
        from bench.chart import draw  # matplotlib takes a second to load

        draw({key: cost for key, cost in report.figures["costs"].items() if key in _CHARTED}, chart)


@main.command("turns")
@_some_of("-w --workloads", WORKLOADS)
@click.option("-r", "--rounds", default=24, type=click.IntRange(1))
@_out
def turns_command(workloads: list[str], rounds: int, out: Path) -> None:
    """CPU with turns kept, over CPU without."""
    _run(against.cost_of_turns(workloads, rounds), out, "turns")


@main.command("routes")
@click.option("--against", "commit", metavar="COMMIT", default="HEAD", help="The commit to compare this checkout with.")
@_count("-r --rounds", 5)
@_out
def routes_command(commit: str, rounds: int, out: Path) -> None:
    """CPU of Responses, Messages, schemas, logprobs, images, embeddings and rerank."""
    from bench.routes import routes  # it needs the test tools

    _run(routes(commit, rounds), out, "routes")


@main.command("render")
@_some_of("-w --workloads", render.WORKLOADS)
@click.option("--vllm-rs", "program", type=click.Path(exists=True, path_type=Path), default=render.find_vllm_rs)
@_count("-r --rounds", 5)
@click.option("--scale", default=1.0, type=click.FloatRange(0, min_open=True), help="Multiplies a round's requests.")
@_out
def render_command(workloads: list[str], program: Path | None, rounds: int, scale: float, out: Path) -> None:
    """CPU from a request to its ids, beside vLLM's Rust front end."""
    if not program:
        raise click.ClickException("Run `.ci/vllm-cpu-env`, or name the `vllm/vllm-rs` of vLLM's wheel with --vllm-rs")
    _run(render.render(program, workloads, rounds, scale), out, "render")


@main.command("ready")
@_count("--starts", 5)
@_out
def ready_command(starts: int, out: Path) -> None:
    """Time from the start of the process to its first reply."""
    _run(footprint.ready(starts), out, "ready")


@main.command("fleet")
@_count("--replicas", 200, least=10)
@_count("--models", 100, least=10)
@_out
def fleet_command(replicas: int, models: int, out: Path) -> None:
    """The CPU of a start with many replicas or models, beside a tenth as many, and the wait of /healthz."""
    _run(fleet.fleet(replicas, models), out, "fleet")


@main.command("memory")
@_count("--streams", 2000)
@_out
def memory_command(streams: int, out: Path) -> None:
    """Memory when idle, and for each open stream."""
    _run(footprint.open_streams(streams), out, "memory")


@main.command("soak")
@_count("--requests", 100_000, least=10)
@_out
def soak_command(requests: int, out: Path) -> None:
    """Memory over many requests."""
    _run(footprint.soak(requests), out, "soak")


@main.command("long-prompt")
@_count("-r --rounds", 5)
@_out
def long_prompt_command(rounds: int, out: Path) -> None:
    """The cost of 100,000 tokens, and the stall of other streams."""
    _run(long_prompt.long_prompt(rounds), out, "long-prompt")


@main.command("overload")
@_count("--seconds", 20, least=2)
@_out
def overload_command(seconds: int, out: Path) -> None:
    """Refusals and memory at ten times capacity."""
    _run(overload.overload(seconds), out, "overload")


@main.command("capacity")
@click.option("--vllm", "url", metavar="URL", help=f"A `vllm serve {MODEL} --max-num-seqs 4`, in place of the mocks.")
@_count("-r --rounds", 3)
@_count("--tokens", 64, least=8)
@_out
def capacity_command(url: str | None, rounds: int, tokens: int, out: Path) -> None:
    """Throughput, the queue and an urgent request's wait, before an engine whose limit the gateway is not told."""
    _run(capacity.capacity(url, rounds, tokens), out, "capacity-vllm" if url else "capacity")


@main.command("key-share")
@_count("--requests", 100)
@_out
def key_share_command(requests: int, out: Path) -> None:
    """Another key's time to first token while a key with `max_concurrency` floods the fleet."""
    _run(key_share.key_share(requests), out, "key-share")


@main.command("flood")
@_count("--requests", 24)
@_out
def flood_command(requests: int, out: Path) -> None:
    """Another key's latency while one key floods the gateway with slow schemas."""
    _run(flood.flood(requests), out, "flood")


@main.command("chaos")
@_count("--streams", 20_000)
@_out
def chaos_command(streams: int, out: Path) -> None:
    """Whole replies and exact bills, while replicas die and drain and the configuration changes."""
    _run(chaos.chaos(streams), out, "chaos")


@main.command("engine")
@click.option("--engine-args", default=json.dumps(engine.ENGINE_ARGUMENTS), type=json.loads, metavar="JSON")
@_count("-r --rounds", 3)
@_count("--tokens", 128)
@_out
def engine_command(engine_args: dict[str, Any], rounds: int, tokens: int, out: Path) -> None:
    """CPU a token with vLLM in process, against vllm-router with `vllm serve`."""
    _run(engine.engine(_vllm(), engine_args, rounds, tokens), out, "engine")


@main.command("worker")
@click.option("--against", "commit", metavar="COMMIT", help="Also run this commit, and compare.")
@_count("--streams", 256)
@_count("--tokens", 256, least=32)
@_count("-r --rounds", 3)
@_out
def worker_command(commit: str | None, streams: int, tokens: int, rounds: int, out: Path) -> None:
    """Tokens a second that one process can carry from vLLM in it, and the cost of catching up on a backlog."""
    _run(worker(_vllm().with_name("python"), commit, streams, tokens, rounds), out, "worker")


def _vllm() -> Path:
    if not (vllm := shutil.which("vllm")):
        raise click.ClickException("`vllm` is not on PATH. Activate an environment that has vLLM and this project")
    return Path(vllm)


@main.command("routing")
@_some_of("-t --traffic", PATTERNS)
@_some_of("-p --policies", routing.POLICIES)
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Replay Mooncake's conversation_trace.jsonl, which may be gzipped, in place of the made-up traffic.",
)
@click.option("--turns", default=25, type=click.IntRange(1), help="Requests from each user.")
@click.option("--seed", default=1)
@_out
def routing_command(
    traffic: list[str], trace: Path | None, policies: list[str], turns: int, seed: int, out: Path
) -> None:
    """Cache hits and balance on 8 simulated replicas."""
    _run(routing.routing([] if trace else traffic, trace, policies, turns, seed), out, "trace" if trace else "routing")


@main.command("loops")
@click.option("--vllm/--no-vllm", default=True, help="Also score vLLM's detector, if `.ci/vllm-cpu-env` has been run.")
@_out
def loops_command(vllm: bool, out: Path) -> None:
    """Loops found, false alarms and tokens saved, on real generations."""
    python = next(Path.home().glob(".cache/vllm-cpu-*/bin/python"), None) if vllm else None
    if vllm and not python:
        progress("vLLM is left out: `.ci/vllm-cpu-env` installs it")
    _run(loops(python), out, "loops")


if __name__ == "__main__":
    main(prog_name="python -m bench")
