"""What a client protocol provides: a request that becomes a Job, and a Reply that writes Updates."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Body
from gateway.api.http.wire import error_body, event, to_json
from gateway.fleet.fleet import Fleet
from gateway.pipeline.run import run_job
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError
from gateway.types.job import Job, Usage
from gateway.types.update import Update

T = TypeVar("T")
_INLINE_BYTES = 2**22  # a request that holds more may have a reply that takes milliseconds to write


class Reply(ABC):
    """Writes updates in one protocol's format."""

    keeps_stream = False  # its last event repeats all that came before

    @abstractmethod
    def whole(self, updates: list[Update], usage: Usage) -> object:
        """An unstreamed reply, from one update for each choice."""

    @abstractmethod
    def events(self, update: Update) -> bytes: ...

    @abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    def headers(self, usage: Usage) -> dict[str, str]:
        """Of an unstreamed reply."""
        return {}

    def error_event(self, error: ApiError) -> bytes:
        return event(error_body(error))

    def keepalive_event(self) -> bytes:
        """One that adds nothing to the reply, for the clients whose idle timer passes over comments."""
        return b""


class GenerationBody(Body):
    def to_job(self, size: int) -> Job:
        raise NotImplementedError

    def new_reply(self, record: RequestRecord) -> Reply:
        raise NotImplementedError


async def serve_generation(shape: type[GenerationBody], fleet: Fleet, exchange: Exchange, caller: Caller) -> object:
    record = caller.record
    job, reply = await exchange.parse(caller, shape, lambda body, size: (body.to_job(size), body.new_reply(record)))
    return await ending_of(job, reply, await run_for(job, reply, fleet, exchange, caller), caller)


async def ending_of(job: Job, reply: Reply, updates: list[Update], caller: Caller) -> object:
    """A stream's last events, or the whole body."""
    usage = caller.record.usage
    if not job.streamed:
        caller.record.headers |= reply.headers(usage)
    write = partial(reply.last_events, usage) if job.streamed else lambda: Raw(to_json(reply.whole(updates, usage)))
    return await written(write, caller)


def written(write: Callable[[], T], caller: Caller) -> Awaitable[T]:
    return caller.run(write, inline=caller.held_bytes <= _INLINE_BYTES)


def run_for(job: Job, reply: Reply, fleet: Fleet, exchange: Exchange, caller: Caller) -> Awaitable[list[Update]]:
    """Runs the job. A stream is sent but for its last events."""
    if job.streamed:
        exchange.expect_stream(reply.error_event, reply.keepalive_event)
    if reply.keeps_stream:
        job = replace(job, keeps_stream=True)
    return run_job(fleet, job, caller, lambda update: exchange.stream(reply.events(update)))
