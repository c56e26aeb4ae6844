"""What a backend's configuration means to vLLM in this process: the engine's arguments, and its share of each GPU."""

import math
from pathlib import Path
from typing import Any

from gateway.backends.base import BackendContext
from gateway.config.schema import BackendConfig
from gateway.model.adapter import read_adapters

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # all that `max_lora_rank` may be
_ADAPTERS_IN_A_BATCH = 8  # each takes GPU memory
_DEFAULT_GPU_SHARE = 0.92  # vLLM's, or more in newer releases
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def engine_arguments(context: BackendContext) -> dict[str, Any]:
    config = context.config
    source, revision = context.weights
    arguments: dict[str, Any] = {"model": source, "revision": revision, "disable_log_stats": True}
    arguments["tokenizer_mode"] = "hf"  # for Mistral's repositories vLLM would take a tokenizer with other pieces
    if context.files.config and not config.model:  # in Mistral's own format, some models insist on that tokenizer
        arguments.update(config_format="hf", load_format="hf")
    if context.model.tokenizer:  # the engine's grammar must read ids as we do
        arguments["tokenizer"] = str(context.files.tokenizer_folder)
    if context.files.pooler:
        arguments["runner"] = "pooling"
    if context.model.context_length:
        arguments["max_model_len"] = context.model.context_length
    if config.quantization:
        arguments["quantization"] = config.quantization.removesuffix("-nf4")
    if config.devices:
        stages = config.engine_args.get("pipeline_parallel_size", 1) * config.engine_args.get("data_parallel_size", 1)
        arguments.update(device_ids=list(config.devices), tensor_parallel_size=len(config.devices) // stages)
    if adapters := read_adapters(context.model, context.files):
        largest = max(adapter.rank for adapter in adapters)
        arguments.update(
            enable_lora=True,
            max_lora_rank=next((rank for rank in _LORA_RANKS if rank >= largest), _LORA_RANKS[-1]),
            max_loras=config.engine_args.get("max_loras", min(len(adapters), _ADAPTERS_IN_A_BATCH)),
        )
        arguments["max_cpu_loras"] = max(len(adapters), arguments["max_loras"])  # so that none is read from disk again
    arguments |= config.engine_args
    if devices := arguments.get("device_ids"):
        # The compile cache's key covers this and not the GPUs, so an engine would load code built for another's GPU.
        arguments["additional_config"] = arguments.get("additional_config", {}) | {"devices": devices}
    return arguments


def tunes_embeddings(adapter: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(adapter / "adapter_model.safetensors", "numpy") as weights:
            names = weights.keys()
    except SafetensorError:
        return False  # vLLM will refuse this adapter, and serve the others
    return any(".lora_embedding_" in name or "lm_head.lora_" in name for name in names)


def reserved_shares(config: BackendConfig) -> dict[object, float]:
    given = config.engine_args
    if given.get("kv_cache_memory_bytes") or given.get("distributed_executor_backend") == "ray":
        return {}  # the model's size decides the share, or Ray the GPUs
    try:
        first_gpus = range(math.prod(int(given.get(size, 1)) for size in _PARALLEL_SIZES))
        share = float(given.get("gpu_memory_utilization") or _DEFAULT_GPU_SHARE)
        return dict.fromkeys(given.get("device_ids") or config.devices or first_gpus, share)
    except (TypeError, ValueError):
        return {}  # vLLM names the wrong value
