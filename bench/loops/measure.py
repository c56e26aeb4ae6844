"""Scores the gateway's loop detector, and vLLM's, on the labelled generations."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from bench.loops.corpus import FOLDER, Generation, generations, loop_names
from bench.process import BenchError
from bench.report import Report, Table, Target, progress
from bench.text import MODEL
from gateway.config.schema import ModelConfig
from gateway.output.loops import LoopDetector, ends_in_loop
from gateway.prompt.load import load_tokenizer

Stops = Mapping[str, int | None]  # by generation: after how many tokens a detector flags it, if it does


class Score(Struct, frozen=True):
    cut_loops: int
    missed: list[str]
    honest: int
    false_alarms: list[str]
    saved_of_loops: float  # share of the loops' tokens
    saved_of_all: float  # the same tokens, as a share of all

    @classmethod
    def of(cls, part: list[Generation], stops: Stops) -> "Score":
        names = loop_names()
        loops = [each for each in part if each.name in names]
        saved = sum(len(each.ids) - (stops[each.name] or len(each.ids)) for each in loops)
        return cls(
            sum(each.was_cut for each in loops),
            [each.name for each in loops if each.was_cut and not stops[each.name]],
            len(part) - len(loops),
            [each.name for each in part if each.name not in names and stops[each.name]],
            saved / sum(len(each.ids) for each in loops),
            saved / sum(len(each.ids) for each in part),
        )

    @property
    def found(self) -> float:
        return 1 - len(self.missed) / self.cut_loops

    def row(self) -> list[str]:
        found = f"{self.cut_loops - len(self.missed)} of {self.cut_loops} ({self.found:.0%})"
        alarms = f"{len(self.false_alarms)} of {self.honest}"
        return [found, alarms, f"{self.saved_of_loops:.0%}", f"{self.saved_of_all:.0%}"]


def gateway_stops(corpus: list[Generation]) -> dict[str, Stops]:
    """`looping` is also asked of replies that ended by themselves, as if they had been cut at their last token."""
    bytes_of = load_tokenizer(ModelConfig(name=MODEL, model=MODEL, backends=()), serving=False).vocabulary.bytes_of
    written = {each.name: each.ids if each.was_cut else each.ids[:-1] for each in corpus}
    return {
        "looping": {
            each.name: len(each.ids) if ends_in_loop(written[each.name], bytes_of) else None for each in corpus
        },
        "stop_loops": {name: LoopDetector(bytes_of).feed(ids) for name, ids in written.items()},
    }


def _vllm_stops(python: Path) -> dict[str, Stops]:
    progress("Running vLLM's repetition_detection")
    command = [str(python), "-m", "bench.loops.vllm_detection"]
    run = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True)
    if run.returncode:
        raise BenchError(f"vLLM's detector did not run:\n{run.stderr[-2000:]}")
    stops: dict[str, Stops] = json.loads(run.stdout.splitlines()[-1])  # vLLM logs to standard output
    return stops


async def loops(vllm_python: Path | None) -> Report:
    corpus = generations()
    detectors = gateway_stops(corpus) | (_vllm_stops(vllm_python) if vllm_python else {})
    columns = ["", "Cut loops found", "False alarms", "Saved of loops' tokens", "Saved of all tokens"]
    tables, scores = [], {}
    for title, held_out in (("Tuning", False), ("Held out", True)):
        part = [each for each in corpus if each.held_out == held_out]
        scores[title] = {name: Score.of(part, stops) for name, stops in detectors.items()}
        rows = [[name, *score.row()] for name, score in scores[title].items()]
        tables.append(Table(f"{title}: {len(part)} generations of SmolLM2, model-labelled", columns, rows))
    named, stopped = scores["Held out"]["looping"], scores["Held out"]["stop_loops"]
    targets = [
        Target("Held out: share of cut loops that are named", named.found, "at least", 0.95),
        Target("Held out: false alarms", len({*named.false_alarms, *stopped.false_alarms}), "at most", 0),
    ]
    return Report(tables, targets, scores)
