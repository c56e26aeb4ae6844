"""What can be told about this machine's GPUs before an engine is loaded."""

import os
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from gateway.backends import DEFAULT_KIND, backend_class
from gateway.config.schema import Config
from gateway.types.errors import SetupError

_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def has_gpu() -> bool:
    """Whether the machine has one that was not hidden on purpose."""
    return _NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def fastest_kind() -> str:
    return "vllm" if has_gpu() and find_spec("vllm") else DEFAULT_KIND


def require_room_on_gpus(config: Config) -> None:
    claims: dict[object, dict[str, float]] = defaultdict(dict)
    for model in config.models:
        for name, backend in model.named_backends():
            for gpu, share in backend_class(backend.type).gpu_shares(backend).items():
                claims[gpu][f"{name} of {model.name}"] = share
    for gpu, shares in claims.items():
        if len(shares) > 1 and round(sum(shares.values()), 6) > 1:
            takers = " and ".join(f"{name} takes {share:.0%}" for name, share in shares.items())
            fix = "Give each its own `devices`, or a lower `gpu_memory_utilization` in `engine_args`"
            raise SetupError(f"these backends do not fit on GPU {gpu} together: {takers}. {fix}")
