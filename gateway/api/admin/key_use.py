"""Each key's use, for /admin/status."""

from collections import Counter, defaultdict
from contextlib import suppress

from gateway.access.caller import Caller, Resources
from gateway.access.keys import Keyring
from gateway.api.http.parsing import Json
from gateway.config.schema import KeyConfig
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError

_MAX_KEYS = 100  # each may cost several calls to Redis
_TOTALS = ("requests", "truncations", "prompt_tokens", "completion_tokens")


async def key_use(keyring: Keyring, caller: Caller) -> Json:
    """The keys that have used most tokens since the gateway started."""
    totals = await caller.run(lambda: _totals(caller.shared.metrics))
    keys = {key.name: key for key in keyring.keys.values() if not key.metrics}
    busiest = sorted(keys, key=lambda name: -totals[name]["prompt_tokens"] - totals[name]["completion_tokens"])
    listed = [await _use(keys[name], totals[name], caller.shared) for name in busiest[:_MAX_KEYS]]
    return {"keys": listed, "key_count": len(keys)}


def _totals(metrics: Metrics) -> defaultdict[str, Counter[str]]:
    """From the series, since only those have all workers' requests."""
    totals = defaultdict[str, Counter[str]](Counter)
    for family in metrics.collect():
        if (name := family.name.removeprefix("gateway_key_")) != family.name:
            for sample in family.samples:
                total = f"{sample.labels['kind']}_{name}" if "kind" in sample.labels else name
                totals[sample.labels["key"]][total] += int(sample.value)
    return totals


async def _use(key: KeyConfig, totals: Counter[str], shared: Resources) -> Json:
    limits = None
    with suppress(ApiError):  # the file of quotas has failed, and the rest of the status is needed all the more
        limits = await Caller(key, RequestRecord(""), shared).standing()
    about = {"name": key.name, "admin": key.admin, "expires": key.expires, "has_expired": key.has_expired}
    return about | {name: totals[name] for name in _TOTALS} | {"limits": limits}
