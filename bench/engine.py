"""The gateway with vLLM in process, against `vllm serve`. Only the front process of each is measured."""

import asyncio
import json
from pathlib import Path
from statistics import median
from typing import Any

from bench.client import Chat, ask_all, user
from bench.contenders import Starting, gateway, serving
from bench.process import cpu_seconds, free_port, running
from bench.report import Report, Table, Target, figure, progress
from bench.text import MODEL, Prose

# Small enough that both engines fit one machine, with or without a GPU.
ENGINE_ARGUMENTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "kv_cache_memory_bytes": 2**29,
}
_STREAMS = 16
_START_SECONDS = 500


async def engine(vllm: Path, arguments: dict[str, Any], rounds: int, tokens: int) -> Report:
    """`vllm` is the program in an environment that also has this project."""
    prose = Prose("engine")
    cpu_us: dict[str, list[float]] = {"gateway": [], "vllm": []}
    in_process = gateway([{"type": "vllm", "engine_args": arguments}], str(vllm.with_name("python")))
    progress("Starting two engines")
    async with serving(in_process, _START_SECONDS) as ours, serving(_serve(vllm, arguments), _START_SECONDS) as theirs:
        for number in range(1 + rounds):
            progress(f"Round {number} of {rounds}" if number else "Warming up")
            asks = [user(f"Write a long story about this: {prose.text(10)}") for _ in range(_STREAMS)]
            budget = tokens if number else 4
            batch = [[Chat.of([ask], None, stream=True, max_tokens=budget, temperature=0)] for ask in asks]
            for server in (ours, theirs) if number % 2 else (theirs, ours):
                before = cpu_seconds(server.pid)
                replies = await ask_all(server, batch, _STREAMS)
                await asyncio.sleep(0.1)
                spent = cpu_seconds(server.pid) - before
                if number:
                    cpu_us[server.name].append(1e6 * spent / sum(reply.check() for reply in replies))
    rows = [
        [label, *map(figure, (median(cpu_us[name]), min(cpu_us[name]), max(cpu_us[name])))]
        for name, label in (("gateway", "gateway"), ("vllm", "vllm serve, API process"))
    ]
    ratio = median(cpu_us["gateway"]) / median(cpu_us["vllm"])
    return Report(
        [Table(f"CPU µs a token, {_STREAMS} streams of up to {tokens}", ["", "Median", "Least", "Most"], rows)],
        [Target("The gateway's CPU over that of vllm serve", ratio, "at most", 0.75)],
        {"cpu_us": cpu_us, "engine_arguments": arguments},
    )


def _serve(vllm: Path, arguments: dict[str, Any]) -> Starting:
    port = free_port()
    command = [vllm, "serve", MODEL, "--host", "127.0.0.1", "--port", port]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            command += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return running("vllm", command, port)
