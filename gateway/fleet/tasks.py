"""A name has one task, and a request must come by that task's route."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from gateway.config.schema import AliasConfig, ModelConfig
from gateway.fleet.hosted import HostedModel
from gateway.fleet.served import ServedModel
from gateway.types.errors import ApiError, SetupError
from gateway.types.pooling import Task

M = TypeVar("M", bound=ServedModel | HostedModel)
_USES = {
    "generate": "generates text. Use /v1/chat/completions",
    "embed": "makes embeddings. Use /v1/embeddings",
    "rerank": "scores documents. Use /v1/rerank",
}


def for_task(model: ServedModel | HostedModel, kind: type[M], task: Task, name: str) -> M:
    if not isinstance(model, kind) or model.task != task:
        raise ApiError(400, "wrong_route", f"The model `{name}` {_USES[model.task]}.", param="model")
    return model


def require_alike_targets(
    aliases: Sequence[AliasConfig], tasks: Mapping[str, Task], configs: Sequence[ModelConfig]
) -> None:
    """An alias's models must have one task. Embedders must give the same vectors, or searches would silently fail."""
    by_name = {name: config for config in configs for name in config.served_names}
    for alias in aliases:
        first, *others = (by_name[name] for name in (*alias.sides, *alias.fallbacks))
        for other in others:
            both = f"the alias {alias.name} leads to {first.name} and to {other.name}"
            if tasks[first.name] != tasks[other.name]:
                raise SetupError(f"{both}, whose tasks are {tasks[first.name]} and {tasks[other.name]}")
            if tasks[first.name] == "embed" and _vector_settings(first, alias) != _vector_settings(other, alias):
                keys = "`model`, `revision`, `prefixes`, `defaults.input_type` and `defaults.dimensions`"
                raise SetupError(f"{both}, whose vectors cannot be compared. Give them the same {keys}")


def _vector_settings(model: ModelConfig, alias: AliasConfig) -> tuple[object, ...]:
    """What decides the vector of a text that is sent through the alias."""
    layers = [layer for layer in (alias.defaults, model.defaults) if layer]
    input_type = next((layer.input_type for layer in layers if layer.input_type), None)
    dimensions = next((layer.dimensions for layer in layers if layer.dimensions), None)
    source = model.upstream.model if model.upstream else model.model
    return source, model.revision, model.prefixes, input_type, dimensions
