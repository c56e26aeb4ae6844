"""What vLLM's two forms, in process and `vllm serve`, have in common."""

from typing import Any, Literal

from gateway.backends.base import BackendError, Generation


def sampling_arguments(generation: Generation) -> dict[str, Any]:
    """All values, always: vLLM would take 16 for max_tokens and the rest from generation_config.json."""
    sampling = generation.sampling
    return {
        "max_tokens": generation.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": sampling.seed,
        "logit_bias": sampling.logit_bias,
        "logprobs": sampling.logprobs,
        "stop_token_ids": list(generation.stop_ids),
    }


def finish_of(reason: str) -> Literal["stop", "length"]:
    if reason == "stop":
        return "stop"
    if reason in ("length", "repetition"):
        return "length"
    raise BackendError("vLLM gave up on the generation", reason)
