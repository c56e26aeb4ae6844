"""Calls to one server: a pool of connections, event streams, and one translation of what can go wrong."""

import errno
import os
import ssl
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import aclosing
from types import TracebackType
from typing import Any, TypeVar
from weakref import WeakSet

import aiohttp
import httpx
import msgspec
from httpx_aiohttp import AiohttpTransport

from gateway.backends.base import (
    BackendError,
    BusyError,
    NotConnectedError,
    OutOfSocketsError,
    RejectedError,
    UnreachableError,
)
from gateway.types.errors import SetupError

T = TypeVar("T")
_CONNECT_SECONDS = 5
_MAX_REPLY_BYTES = 16 * 2**20  # of a body or of one event, either of which may repeat the prompt
_SHOWN_ERROR_BYTES = 500
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
# What parsing raises on a reply of the wrong shape.
_MALFORMED = (msgspec.MsgspecError, ValueError, LookupError, RecursionError)
_FAILURES = (httpx.HTTPError, aiohttp.ClientError, OSError, *_MALFORMED)


class MalformedError(BackendError):
    """The reply is not in the form that was expected."""


class StreamEndedError(BackendError):
    """The server closed the stream in good order."""


class NoRouteError(BackendError):
    """The server has no such path."""


class _Pool:
    """Connections that were all verified by the same authorities."""

    def __init__(self, trust: ssl.SSLContext | None, keeps_connections: bool) -> None:
        # The scheduler bounds the connections. uvicorn, under vLLM, closes idle ones after 5 s.
        reuse: dict[str, Any] = {"keepalive_timeout": 4} if keeps_connections else {"force_close": True}
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust or True, **reuse),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            auto_decompress=False,  # none is asked for, and a small body can unpack to gigabytes
            read_bufsize=2**14,
        )
        # The session has its own TLS settings; `verify` would load a second copy of the certificates.
        self.transport = AiohttpTransport(client=self.session, verify=False)
        self.responses: WeakSet[aiohttp.ClientResponse] | None = WeakSet() if trust else None

    async def close(self) -> None:
        for response in list(self.responses or ()):  # closing the session alone leaves their readers waiting
            response.close()
        await self.transport.aclose()


class HttpClient:
    """Generations go through aiohttp, at half the CPU. All else goes through httpx, over the same connections."""

    def __init__(self, url: str, api_key: str | None, ca_file: str | None, keeps_connections: bool = True) -> None:
        self._root = url.rstrip("/")
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._ca_file, self._keeps_connections = ca_file, keeps_connections
        self._ca_version: tuple[int, ...] | None = ()  # read at first use, so that a broken file stops no worker
        self._pool = _Pool(None, keeps_connections)
        self._retired: list[_Pool] = []  # of earlier versions of the file. They only finish their replies

    async def request(
        self,
        path: str,
        read: Callable[[bytes], T],
        body: object = None,
        traceparent: str | None = None,
        limit: int = _MAX_REPLY_BYTES,
    ) -> T:
        """A GET, or with a body a POST. The caller sets the deadline."""
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        request = httpx.Request(method, self._root + path, content=content, headers=self._headers_with(traceparent))
        request.extensions["timeout"] = {"connect": _CONNECT_SECONDS}
        try:
            async with aclosing(await self._current_pool().transport.handle_async_request(request)) as response:
                assert isinstance(response.stream, httpx.AsyncByteStream)
                if response.status_code != 200:
                    raise error_for(response.status_code, path, await _read_start(response.stream))
                return read(await _read_all(response.stream, limit))
        except _FAILURES as error:
            if isinstance(error.__cause__, aiohttp.ClientConnectorCertificateError):
                await self._close_retired()  # their replies come from a server that is no longer trusted
            raise _translated(error, "no answer") from None

    def generation(self, path: str, body: object, traceparent: str | None) -> "Call":
        return Call(self._current_pool(), self._root + path, msgspec.json.encode(body), self._headers_with(traceparent))

    async def close(self) -> None:
        self._ca_file = None  # so that a late request opens no new pool
        await self._close_retired()
        await self._pool.close()

    def _current_pool(self) -> _Pool:
        """A new one whenever `ca_file` has changed, since an open connection is never verified again."""
        if self._ca_file and (version := _version_of(self._ca_file)) != self._ca_version:
            try:
                trust = client_context(self._ca_file)
            except SetupError as error:
                raise UnreachableError("the backend's `ca_file` names no authority to trust", error) from None
            self._retired.append(self._pool)
            self._pool, self._ca_version = _Pool(trust, self._keeps_connections), version
        return self._pool

    async def _close_retired(self) -> None:
        while self._retired:
            await self._retired.pop().close()

    def _headers_with(self, traceparent: str | None) -> dict[str, str]:
        return self._headers | {"traceparent": traceparent} if traceparent else self._headers


