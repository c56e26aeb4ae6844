"""What a client protocol provides: a request that becomes a Job, and a Reply that writes Updates."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Body
from gateway.api.http.wire import error_body, event
from gateway.fleet.fleet import Fleet
from gateway.pipeline.run import run_job
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import ApiError
from gateway.types.job import Job, Usage
from gateway.types.update import Update


class Reply(ABC):
    """Writes updates in one protocol's format."""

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

    def ending(self, job: Job, updates: list[Update], record: RequestRecord) -> object:
        if job.streamed:
            return self.last_events(record.usage)
        record.headers |= self.headers(record.usage)
        return self.whole(updates, record.usage)


class GenerationBody(Body):
    def to_job(self, size: int) -> Job:
        raise NotImplementedError

    def new_reply(self, request_id: str) -> Reply:
        raise NotImplementedError


async def serve_generation(shape: type[GenerationBody], fleet: Fleet, exchange: Exchange, caller: Caller) -> object:
    reply_id = caller.record.reply_id
    job, reply = await exchange.parse(caller, shape, lambda body, size: (body.to_job(size), body.new_reply(reply_id)))
    return reply.ending(job, await run_for(job, reply, fleet, exchange, caller), caller.record)


def run_for(job: Job, reply: Reply, fleet: Fleet, exchange: Exchange, caller: Caller) -> Awaitable[list[Update]]:
    """Runs the job. A stream is sent but for its last events."""
    if job.streamed:
        exchange.expect_stream(reply.error_event)
    return run_job(fleet, job, caller, lambda update: exchange.stream(reply.events(update)))
