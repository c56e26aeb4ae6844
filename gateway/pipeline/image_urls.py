"""Gets the bytes that an image's URL stands for. Engines never see the URL, so they fetch nothing."""

import binascii
import ssl
from collections.abc import Callable
from contextlib import aclosing
from functools import cache
from urllib.parse import unquote

import httpx
from yarl import URL

from gateway.config.schema import ImagesConfig
from gateway.types.errors import ApiError, invalid
from gateway.types.image import ImagePart

_MAX_REDIRECTS = 3
_MAX_URL_CHARACTERS = 8192
_system_trust = cache(ssl.create_default_context)


class TooManyBytesError(Exception):
    pass


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def decode_data_url(part: ImagePart, max_bytes: int) -> bytes:
    """The declared media type is passed over: clients often get it wrong, and the file says what it is."""
    head, _, text = part.url.partition(",")
    if not head.lower().endswith(";base64"):
        raise invalid(part.place, "must have the form data:image/png;base64,DATA", "invalid_image")
    if len(text) > 2 * max_bytes + 4:  # more than base64 with line breaks needs
        raise TooManyBytesError
    try:
        text = "".join(unquote(text).split()).rstrip("=").replace("-", "+").replace("_", "/")
        data = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise invalid(part.place, "is not valid base64", "invalid_image") from None
    if len(data) > max_bytes:
        raise TooManyBytesError
    return data


def allowed_url(text: str, config: ImagesConfig, place: str, base: URL | None = None) -> URL:
    """The request is made of this very object's parts, so no second parser can read another host in it."""
    try:
        url = URL(text[: _MAX_URL_CHARACTERS + 1], encoded=text.isascii() and " " not in text)
        url = base.join(url) if base else url
        is_usable = url.scheme in ("http", "https") and bool(url.raw_host) and "@" not in url.raw_authority
        address = str(url.host_port_subcomponent).lower()
    except ValueError:
        is_usable = False
    if not is_usable or len(text) > _MAX_URL_CHARACTERS:
        problem = "redirects to what is not" if base else "must be a data: URL, or"
        raise invalid(place, f"{problem} an http or https URL with no credentials", "invalid_image_url")
    if {address, f"{address}:{url.port}"}.isdisjoint(host.lower() for host in config.hosts):
        problem = f"{'redirects to' if base else 'is on'} {address[:100]}, which is not in the model's `images.hosts`"
        raise invalid(place, f"{problem}. Send the image as a data: URL", "image_host_not_allowed")
    return url


async def fetch(part: ImagePart, config: ImagesConfig, max_bytes: int, hold: Callable[[int], None]) -> bytes:
    url = allowed_url(part.url, config, part.place)
    try:
        # A transport has no cookies, proxies or redirects of its own.
        async with httpx.AsyncHTTPTransport(verify=_system_trust()) as transport:
            for _ in range(1 + _MAX_REDIRECTS):
                async with aclosing(await transport.handle_async_request(_request_for(url))) as response:
                    if response.status_code == 200:
                        return await _read(response, max_bytes, hold)
                    if not response.has_redirect_location:
                        raise not_fetched(part, f"its host answered {response.status_code}")
                    url = allowed_url(response.headers["location"], config, part.place, base=url)
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        raise not_fetched(part, f"the connection failed ({type(error).__name__})") from None
    raise not_fetched(part, f"it redirects more than {_MAX_REDIRECTS} times")


def not_fetched(part: ImagePart, why: str) -> ApiError:
    return invalid(part.place, f"could not be fetched: {why}", "image_not_fetched")


def _request_for(url: URL) -> httpx.Request:
    address = httpx.URL(scheme=url.scheme, host=url.raw_host, port=url.port, raw_path=url.raw_path_qs.encode())
    return httpx.Request("GET", address, headers={"accept-encoding": "identity", "user-agent": "verbatim-gateway"})


async def _read(response: httpx.Response, max_bytes: int, hold: Callable[[int], None]) -> bytes:
    """Nothing is unpacked, since a small body can unpack to gigabytes."""
    if int(response.headers.get("content-length", 0)) > max_bytes:
        raise TooManyBytesError
    body = bytearray()
    async for chunk in response.aiter_raw():
        hold(len(chunk))
        body += chunk
        if len(body) > max_bytes:
            raise TooManyBytesError
    return bytes(body)
