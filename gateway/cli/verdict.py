"""What `gateway verify` found. These are also the shapes of its JSON."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from gateway.types.provenance import Provenance
from gateway.verify.report import Finding, failures

Outcome = Literal["passed", "failed", "could not run"]


class ReplicaVerdict(Struct, frozen=True):
    name: str
    type: str
    url: str | None
    state: Literal["starting", "ready", "down", "quarantined", "not checked"]
    problem: str | None
    findings: list[Finding] = []
    provenance: Provenance | None = None


class ModelVerdict(Struct, frozen=True):
    name: str
    model: str
    problem: str | None = None  # why its files could not be checked
    findings: list[Finding] = []
    replicas: list[ReplicaVerdict] = []
    pins_written: int | None = None

    def all_findings(self) -> Iterator[Finding]:
        yield from self.findings
        for replica in self.replicas:
            yield from replica.findings


class Verdict(Struct, frozen=True):
    status: Outcome
    models: list[ModelVerdict]

    @classmethod
    def of(cls, models: list[ModelVerdict]) -> "Verdict":
        """A failed check takes precedence over checks that could not run."""
        if any(failures(model.all_findings()) for model in models):
            return cls("failed", models)
        incomplete = any(model.problem or any(r.state != "ready" for r in model.replicas) for model in models)
        return cls("could not run" if incomplete else "passed", models)
