"""Asks whether a replica reports cached tokens, for an engine that does so only under a flag."""

from contextlib import aclosing

from gateway.prompt.prompter import Prompter
from gateway.types.generation import Sampling
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding
from gateway.verify.weights import SEQUENCES, probe_generation


async def check_cached_tokens(replica: Subject, prompter: Prompter) -> Result:
    backend = replica.backend
    if not backend.cached_tokens_fix:
        return Result([])
    generation = probe_generation(backend, prompter, prompter.from_text(SEQUENCES[0][0]), 1, Sampling(temperature=0))
    async with aclosing(backend.generate(generation)) as deltas:
        async for delta in deltas:
            if delta.cached_tokens is not None:
                return Result([Finding("cached_tokens", "passed", "the engine reports cached tokens")])
    summary = "the engine does not report cached tokens, so `usage` and the metrics leave them out"
    return Result([Finding("cached_tokens", "warning", summary, fix=backend.cached_tokens_fix)])
