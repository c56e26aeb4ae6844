"""`gateway verify`: checks each model's files, then its replicas through the code that admits them to serve."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from gateway.backends import require_installed
from gateway.config.schema import BackendConfig, ModelConfig
from gateway.console.report import print_report
from gateway.console.terminal import new_console, visible
from gateway.console.verdict import ModelVerdict, ReplicaVerdict, Verdict
from gateway.errors import SetupError
from gateway.prompt.prompter import Prompter
from gateway.routing.group import ReplicaGroup
from gateway.telemetry.metrics import Metrics
from gateway.verify.files import verify_files
from gateway.verify.pins import write_pins as write_pins_file
from gateway.verify.report import failures

_EXIT_CODES = {"passed": 0, "failed": 1, "could not run": 2}


def run_verify(models: Sequence[ModelConfig], *, as_json: bool, write_pins: bool) -> int:
    if write_pins and not any(model.pins for model in models):
        raise SetupError("--write-pins needs a file to write: set the model's `pins`, or give --pins FILE")
    # The report says all that the supervisors would log.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    with _stdout_to_stderr():
        verdict = Verdict.of([_verify_or_explain(model, write_pins) for model in models])
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(verdict)) + b"\n")
    else:
        print_report(new_console(), verdict)
    return _EXIT_CODES[verdict.status]


def _verify_or_explain(model: ModelConfig, write_pins: bool) -> ModelVerdict:
    try:
        return _verify(model, write_pins)
    except SetupError as error:
        print(f"Error: {visible(str(error))}", file=sys.stderr)
        return ModelVerdict(model.name, model.model, str(error))


def _verify(model: ModelConfig, write_pins: bool) -> ModelVerdict:
    prompter = Prompter(model, serving=bool(model.backends))
    pins_to_write = model.pins if write_pins else None
    first_pins = pins_to_write is not None and not Path(pins_to_write).exists()
    findings = verify_files(prompter, replace(model, pins=None) if first_pins else model)
    if failures(findings):
        reason = "the files must pass first"
        replicas = [ReplicaVerdict(n, b.type, b.url, "not checked", reason) for n, b in model.named_backends()]
    else:
        replicas = asyncio.run(_verify_replicas(model, prompter))
    verdict = ModelVerdict(model.name, model.model, None, findings, replicas)
    if pins_to_write is None:
        return verdict
    if failures(verdict.all_findings()):
        print(f"No pins were written for {visible(model.name)}: they would record a fault.", file=sys.stderr)
        return verdict
    written = write_pins_file(prompter, pins_to_write)
    return replace(verdict, findings=verify_files(prompter, model), pins_written=written)


async def _verify_replicas(model: ModelConfig, prompter: Prompter) -> list[ReplicaVerdict]:
    metrics = Metrics()

    async def verify(name: str, backend: BackendConfig) -> list[ReplicaVerdict]:
        try:
            require_installed(backend.type)
        except SetupError as error:
            return [ReplicaVerdict(name, backend.type, backend.url, "down", str(error))]
        group = ReplicaGroup(name, backend, model, prompter, metrics.of(model.name, name), 1, lambda: None)
        try:
            await group.first_verdicts()
            found = [
                ReplicaVerdict(name, backend.type, r.config.url, r.state, r.problem, r.findings) for r in group.replicas
            ]
        finally:
            await group.close()
        return found or [ReplicaVerdict(name, backend.type, backend.url, "down", "its name has no address")]

    groups = await asyncio.gather(*(verify(name, backend) for name, backend in model.named_backends()))
    return [replica for group in groups for replica in group]


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Engines print from native code and from child processes, where `sys.stdout` has no say."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
