"""Judges a model's replicas once, through the supervisors that watch them while they serve."""

import asyncio

from gateway.backends import require_installed
from gateway.cli.verdict import ReplicaVerdict
from gateway.config.schema import ModelConfig
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.replicas.agreement import Agreement
from gateway.replicas.group import ReplicaGroup
from gateway.telemetry.metrics import Metrics
from gateway.types.errors import SetupError


def verify_replicas(model: ModelConfig, tokenizer: ModelTokenizer) -> list[ReplicaVerdict]:
    return asyncio.run(_first_verdicts(model, tokenizer))


async def _first_verdicts(model: ModelConfig, tokenizer: ModelTokenizer) -> list[ReplicaVerdict]:
    metrics, groups, problems = Metrics(), {}, {}
    for name, backend in model.named_backends():
        try:
            require_installed(backend.type)
            groups[name] = ReplicaGroup(name, model, tokenizer, metrics, 1, lambda: None)
        except SetupError as error:
            problems[name] = str(error)
    try:
        await asyncio.gather(*(group.first_verdicts(patient=True) for group in groups.values()))
        Agreement().review([r for group in groups.values() for r in group.replicas], required=model.require_agreement)
        verdicts = []
        for name, backend in model.named_backends():
            replicas = groups[name].replicas if name in groups else []
            found = [
                ReplicaVerdict(name, backend.type, r.config.url, r.status.health, r.status.problem, r.status.findings)
                for r in replicas
            ]
            problem = problems.get(name, "its name has no address")
            verdicts += found or [ReplicaVerdict(name, backend.type, backend.url, "down", problem)]
        return verdicts
    finally:
        await asyncio.gather(*(group.close() for group in groups.values()))