class Call:
    """One generation's request. Leaving before its end closes the connection, which aborts it."""

    def __init__(self, pool: _Pool, url: str, body: bytes, headers: dict[str, str]) -> None:
        self._request: Any = pool.session.post(url, data=body, headers=headers, allow_redirects=False)
        self._responses = pool.responses
        self._partial = bytearray()

    async def __aenter__(self) -> "Call":
        try:
            self._response: aiohttp.ClientResponse = await self._request
            self._request = None
            if self._responses is not None:
                self._responses.add(self._response)
            if self._response.status != 200:
                async with self._response as response:
                    raise error_for(response.status, response.url.path, await _read_start(response.content.iter_any()))
        except _FAILURES as error:
            raise _translated(error, "no answer") from None
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._response.release()
        if isinstance(error, _FAILURES):
            raise _translated(error, "the connection broke") from None

    @property
    def headers(self) -> Mapping[str, str]:
        return self._response.headers

    async def read(self, limit: int = _MAX_REPLY_BYTES) -> bytes:
        return await _read_all(self._response.content.iter_any(), limit)

    async def events(self) -> list[bytes]:
        """The data of all server-sent events that have arrived, which may be none."""
        received = await self._response.content.readany()
        if not received:
            raise StreamEndedError("the stream ended before its last event")
        line, _, rest = received.partition(b"\n")
        if rest == b"\n" and line[:5] == b"data:" and not self._partial:  # nearly every read holds one whole event
            return [line[5:]]
        self._partial += received
        if len(self._partial) > _MAX_REPLY_BYTES:
            raise BackendError(f"an event of the stream is longer than {_MAX_REPLY_BYTES >> 20} MiB")
        if b"\n" not in received:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [bytes(line[5:]) for line in lines if line.startswith(b"data:")]


async def _read_start(chunks: AsyncIterable[bytes], enough: int = _SHOWN_ERROR_BYTES) -> bytes:
    """Stops reading once it has more than `enough` bytes."""
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > enough:
            break
    return bytes(body)


async def _read_all(chunks: AsyncIterable[bytes], limit: int = _MAX_REPLY_BYTES) -> bytes:
    body = await _read_start(chunks, limit)
    if len(body) > limit:
        raise BackendError(f"the reply is longer than {limit >> 20} MiB")
    return body


def _translated(error: BaseException, when_lost: str) -> BackendError:
    if not isinstance(error, httpx.HTTPError | aiohttp.ClientError | OSError):
        return MalformedError("the reply is malformed", error)
    for each in (error, error.__cause__):  # httpx wraps aiohttp's error
        if isinstance(each, OSError) and each.errno in _OUT_OF_SOCKETS:
            return OutOfSocketsError("this process cannot open another connection", os.strerror(each.errno or 0))
    is_unsent = isinstance(error, httpx.ConnectError | aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    return (NotConnectedError if is_unsent else UnreachableError)(when_lost, str(error) or type(error).__name__)


def error_for(status: int, path: str, body: bytes) -> BackendError:
    summary, detail = f"HTTP {status} from {path}", body[:_SHOWN_ERROR_BYTES].decode(errors="replace")
    if status in (401, 403):
        return BackendError(f"{summary}; check the backend's `api_key`")
    if status in (404, 405):
        return NoRouteError(f"{summary}; check `type`, and that `url` is the server's root, without /v1")
    if status in (400, 413, 422):
        return RejectedError(summary, detail)
    return (BusyError if status == 429 else BackendError)(summary, detail)


def client_context(ca_file: str) -> ssl.SSLContext:
    """Trusts the authorities in the file, and no others."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        problem = "it has no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise SetupError(f"ca_file {ca_file}: {problem}") from None


def _version_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
