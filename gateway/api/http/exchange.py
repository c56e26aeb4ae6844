"""One HTTP request and its answer, on plain ASGI: a framework's response classes cost more for each token."""

import asyncio
import re
import string
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote

from gateway.access.caller import Caller
from gateway.api.http.parsing import NOT_BRACKET_OR_COMMA, Body
from gateway.api.http.wire import ErrorFormat, to_json
from gateway.config.schema import ServerConfig
from gateway.telemetry.metrics import NONE
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError

SMALL_BODY_BYTES = 2**16  # parsing a larger one would hold up other streams
QUICKLY_SCANNED_BYTES = 2**20
_TRACEPARENT = re.compile(rb"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_SAFE_IN_HEADERS = string.punctuation.replace("%", "")
_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Exchange:
    def __init__(
        self,
        scope: Mapping[str, Any],
        receive: Callable[[], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
        config: ServerConfig,
        error_format: ErrorFormat,
    ) -> None:
        self.scope = scope
        self.body = b""
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        request_id = self._well_formed(b"x-request-id", _REQUEST_ID) or ""
        traceparent = self._well_formed(b"traceparent", _TRACEPARENT)
        self.record = RequestRecord(scope["path"], request_id, traceparent=traceparent)
        self.has_begun = False
        self.waiting_since: float | None = None  # for the client, to send or to read
        self.interruption: ApiError | None = None
        self.error_format = error_format
        self.config = config
        self._error_event: Callable[[ApiError], bytes] | None = None
        self._sent_headers: dict[str, str] = {}
        self._silent_since = self.record.arrived
        self._receive = receive
        self._send = send
        self._task = asyncio.current_task()
        self._watch: Callable[[Callable[[], None]], None] = scope["state"]["watch"]  # the connection's
        self._write: Callable[[bytes], bool] = scope["state"]["write"]  # and this
        self._send_body = scope["state"]["send"]  # uvicorn's own: Litestar's wrappers only look at the headers
        self._keeping_alive: asyncio.Task[None] | None = None

    def _well_formed(self, header: bytes, form: re.Pattern[bytes]) -> str | None:
        match = form.fullmatch(self.headers.get(header, b""))
        return match[0].decode() if match else None

    def interrupt(self, reason: ApiError) -> None:
        """Cancels the work on this request, which aborts its generations and frees its slots."""
        if self._task and self.interruption is None:
            self.interruption = reason
            self._task.cancel()

    def detach(self) -> None:
        self._task = None
        if self._keeping_alive:
            self._keeping_alive.cancel()
            self._keeping_alive = None  # its traceback holds this exchange, and a cycle would wait for the collector

    async def read_body(self, caller: Caller) -> None:
        """A large one is charged before it is read. Afterwards, a client that leaves interrupts."""
        limit = self.config.max_body_bytes
        if (encoding := self.headers.get(b"content-encoding", b"")).lower() not in (b"", b"identity"):
            problem = f"The body has the Content-Encoding `{encoding[:40].decode('latin-1')}`. Send it uncompressed."
            raise ApiError(415, "unsupported_content_encoding", problem, headers={"accept-encoding": "identity"})
        chunks: list[bytes] = []
        declared, size, held, more = int(self.headers.get(b"content-length", 0)), 0, 0, True
        while True:
            if max(size, declared) > limit:
                raise ApiError(413, "request_too_large", f"The body is larger than the limit of {limit} bytes.")
            if max(size, declared) > SMALL_BODY_BYTES:
                await caller.charge_request()
            if (wanted := max(size, declared)) > held:
                caller.hold(wanted - held)
                held = wanted
            if not more:
                break
            self.waiting_since = time.monotonic()
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise _client_left()
            chunks.append(message["body"])
            size, more = size + len(chunks[-1]), message["more_body"]
        self.waiting_since = None
        self._watch(lambda: self.interrupt(_client_left()))
        self.body = b"".join(chunks)

    async def parse(self, caller: Caller, shape: type[B], translate: Callable[[B, int], T]) -> T:
        """What `translate` makes of the request and its size."""
        body, ignores = self.body, shape.ignores_unknown or self.config.unknown_parameters == "ignore"
        self.body = b""
        if len(body) > SMALL_BODY_BYTES:
            caller.hold(await caller.run(lambda: _growth_in_parsing(body), inline=len(body) <= QUICKLY_SCANNED_BYTES))

        def parse() -> T:
            request = shape.parse(body, self.record.notify, ignores)
            self.record.fails_on = request.fail_on_notice
            return translate(request, len(body))

        return await caller.run(parse, inline=len(body) <= SMALL_BODY_BYTES)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1"), keep_blank_values=True))

    async def end(self, ending: object) -> None:
        """With a stream's last events, or else with the whole body."""
        if self.record.notices:
            self.record.raise_for_notices()
            ending = ending | self.record.notices_field if isinstance(ending, dict) else ending
        await (self.stream(ending, more=False) if isinstance(ending, bytes) else self._reply(ending))

    async def _reply(self, body: object, status: int = 200) -> None:
        content = to_json(body)
        await self._begin(status, {"content-type": "application/json", "content-length": str(len(content))})
        await self._send({"type": "http.response.body", "body": content})

    def expect_stream(self, error_event: Callable[[ApiError], bytes], keepalive_event: Callable[[], bytes]) -> None:
        """`error_event` writes a failure that comes after the headers."""
        self._error_event = error_event
        if self.config.keepalive_seconds:
            self._keeping_alive = asyncio.create_task(self._keep_alive(self.config.keepalive_seconds, keepalive_event))

    async def _keep_alive(self, seconds: float, keepalive_event: Callable[[], bytes]) -> None:
        """A comment sends the headers, so a request gets none while it is queued: it may yet end as a 429."""
        while True:
            left = self._silent_since + seconds - time.monotonic()
            has_left_queue = self.has_begun or self.record.backend != NONE
            if left <= 0 and has_left_queue and self.waiting_since is None:
                await self.stream(b": keepalive\n\n" + keepalive_event())
            await asyncio.sleep(left if left > 0 else seconds)

    async def stream(self, events: bytes, *, more: bool = True) -> None:
        """The headers wait for the first token or comment, so that a failure before it can still have its status."""
        if more and events and self._task and self.waiting_since is None and self._write(events):  # nearly every token
            self._silent_since = time.monotonic()
            return
        if not self.has_begun:
            await self._begin(200, _STREAM_HEADERS)
        if not more:
            events = self._late_headers() + events
        self.waiting_since = time.monotonic()
        if events:
            self._silent_since = self.waiting_since
        await self._send_body({"type": "http.response.body", "body": events, "more_body": more})
        self.waiting_since = None

    async def fail(self, error: ApiError) -> None:
        self.record.status, self.record.error = error.status, error.code  # the same in every protocol
        self.record.failure = error
        if not self.has_begun:
            self.record.headers |= error.headers
            status, body = self.error_format(error)
            await self._reply(body, status)
        elif self._error_event and self.waiting_since is None:  # a client that does not read gets no last word
            await self.stream(self._error_event(error), more=False)

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.has_begun, self._sent_headers = True, self._own_headers()
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._sent_headers).items()]
        self.scope["state"]["cork"]()
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    def _own_headers(self) -> dict[str, str]:
        record = self.record
        headers = record.headers | {"x-request-id": record.id}
        if record.served_name != NONE:
            headers["x-gateway-model"] = quote(record.served_name, safe=_SAFE_IN_HEADERS)
        if record.backend != NONE:
            headers["x-gateway-backend"] = record.backend
        if record.turns:
            headers["x-gateway-turns"] = record.turns_summary or ""
        if record.notices:
            headers["x-gateway-notice"] = ", ".join(sorted(record.notices))
        return headers

    def _late_headers(self) -> bytes:
        """A comment for each header whose value has changed since the stream began."""
        changed = sorted(self._own_headers().items() - self._sent_headers.items())
        return b"".join(f": {name}: {value}\n\n".encode() for name, value in changed)


def _growth_in_parsing(body: bytes) -> int:
    """Roughly, in bytes. One wide character makes a whole string wide, and each value is an object."""
    widening = 0 if body.isascii() and body.rfind(b"\\u") < 0 else 3 * len(body)  # a fifth of the time of `in`
    commas = (marks := body.translate(None, NOT_BRACKET_OR_COMMA)).count(b",")
    return widening + 200 * min(len(marks) - commas, 250_000) + 40 * min(commas, 2_000_000)


def _client_left() -> ApiError:
    return ApiError(499, "client_disconnected", "The client closed the connection.")
