"""What vLLM's two forms, in process and `vllm serve`, have in common."""

from typing import Any, Literal

from gateway.backends.base import BackendError
from gateway.grammar.schemas import regex_of
from gateway.types.generation import Generation, Sampling

_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES, "seed", "logit_bias", "logprobs")
SUPPORTED = ("prompt_logprobs", "regex", "choice", "grammar", "min_tokens", "ignore_eos", "cache_salt")


def sampling_arguments(generation: Generation) -> dict[str, Any]:
    """All values, always: vLLM would take 16 for max_tokens and the rest from generation_config.json."""
    sampling = generation.sampling
    return {name: getattr(sampling, name) for name in _SAME_NAMES} | {
        "max_tokens": generation.max_tokens,
        "min_tokens": min(sampling.min_tokens, generation.max_tokens),
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": list(sampling.stop_ids(generation.stop_ids)),
    }


def text_constraint(sampling: Sampling) -> dict[str, Any]:
    """The `structured_outputs` for a constraint other than a schema, or nothing."""
    if sampling.grammar:
        return {"grammar": sampling.grammar}
    return {"regex": regex} if (regex := regex_of(sampling)) else {}


def finish_of(reason: str) -> Literal["stop", "length"]:
    if reason == "stop":
        return "stop"
    if reason in ("length", "repetition"):
        return "length"
    raise BackendError("vLLM gave up on the generation", reason)
