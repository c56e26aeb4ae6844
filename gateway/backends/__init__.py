"""The interface to an engine, and one file for each engine."""

from importlib import import_module
from importlib.util import find_spec

from gateway.backends.base import Backend, BackendContext
from gateway.config.schema import BackendType
from gateway.errors import SetupError

# type: module, class, and the extra that installs the library of the same name as the type
_BACKENDS: dict[BackendType, tuple[str, str, str | None]] = {
    "vllm": ("vllm", "VllmBackend", "vllm"),
    "transformers": ("transformers", "TransformersBackend", "local"),
    "ctranslate2": ("ctranslate2", "CTranslate2Backend", "ctranslate2"),
    "tgi": ("tgi", "TgiBackend", None),
    "vllm-http": ("vllm_http", "VllmHttpBackend", None),
    "llamacpp": ("llamacpp", "LlamaCppBackend", None),
}


def require_installed(kind: BackendType) -> None:
    extra = _BACKENDS[kind][2]
    if extra and find_spec(kind) is None:
        raise SetupError(f"The {kind} backend needs the `{extra}` extra. In the checkout: pip install '.[{extra}]'")


def create_backend(context: BackendContext) -> Backend:
    module, name, _ = _BACKENDS[context.config.type]
    backend: Backend = getattr(import_module(f"gateway.backends.{module}"), name)(context)
    return backend
