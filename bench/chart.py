"""The comparison as a picture: CPU above and added latency below, a column for each workload."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.compare import Cost
from bench.report import figure, machine
from bench.workloads import WORKLOADS

_LABELS = {"gateway": "Verbatim Gateway", "litellm": "LiteLLM", "smg": "smg*", "vllm-router": "vllm-router*"}
_OURS, _THEIRS = "#1f6feb", "#a8b1bb"


def draw(costs: dict[str, dict[str, Cost]], path: Path) -> None:
    picture = Figure(figsize=(1.5 + 3.4 * len(costs), 4.8), layout="constrained")
    grid = picture.subplots(2, len(costs), sharey=True, squeeze=False)
    for (key, by_name), above, below in zip(costs.items(), *grid, strict=True):
        workload = WORKLOADS[key]
        above.set_title(workload.title.capitalize(), loc="left", fontweight="bold", fontsize=11)
        cpu = {name: (cost.cpu_us, figure(cost.cpu_us)) for name, cost in by_name.items()}
        _bars(above, cpu, f"CPU, µs a {workload.unit}")
        latency = {
            name: (cost.added_p50_ms, f"{figure(cost.added_p50_ms)} ({figure(cost.added_p99_ms)})")
            for name, cost in by_name.items()
        }
        timed = "token" if workload.behaviour.token_seconds else "request"
        _bars(below, latency, f"Added latency of a {timed}, ms: p50 (p99)")
    grid[0][0].invert_yaxis()
    note = f"Shorter is better.  *Written in Rust, and does not tokenize.\n{machine()}"
    picture.supxlabel(note, fontsize=8, color="#57606a")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.savefig(path, dpi=130)


def _bars(axes: Axes, values: dict[str, tuple[float, str]], caption: str) -> None:
    lengths = [max(0, value) for value, _ in values.values()]
    colours = [_OURS if name == "gateway" else _THEIRS for name in values]
    bars = axes.barh([_LABELS[name] for name in values], lengths, height=0.65, color=colours)
    axes.bar_label(bars, [label for _, label in values.values()], padding=4, fontsize=9)
    axes.set_xlim(0, 1.6 * max(lengths) or 1)
    axes.set_xlabel(caption, loc="left", fontsize=9)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
