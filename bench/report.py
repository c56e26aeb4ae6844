"""A benchmark's result: tables and targets for people, and the same figures for programs."""

import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import rich.box
import rich.console
import rich.table
from msgspec import Struct


class Table(Struct, frozen=True):
    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        rule = ["---", *["---:"] * (len(self.columns) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (self.columns, rule, *self.rows)]
        return "\n".join([f"### {self.title}", "", *lines, ""])

    def terminal(self) -> rich.table.Table:
        table = rich.table.Table(title=self.title, title_justify="left", box=rich.box.SIMPLE_HEAD)
        for at, name in enumerate(self.columns):
            table.add_column(name, justify="right" if at else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*row)
        return table


class Target(Struct, frozen=True):
    name: str
    measured: float
    side: Literal["at least", "at most"]
    bound: float

    @property
    def is_met(self) -> bool:
        return self.measured >= self.bound if self.side == "at least" else self.measured <= self.bound

    def row(self) -> list[str]:
        measured = f"{self.measured:#.4g}" if abs(self.measured) < 2 else figure(self.measured)
        return [self.name, measured, f"{self.side} {self.bound:g}", "met" if self.is_met else "MISSED"]


class Report(Struct, frozen=True):
    tables: list[Table]
    targets: list[Target]
    figures: dict[str, Any]

    def publish(self, folder: Path, name: str) -> None:
        tables = list(self.tables)
        if self.targets:
            tables.append(Table("Targets", ["", "Measured", "Target", ""], [each.row() for each in self.targets]))
        console = rich.console.Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)
        for table in tables:
            console.print(table.terminal())
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.md").write_text("\n".join([*(table.markdown() for table in tables), f"{machine()}\n"]))
        content = {"machine": machine(), "figures": self.figures, "targets": self.targets}
        (folder / f"{name}.json").write_bytes(msgspec.json.format(msgspec.json.encode(content)))
        console.print(f"{machine()}\nWritten to {folder / name}.md and .json")


def figure(value: float) -> str:
    """Three digits, which is already more than repeats from run to run."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def percentile(values: Iterable[float], rank: float) -> float:
    ordered = sorted(values)
    return ordered[min(len(ordered) - 1, int(len(ordered) * rank / 100))]


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
