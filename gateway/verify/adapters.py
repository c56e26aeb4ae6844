"""Finds which of a model's LoRA adapters a replica really has."""

from contextlib import aclosing
from itertools import chain

from msgspec.structs import replace

from gateway.backends.base import Backend, BackendError, BusyError, RejectedError, StalledError, UnreachableError
from gateway.output.validation import DeltaValidator
from gateway.prompt.prompter import Prompter
from gateway.types.generation import Generation, Sampling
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
_SAME = 1e-5  # but for rounding in float32
_BEYOND_NOISE = 4  # times the difference between two runs of the same probes
_Logprobs = list[list[float]]  # for each text


async def check_adapters(replica: Subject, prompter: Prompter) -> Result:
    """An engine's list is no proof: vLLM loads and lists an adapter whose weights match none of the model's modules."""
    backend, engine, earlier = replica.backend, replica.engine, replica.earlier
    wanted = [adapter.name for adapter in replica.model.adapters]
    listed = [name for name in wanted if backend.hides_adapters or name in engine.adapters]
    problems = {
        name: engine.adapter_errors.get(name, "it has not loaded that") for name in wanted if name not in listed
    }
    inert = set()
    try:
        base = await _logprobs(backend, prompter, None) if listed else []
    except RejectedError:
        if backend.hides_adapters:
            raise
        base, listed = [], []  # it gives no logprobs, so its list is all there is
    for name in listed:
        try:
            has_effect = await _has_effect(backend, prompter, name, base)
        except (BusyError, StalledError, UnreachableError):
            raise
        except BackendError as error:  # one bad adapter must not keep the others from being proved
            if name not in earlier.adapters:
                problems[name] = f"its probe failed: {error}"
            continue
        if has_effect is None:
            has_effect = name in earlier.adapters if backend.hides_adapters else name not in earlier.inert_adapters
        if not has_effect:
            problems[name] = "with that name it gives the base model's logprobs"
            inert.add(name)
    present = [name for name in wanted if name not in problems]
    finding = Finding("adapters", "passed", f"it has {', '.join(present)}")
    if problems:
        summary = "; ".join(f"{name}: {problems[name]}" for name in wanted if name in problems)
        cause, fix = "The replica lacks an adapter, so it gets no request for it.", backend.adapter_fix
        if inert and not backend.hides_adapters:
            cause = "The replica has loaded an adapter that changes nothing, so it gets no request for it."
            fix = "Check that the names of its weights match this model's modules, and that it was trained."
        finding = Finding("adapters", "warning", summary, cause=cause, fix=fix)
    return Result([finding], adapters=frozenset(present), inert_adapters=frozenset(inert))


async def _has_effect(backend: Backend, prompter: Prompter, adapter: str, base: _Logprobs) -> bool | None:
    """None if it cannot be told from noise: a busy engine's logprobs vary with what else is in the batch."""
    tuned = await _logprobs(backend, prompter, adapter)
    if (effect := _difference(base, tuned)) > TOLERANCE:
        return True
    again = await _logprobs(backend, prompter, None)
    same = [min(divergence(a, b), divergence(a, c)) <= _SAME for a, b, c in zip(tuned, base, again, strict=True)]
    if 2 * sum(same) >= len(same):
        return False
    # A real effect repeats. A burst of load may have met only the adapter's probes.
    noise = max(_difference(base, again), _difference(tuned, await _logprobs(backend, prompter, adapter)))
    return True if effect > _BEYOND_NOISE * noise and not any(same) else None


def _difference(first: _Logprobs, second: _Logprobs) -> float:
    return divergence([*chain(*first)], [*chain(*second)])


async def _logprobs(backend: Backend, prompter: Prompter, adapter: str | None) -> _Logprobs:
    """Those after each text. From an engine that gives a reply none, those of the text itself."""
    generations = (probe_generation(backend, prompter, prompter.from_text(text), 1, _SAMPLING) for text in TEXTS)
    if backend.refusal(_SAMPLING):
        scoring = Sampling(temperature=0, prompt_logprobs=0)
        return [await backend.score(replace(each, adapter=adapter, sampling=scoring)) for each in generations]
    return [await _top_logprobs(backend, prompter, replace(each, adapter=adapter)) for each in generations]


async def _top_logprobs(backend: Backend, prompter: Prompter, generation: Generation) -> list[float]:
    """By rank, since rounding may swap two close tokens."""
    validator = DeltaValidator(prompter, generation)
    async with aclosing(backend.generate(generation)) as deltas:
        async for delta in deltas:
            validator.validate(delta)
            if delta.logprobs:
                return sorted((logprob for _, logprob in delta.logprobs[0].top), reverse=True)[: _SAMPLING.logprobs]
    raise BackendError("the reply has no token")
