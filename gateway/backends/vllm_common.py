"""What vLLM's two forms, in process and `vllm serve`, have in common."""

from typing import Any, Literal

from gateway.backends.base import BackendError, Refusal
from gateway.grammar.schemas import regex_of
from gateway.types.generation import Generation, Sampling

_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES, "seed", "logit_bias", "logprobs")
SUPPORTED = ("prompt_logprobs", "regex", "choice", "grammar", "min_tokens", "ignore_eos", "cache_salt")
# On a GPU the worker raises beyond these, which ends the engine, and nothing before it checks them.
# Newer releases refuse more stop ids in any request.
_MAX_BIASES = 1024
_MAX_STOP_IDS = 128 - 16  # it adds the end tokens of its own files, which a server does not show


def beyond_limits(sampling: Sampling) -> Refusal | None:
    if len(sampling.logit_bias or ()) > _MAX_BIASES:
        return Refusal("logit_bias", f"vLLM takes at most {_MAX_BIASES} biases")
    if sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_STOP_IDS:
        return Refusal("stop_token_ids", f"beside `min_tokens`, vLLM takes at most {_MAX_STOP_IDS} stop ids")
    return None


def sampling_arguments(generation: Generation) -> dict[str, Any]:
    """All values, always: vLLM would take 16 for max_tokens and the rest from generation_config.json."""
    sampling = generation.sampling
    stop_ids = list(sampling.stop_ids(generation.stop_ids))
    if len(stop_ids) > _MAX_STOP_IDS and not sampling.min_tokens:  # the gateway itself ends the reply at the others
        stop_ids = sorted(stop_ids, key=lambda id_: id_ not in generation.stop_ids)[:_MAX_STOP_IDS]
    return {name: getattr(sampling, name) for name in _SAME_NAMES} | {
        "max_tokens": generation.max_tokens,
        "min_tokens": min(sampling.min_tokens, generation.max_tokens),
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": stop_ids,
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
