"""/v1/models"""

import time

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Json
from gateway.api.openai.model_settings import settings_of
from gateway.fleet.fleet import Fleet

_STARTED = int(time.time())


async def list_models(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    if fleet.names.is_starting:  # an empty list would say that the key may use no model
        raise fleet.names.not_found("", caller.key)
    return {"object": "list", "data": [_card(fleet, name, exchange, caller) for name in fleet.names.listed(caller.key)]}


async def get_model(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    name = exchange.scope["path_params"]["name"].removeprefix("/")
    fleet.names.resolve(name, caller.key)
    return _card(fleet, name, exchange, caller)


def _card(fleet: Fleet, name: str, exchange: Exchange, caller: Caller) -> Json:
    targets = fleet.names.targets(name, caller.key)
    models = [fleet.hosted.get(each.model) or fleet.model_of(each) for each in targets]
    length = min(filter(None, (model.context_length for model in models)), default=None)
    about = {"id": name, "object": "model", "created": _STARTED, "owned_by": "verbatim-gateway"}
    about |= {"max_model_len": length, "task": models[0].task, "max_body_bytes": exchange.config.max_body_bytes}
    return about | settings_of(targets, models)
