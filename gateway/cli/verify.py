"""`gateway verify`: checks each model's files, then its live replicas."""

import json
import sys
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gateway.cli.report import print_report
from gateway.cli.terminal import engines_kept_quiet, new_console, visible
from gateway.cli.verdict import ModelVerdict, ReplicaVerdict, Verdict
from gateway.config.schema import ModelConfig
from gateway.model.adapter import read_adapters
from gateway.prompt.load import load_tokenizer
from gateway.types.errors import SetupError
from gateway.verify.conversion import would_pin_a_guess
from gateway.verify.files import verify_files
from gateway.verify.pins import is_unwritten
from gateway.verify.pins import write_pins as write_pins_file
from gateway.verify.report import failures

_EXIT_CODES = {"passed": 0, "failed": 1, "could not run": 2}


def run_verify(models: Sequence[ModelConfig], *, as_json: bool, write_pins: bool) -> int:
    if write_pins and not any(model.pins for model in models):
        raise SetupError("--write-pins needs a file to write: set the model's `pins`, or give --pins FILE")
    own = [model for model in models if not model.upstream]
    if hosted := ", ".join(visible(model.name) for model in models if model.upstream):
        print(f"Not checked, since a hosted model does not show its tokens: {hosted}.", file=sys.stderr)
    if not own:
        return _EXIT_CODES["could not run"]
    with engines_kept_quiet():
        verdict = Verdict.of([_verify_or_explain(model, write_pins) for model in own])
    if as_json:
        print(json.dumps(msgspec.json.decode(msgspec.json.encode(verdict)), indent=2))  # ASCII is safe on a terminal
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
    tokenizer = load_tokenizer(model, serving=bool(model.backends))
    read_adapters(model, tokenizer.files)
    pins_to_write = model.pins if write_pins else None
    first_pins = pins_to_write is not None and is_unwritten(pins_to_write)
    findings = verify_files(tokenizer, replace(model, pins=None) if first_pins else model)
    if failures(findings) or not model.backends:
        reason = "the files must pass first"
        replicas = [ReplicaVerdict(n, b.type, b.url, "not checked", reason) for n, b in model.named_backends()]
    else:
        from gateway.cli.replicas import verify_replicas  # slow to import, and a check of files does not need it

        replicas = verify_replicas(model, tokenizer)
    backends = dict(model.named_backends())
    replicas = [replace(each, provenance=tokenizer.provenance(model, backends[each.name])) for each in replicas]
    verdict = ModelVerdict(model.name, model.model, None, findings, replicas)
    if pins_to_write is None:
        return verdict
    if failures(verdict.all_findings()):
        print(f"No pins were written for {visible(model.name)}: they would record a fault.", file=sys.stderr)
        return verdict
    if would_pin_a_guess(tokenizer, verdict.all_findings()):
        print(f"No pins were written for {visible(model.name)}: nothing proves its `split_pattern`.", file=sys.stderr)
        return verdict
    written = write_pins_file(tokenizer, pins_to_write)
    return replace(verdict, findings=verify_files(tokenizer, model), pins_written=written)
