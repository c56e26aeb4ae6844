"""The one wrapper of every route that takes a key. It authenticates, answers whatever happens, and gives all back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from gateway.access.caller import Caller, Resources
from gateway.access.held_bytes import out_of_memory
from gateway.access.keys import Keyring, expired
from gateway.api.http.exchange import Exchange
from gateway.api.http.origins import refuse_other_sites
from gateway.api.http.parsing import Body
from gateway.api.http.wire import ErrorFormat, openai_error
from gateway.config.schema import ServerConfig
from gateway.telemetry.logs import log, log_internal_error
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError

if TYPE_CHECKING:
    from gateway.telemetry.tracing import Tracing

Handler = Callable[[Exchange, Caller], Awaitable[object]]  # gives what `Exchange.end` takes


class Route(Struct, frozen=True):
    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    handler: Handler
    body: type[Body] | None = None
    errors: ErrorFormat = openai_error
    runs_model: bool = False  # only then does it get a span
    is_polled: bool = False  # by the gateway's own page, so only its refusals are logged and counted


class Frontend:
    def __init__(self, config: ServerConfig, keyring: Keyring, shared: Resources, tracing: "Tracing | None") -> None:
        self.keyring = keyring
        self.is_draining = False
        self.config = config
        self.config_file: dict[str, str | None] | None = None  # the last one that was judged, and why it was refused
        self._shared, self._metrics = shared, shared.metrics
        self._tracing = tracing
        self._open: set[Exchange] = set()

    async def serve(self, route: Route, exchange: Exchange) -> None:
        record, tracing = exchange.record, self._tracing if route.runs_model else None
        span = tracing.start(record) if tracing else None
        seconds = self.config.request_timeout_seconds
        timer = asyncio.get_running_loop().call_later(seconds, _time_out, exchange, seconds) if seconds else None
        self._open.add(exchange)
        self._metrics.open_requests.inc()
        try:
            if error := await self._answer(route, exchange):
                await exchange.fail(error)
        finally:
            if timer:
                timer.cancel()
            self._open.remove(exchange)
            self._metrics.open_requests.dec()
            if not (route.is_polled and record.status == 200):
                record.publish(self._metrics)
            if tracing and span:
                tracing.end(span, record)

    async def _answer(self, route: Route, exchange: Exchange) -> ApiError | None:
        caller = None
        try:
            caller = Caller(self.keyring.authenticate(exchange.headers), exchange.record, self._shared)
            if caller.key is None:
                refuse_other_sites(exchange.headers, self.config)
            elif caller.key.expires and caller.key.has_expired:
                raise expired(caller.key)
            if route.body:
                if self.is_draining:
                    raise _shutting_down()
                await exchange.read_body(caller)
            ending = await route.handler(exchange, caller)
            await caller.settle()  # before the client can ask again
            await exchange.end(ending)
        except ApiError as error:
            error.__context__ = None
            return error.with_traceback(None)  # its frames hold the request, in a cycle that would outlive it
        except asyncio.CancelledError:
            if exchange.interruption is None:
                raise
            return exchange.interruption
        except MemoryError:
            return out_of_memory()
        except Exception as error:
            log_internal_error(error, id=exchange.record.id)
            return internal_error()
        finally:
            exchange.detach()
            if caller:
                caller.let_go()
                await caller.settle()
        return None

    def log_unrouted(self, path: str, headers: dict[bytes, bytes], error: ApiError) -> str:
        """With its key, so that an operator can find whose program asks for it. Gives the line's id."""
        key = next((key.name for key in self.keyring.known(headers)), None)
        record = RequestRecord(path[:200], key=key, status=error.status, error=error.code)
        record.publish(self._metrics)
        return record.id

    async def drop_stalled_clients(self) -> None:
        """One sweep for all, which costs less than a timer for every token."""
        seconds = self.config.client_timeout_seconds
        while True:
            await asyncio.sleep(min(1, seconds / 2))
            too_early = time.monotonic() - seconds
            for exchange in self._open:
                if exchange.waiting_since is not None and exchange.waiting_since < too_early:
                    message = f"The client was silent for {seconds:g} s."
                    exchange.interrupt(ApiError(408, "client_timeout", message, headers={"connection": "close"}))

    async def drain(self, hurry: asyncio.Event) -> None:
        self.is_draining = True
        log.info("draining", open_requests=len(self._open), seconds=self.config.drain_seconds)
        deadline = time.monotonic() + self.config.drain_seconds
        while self._open and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.05)
        for exchange in self._open:
            exchange.interrupt(_shutting_down())


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The gateway failed. Its log has the place, under this request's id.")


def _time_out(exchange: Exchange, seconds: float) -> None:
    message = f"The request took more than the {seconds:g} s of `server.request_timeout_seconds`."
    exchange.interrupt(ApiError(504, "request_timeout", message, headers={"x-should-retry": "false"}))


def _shutting_down() -> ApiError:
    headers = {"retry-after": "1", "connection": "close"}
    return ApiError(503, "shutting_down", "This gateway is shutting down.", headers=headers)
