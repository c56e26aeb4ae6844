"""The interface to an engine, the table of kinds, and one file for each engine."""

from importlib import import_module

from gateway.backends.base import Backend, BackendContext
from gateway.config.schema import ModelConfig
from gateway.model.files import ModelFiles
from gateway.types.errors import SetupError, require_extra

# A backend's `type` in the configuration, and its class. A module is imported only when it is used.
KINDS = {
    "vllm": "vllm.VllmBackend",
    "transformers": "transformers.TransformersBackend",
    "ctranslate2": "ctranslate2.CTranslate2Backend",
    "tgi": "tgi.TgiBackend",
    "vllm-http": "vllm_http.VllmHttpBackend",
    "sglang": "sglang.SglangBackend",
    "llamacpp": "llamacpp.LlamaCppBackend",
}
DEFAULT_KIND = "transformers"


def backend_class(kind: str) -> type[Backend]:
    module, name = KINDS[kind].split(".")
    found: type[Backend] = getattr(import_module(f"gateway.backends.{module}"), name)
    return found


def create_backend(context: BackendContext) -> Backend:
    return backend_class(context.config.type)(context)


def require_installed(kind: str) -> None:
    if extra := backend_class(kind).extra:
        require_extra(f"The {kind} backend", *extra)


def require_able(model: ModelConfig, files: ModelFiles) -> None:
    for name, backend in model.named_backends():
        if problem := backend_class(backend.type).model_problem(files):
            raise SetupError(f"the backend {name} cannot serve this model: {problem}")
