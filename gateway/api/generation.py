"""What the generating endpoints do with a request: translate it, run it, and write the reply."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.api.exchange import Exchange
from gateway.api.wire import Reply
from gateway.config.schema import KeyConfig
from gateway.job import Job
from gateway.output.parts import Update
from gateway.pipeline import Pipeline

Translate = Callable[[bytes, str], tuple[Job, Reply]]
_INLINE_BYTES = 2**18  # a larger body would hold up other streams


async def generate(
    pipeline: Pipeline, translate: Translate, exchange: Exchange, body: bytes, key: KeyConfig | None
) -> None:
    if len(body) <= _INLINE_BYTES:
        job, reply = translate(body, exchange.record.id)
    else:
        job, reply = await asyncio.to_thread(translate, body, exchange.record.id)
    if job.streamed:

        def send(update: Update) -> Awaitable[None]:
            return exchange.stream(reply.events(update))

        exchange.error_event = reply.error_event
        usage = await pipeline.run(job, key, exchange.record, send)
        await exchange.stream(reply.last_events(usage), more=False)
        return

    updates: list[Update] = []

    async def keep(update: Update) -> None:
        updates.append(update)

    usage = await pipeline.run(job, key, exchange.record, keep)
    await exchange.reply(reply.whole(sorted(updates, key=lambda update: update.choice), usage))
