"""From what the checks found to a replica's state, and to the requests that it may get. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from gateway.config.schema import CheckName, ModelConfig
from gateway.replicas.checks import LiveCheck
from gateway.types.image import ImageProfile
from gateway.verify.live import Result
from gateway.verify.report import Finding, failures, with_accepted

Health = Literal["starting", "ready", "down", "quarantined"]


class Evidence(Struct):
    """All that is known of a replica. Its supervisor writes it, but for `agreement` and `awaits_votes`."""

    results: dict[CheckName, Result] = {}
    agreement: Finding | None = None  # how its scores compare with the other replicas'
    awaits_votes: bool = False  # the comparison could still go against it, so it gets no traffic yet
    owes_vote: bool = True  # it is starting, and its scores may come soon
    outage: str | None = None  # why it is down
    is_verified: bool = False  # since it last started: what gates all requests has passed, and the rest was tried
    verified_at: float = 0  # when that came true


class Status(Struct, frozen=True):
    health: Health = "starting"
    problem: str | None = None
    findings: list[Finding] = []
    grammar_problem: Finding | None = None  # why it gets no request that needs a grammar
    adapters: frozenset[str] = frozenset()  # those that it has proved to have
    image_profile: ImageProfile | None = None  # once it has shown that it takes images
    images_problem: Finding | None = None  # the answer that it gave instead


def status_of(evidence: Evidence, checks: Sequence[LiveCheck], model: ModelConfig, hides_adapters: bool) -> Status:
    if not evidence.results:
        return Status("down" if evidence.outage else "starting", evidence.outage)
    results = {check.name: evidence.results.get(check.name) or _skipped(check) for check in checks}
    found = {name: result.findings for name, result in results.items()}
    if evidence.agreement and "agreement" in evidence.results.keys() & found:
        # Scores from before a restart can keep it out, but cannot vouch for it.
        is_stale = not results["agreement"].is_settled and evidence.agreement.status == "passed"
        found["agreement"] = found["agreement"] if is_stale else [evidence.agreement]
    findings = with_accepted((finding for each in found.values() for finding in each), model.accept)
    health: Health = "ready" if evidence.is_verified and not evidence.awaits_votes else "starting"
    problem = None
    if evidence.outage:
        health, problem = "down", evidence.outage
    elif failed := failures(findings):
        health, problem = "quarantined", f"{failed[0].check}: {failed[0].summary}. {failed[0].cause} {failed[0].fix}"
    proof = results.get("adapters", Result([]))
    adapters = proof.adapters
    if "adapters" in model.accept:
        adapters |= {adapter.name for adapter in model.adapters} if hides_adapters else proof.inert_adapters
    images = results.get("images")
    return Status(
        health,
        problem,
        findings,
        None if "grammar" in model.accept else _doubt(results, "grammar"),
        adapters,
        images.image_profile if images else None,
        images.findings[0] if images and images.findings[0].status == "warning" else None,
    )


def _skipped(check: LiveCheck) -> Result:
    why = "the tokenizer must be right first" if check.gates == "all requests" else "the other checks must pass first"
    return Result([Finding(check.name, "not checked", why)], is_settled=False)


def _doubt(results: Mapping[CheckName, Result], name: CheckName) -> Finding | None:
    result = results.get(name)
    return result.findings[0] if result and (result.findings[0].status == "warning" or not result.is_settled) else None
