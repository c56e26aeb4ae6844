"""/v1/key"""

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Json
from gateway.fleet.fleet import Fleet

_SHOWN = ("name", "expires", "priority", "max_concurrency")


async def get_key(fleet: Fleet, _: Exchange, caller: Caller) -> Json:
    """What is not limited is null. On a gateway without keys, that is everything."""
    key = caller.key
    about = {"object": "key", **{name: getattr(key, name, None) for name in _SHOWN}}
    return about | {"models": fleet.names.allowed(key), **await caller.standing()}
