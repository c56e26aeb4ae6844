"""Finds which of a model's LoRA adapters a replica really has."""

from contextlib import aclosing

from msgspec.structs import replace

from gateway.backends.base import Backend, BackendError
from gateway.output.validation import DeltaValidator
from gateway.prompt.prompter import Prompter
from gateway.types.generation import Sampling
from gateway.verify.agreement import TOLERANCE, divergence
from gateway.verify.live import Result, Subject
from gateway.verify.report import Finding
from gateway.verify.weights import probe_generation

# Prompts with many plausible continuations, where an adapter changes the logprobs most.
TEXTS = (
    "The answer is",
    "def solve(",
    "Dear customer,\n\nwe",
    "SELECT name FROM",
    "Once upon a time, a",
    "Q: Why?\nA:",
)
_SAMPLING = Sampling(temperature=0, logprobs=5)


async def check_adapters(replica: Subject, prompter: Prompter) -> Result:
    backend, engine, wanted = replica.backend, replica.engine, [adapter.name for adapter in replica.model.adapters]
    if backend.hides_adapters:
        base = await _top_logprobs(backend, prompter, None)
        present = [
            name for name in wanted if divergence(base, await _top_logprobs(backend, prompter, name)) > TOLERANCE
        ]
        reason = "with that name it gives the base model's logprobs"
    else:
        present, reason = [name for name in wanted if name in engine.adapters], "it has not loaded that"
    finding = Finding("adapters", "passed", f"it has {', '.join(present)}")
    if missing := [name for name in wanted if name not in present]:
        summary = "; ".join(f"{name}: {engine.adapter_errors.get(name, reason)}" for name in missing)
        cause = "The replica lacks an adapter, so it gets no request for it."
        finding = Finding("adapters", "warning", summary, cause=cause, fix=backend.adapter_fix)
    return Result([finding], adapters=frozenset(present))


async def _top_logprobs(backend: Backend, prompter: Prompter, adapter: str | None) -> list[float]:
    """The top logprobs after each text. They are compared by rank, since rounding may swap two close tokens."""
    logprobs: list[float] = []
    for text in TEXTS:
        generation = replace(
            probe_generation(backend, prompter, prompter.from_text(text), 1, _SAMPLING), adapter=adapter
        )
        async with aclosing(backend.generate(generation)) as deltas:
            delta = await anext(deltas)
        DeltaValidator(prompter, generation).validate(delta)
        if not delta.logprobs:
            raise BackendError("the reply has no token")
        logprobs += sorted((logprob for _, logprob in delta.logprobs[0].top), reverse=True)[: _SAMPLING.logprobs]
    return logprobs
