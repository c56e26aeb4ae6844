"""Scores the gateway's loop detector, and vLLM's, on the labelled generations."""

import json
import subprocess
from collections.abc import Mapping
from operator import truediv
from pathlib import Path

from msgspec import Struct

from bench.loops.corpus import FOLDER, HELD_OUT, KINDS, MODELS, TUNING, Generation, generations, loop_kinds
from bench.process import BenchError
from bench.report import Report, Table, Target, progress
from gateway.config.schema import ModelConfig
from gateway.output.loops import LoopDetector, ends_in_loop
from gateway.prompt.load import load_tokenizer

Stops = Mapping[str, int | None]  # by generation: after how many tokens a detector flags it, if it does


class Score(Struct, frozen=True):
    cut_loops: dict[str, int]  # by kind
    missed: dict[str, list[str]]
    honest: int
    false_alarms: list[str]
    saved_of_loops: float  # share of the loops' tokens
    saved_of_all: float  # the same tokens, as a share of all

    @classmethod
    def of(cls, part: list[Generation], stops: Stops) -> "Score":
        kinds = loop_kinds(*TUNING, HELD_OUT)
        loops = [each for each in part if each.name in kinds]
        saved = sum(len(each.ids) - (stops[each.name] or len(each.ids)) for each in loops)
        cut = {kind: [each.name for each in loops if each.was_cut and kinds[each.name] == kind] for kind in KINDS}
        return cls(
            {kind: len(names) for kind, names in cut.items()},
            {kind: [name for name in names if not stops[name]] for kind, names in cut.items()},
            len(part) - len(loops),
            [each.name for each in part if each.name not in kinds and stops[each.name]],
            saved / sum(len(each.ids) for each in loops),
            saved / sum(len(each.ids) for each in part),
        )

    def found(self, *kinds: str) -> tuple[int, int]:
        """How many cut loops of these kinds were flagged, and of how many."""
        total = sum(self.cut_loops[kind] for kind in kinds)
        return total - sum(len(self.missed[kind]) for kind in kinds), total

    def row(self) -> list[str]:
        found = ["{} of {}".format(*self.found(*kinds)) for kinds in (KINDS, *zip(KINDS))]
        alarms = f"{len(self.false_alarms)} of {self.honest}"
        return [*found, alarms, f"{self.saved_of_loops:.0%}", f"{self.saved_of_all:.0%}"]


def gateway_stops(corpus: list[Generation]) -> dict[str, Stops]:
    """`looping` is also asked of replies that ended by themselves, as if they had been cut at their last token."""
    bytes_of = {
        name: load_tokenizer(ModelConfig(name=name, model=model, backends=()), serving=False).vocabulary.bytes_of
        for name, model in MODELS.items()
    }
    written = {each.name: each.ids if each.was_cut else each.ids[:-1] for each in corpus}
    return {
        "looping": {
            each.name: len(each.ids) if ends_in_loop(written[each.name], bytes_of[each.model]) else None
            for each in corpus
        },
        "stop_loops": {each.name: LoopDetector(bytes_of[each.model]).feed(written[each.name]) for each in corpus},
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
    tuning, held_out = generations(*TUNING), generations(HELD_OUT)
    corpus = tuning + held_out
    parts = {"Tuning": tuning, "Held out": held_out}
    parts |= {f"Held out, {model}": [each for each in held_out if each.model == model] for model in MODELS}
    detectors = gateway_stops(corpus) | (_vllm_stops(vllm_python) if vllm_python else {})
    columns = [
        "",
        "Cut loops found",
        *map(str.title, KINDS),
        "False alarms",
        "Saved of loops' tokens",
        "Saved of all tokens",
    ]
    tables, scores = [], {}
    for title, part in parts.items():
        scores[title] = {name: Score.of(part, stops) for name, stops in detectors.items()}
        rows = [[name, *score.row()] for name, score in scores[title].items()]
        tables.append(Table(f"{title}: {len(part)} generations, model-labelled", columns, rows))
    named, stopped = scores["Held out"]["looping"], scores["Held out"]["stop_loops"]
    targets = [
        Target("Held out: share of cut loops that are named", truediv(*named.found(*KINDS)), "at least", 0.95),
        Target("Held out: false alarms", len({*named.false_alarms, *stopped.false_alarms}), "at most", 0),
    ]
    return Report(tables, targets, scores)
