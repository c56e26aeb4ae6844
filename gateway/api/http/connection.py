"""A client's connection: uvicorn's HTTP protocol, with limits on what anyone can take before a key is checked."""

import asyncio
import ssl
from collections.abc import Callable
from itertools import islice
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvloop.loop import SSLProtocol  # type: ignore[attr-defined]

from gateway.api.http.wire import error_body, to_json
from gateway.types.errors import ApiError

_MAX_HEAD_BYTES = 2**16
_MAX_PIPELINED = 32
_OWN_FILES = 64  # for logs, probes, Redis and the processes that try grammars


class _PipelineFullError(Exception):
    """Raised in a callback, which is the only way to stop the parser."""


def connection_class(
    client_timeout_seconds: float, open_files: int, tls: ssl.SSLContext | None
) -> type[asyncio.Protocol]:
    class Configured(_Connection):
        head_seconds = client_timeout_seconds
        max_connections = max(1, (open_files - _OWN_FILES) // 2)  # each may need a second file, for its backend
        idle: ClassVar[dict[_Connection | _Tls, None]] = {}
        handshakes: ClassVar[set[_Tls]] = set()

    class ConfiguredTls(_Tls):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(Configured(**arguments), tls)

    return ConfiguredTls if tls else Configured


class _Tls(SSLProtocol):  # type: ignore[misc]
    """The event loop's own TLS would tell of a connection only after its handshake, which may never end."""

    def __init__(self, http: "_Connection", context: ssl.SSLContext | None) -> None:
        timeouts = {"ssl_handshake_timeout": http.head_seconds, "ssl_shutdown_timeout": http.head_seconds}
        super().__init__(http.loop, http, context, None, server_side=True, **timeouts)
        self._http, http.tls = http, self

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._socket = transport
        super().connection_made(transport)
        self._http.handshakes.add(self)
        self._http.admit(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end_handshake()
        super().connection_lost(exc)

    def end_handshake(self) -> None:
        self._http.handshakes.discard(self)
        self._http.idle.pop(self, None)
        self._http.tls = None

    def shed(self) -> None:
        self.end_handshake()
        self._socket.abort()


class _Cork:
    """Stands in for a cycle's transport, and joins its next two writes."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)
        else:
            self._head = data

    def close(self) -> None:
        self._transport.close()


class _Connection(HttpToolsProtocol):
    head_seconds: ClassVar[float]
    max_connections: ClassVar[int]
    idle: ClassVar[dict["_Connection | _Tls", None]]  # those with no request in progress, longest idle first
    handshakes: ClassVar[set[_Tls]]

    tls: _Tls | None = None  # until its handshake ends
    _head_bytes = 0  # since the last head or piece of a body, so a chunked body's trailers count too
    _head_is_timed = False
    _takes_requests = True
    _running: RequestResponseCycle | None = None
    _on_lost: Callable[[], None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.tls:
            self.tls.end_handshake()
        self._time_head()
        self.admit(self)

    def admit(self, newcomer: "_Connection | _Tls") -> None:
        self.idle[newcomer] = None
        if len(self.connections) + len(self.handshakes) > self.max_connections:
            # The middle one, so that a flood displaces neither those that were here before it nor a newcomer.
            next(islice(self.idle, len(self.idle) // 2, None)).shed()

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.pop(self, None)
        self._unset_keepalive_if_required()
        if self.pipeline and self._running:  # uvicorn tells only the last request that it has read
            self._running.disconnected = True
            self._running.message_event.set()
        self._running = None
        if on_lost := self._on_lost:
            self._on_lost = None
            on_lost()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """In parts, because the parser keeps an unfinished header to itself, however long it grows."""
        while data and self._takes_requests:
            room = _MAX_HEAD_BYTES - self._head_bytes
            part, data = data[:room], data[room:]
            self._head_bytes += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + part[upgrade.args[0] :] + data
            except httptools.HttpParserError as error:
                self._takes_requests = False
                if isinstance(error.__context__, _PipelineFullError):
                    self.cycle.keep_alive = False  # the client sends the rest again, on a new connection
                else:
                    self._refuse(ApiError(400, "invalid_request", "The request is not valid HTTP."))
                return
            if self._head_bytes >= _MAX_HEAD_BYTES:
                message = f"The headers are larger than the limit of {_MAX_HEAD_BYTES} bytes."
                self._refuse(ApiError(431, "headers_too_large", message))
        if self in self.idle:
            self._time_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise ValueError("the gateway is no proxy")
            return
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise _PipelineFullError
        self.scope["state"]["watch"] = self._watch
        self.scope["state"]["write"] = self._write_chunk
        self.scope["state"]["cork"] = self._cork
        super().on_headers_complete()
        self.headers = []  # or trailers would join the request's headers
        self.idle.pop(self, None)
        self._unset_keepalive_if_required()
        self._head_is_timed = False
        if not self.pipeline:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._on_lost = None
        self._running = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self._running is None and not self.transport.is_closing():
            self.idle[self] = None
            self._time_head()

    def _watch(self, on_lost: Callable[[], None]) -> None:
        """Tells the running request when its client leaves, for less than a task that waits in `receive` costs."""
        if self.transport.is_closing():
            on_lost()
        else:
            self._on_lost = on_lost
            self.flow.resume_reading()

    def _write_chunk(self, data: bytes) -> bool:
        """A part of the running stream, for less than ASGI's `send` costs. False if it takes that, which can wait."""
        cycle = self._running
        if cycle is None or not cycle.chunked_encoding or self.flow.write_paused:
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def _cork(self) -> None:
        """The head that is sent next waits for the body's first part. A write costs as much as a hundred calls."""
        if (cycle := self._running) and cycle.scope["method"] != "HEAD":
            cycle.transport = _Cork(cycle)  # type: ignore[assignment]

    def _time_head(self) -> None:
        """A first head, or one that has begun, has a deadline that further bytes do not move."""
        if not self._head_is_timed and (self.cycle is None or self.scope is not self.cycle.scope):
            self._head_is_timed = True
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(self.head_seconds, self.timeout_keep_alive_handler)

    def _decline_upgrade(self) -> bytes:
        """The parser stops for good at an offer to upgrade. Gives the head without the offer, for a new parser."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn has it
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(headers))

    def shed(self) -> None:
        del self.idle[self]
        if self.cycle is None:
            self._refuse(ApiError(503, "too_many_connections", "The gateway has too many connections."))
        if self.cycle or self.scheme == "https":
            self.transport.abort()  # closing would wait for a client that does not read, or does not end its TLS

    def _refuse(self, error: ApiError) -> None:
        self._takes_requests = False
        running = self._running
        if not (self.transport.is_closing() or (running and running.response_started)):
            body = to_json(error_body(error))
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[error.status] + head + body)
        self.transport.close()
