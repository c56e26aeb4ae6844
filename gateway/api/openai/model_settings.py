"""What a model's card says of the requests that it takes, so that a client need not find it out by a refusal."""

from gateway.api.http.parsing import Json
from gateway.fleet.hosted import HostedModel
from gateway.fleet.names import Target
from gateway.fleet.served import ChatModel, ServedModel
from gateway.pipeline.images import most_images
from gateway.pipeline.resolve import first_set
from gateway.types.generation import Sampling


def settings_of(targets: list[Target], models: list[ServedModel | HostedModel]) -> Json:
    """Of a split, the defaults on which its sides agree, and the lowest limits."""
    if models[0].task != "generate":
        return {}
    first, *others = map(_defaults, targets, models)
    limits = list(map(_image_limits, models))
    return {
        "defaults": {name: value for name, value in first.items() if all(each[name] == value for each in others)},
        "images": {name: min(each[name] for each in limits) for name in limits[0]},
    }


def _defaults(target: Target, model: ServedModel | HostedModel) -> Json:
    """None leaves the temperature to a model's host, and the length to the other limits."""
    layers = [target.defaults, model.config.defaults]
    last_resort: list[object] = []
    if isinstance(model, ChatModel):
        last_resort = [model.publisher_defaults if first_set("generation_config", layers) else None, Sampling()]
    return {name: first_set(name, [*layers, *last_resort]) for name in ("temperature", "max_tokens")}


def _image_limits(model: ServedModel | HostedModel) -> dict[str, int]:
    config = model.config.images
    count = most_images(model) if isinstance(model, ChatModel) else config.max_count
    return {"max_count": count, "max_bytes": config.max_bytes, "max_pixels": config.max_pixels}
