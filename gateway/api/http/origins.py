"""Without keys, nothing else stands between a web page and a gateway that its visitor's browser can reach."""

import ipaddress
import re
from collections.abc import Mapping

from gateway.config.schema import ServerConfig
from gateway.types.errors import ApiError


def listed_origins(config: ServerConfig) -> list[str]:
    return [origin.lower().removesuffix("/") for origin in config.cors_origins]


def refuse_other_sites(headers: Mapping[bytes, bytes], config: ServerConfig) -> None:
    """CORS only hides the reply: a plain POST is still sent. And a site can point its own name at 127.0.0.1."""
    host, origin = (headers.get(name, b"").decode("latin-1").lower() for name in (b"host", b"origin"))
    listed = listed_origins(config)
    if "*" in listed:
        return
    # A proxy may rewrite the host, so the browser's own word counts too.
    is_own = origin.partition("://")[2] == host or headers.get(b"sec-fetch-site") == b"same-origin"
    if origin and not is_own and origin not in listed:
        raise _forbidden("origin_not_allowed", f"origin {origin[:100]}")
    is_listed = any(each.partition("://")[2] == host for each in listed)
    if host and not (_is_local(host) or is_listed) and config.on_loopback:
        raise _forbidden("host_not_allowed", f"host {host[:100]}")


def _is_local(host: str) -> bool:
    """Whether no site on the web can own the name. None has an address for a name, or a name without a dot."""
    name = re.sub(r":\d*\Z", "", host).strip("[]").removesuffix(".")
    if name == "127.0.0.1" or "." not in name or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _forbidden(code: str, what: str) -> ApiError:
    fix = "Add it to `server.cors_origins`, or give the gateway keys"
    return ApiError(403, code, f"This gateway has no keys, so it does not serve the {what}. {fix}.")
