"""What the two routes share: a request that becomes a PoolingJob, and a reply from its results."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from msgspec import Raw

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Body, Json
from gateway.api.http.wire import to_json
from gateway.fleet.fleet import Fleet
from gateway.pipeline.run import run_pooling_job
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid
from gateway.types.pooling import PoolingJob, PoolingResult

_MAX_INPUTS = 2048  # as at OpenAI
_INLINE_BYTES = 2**17  # larger results are encoded on a thread, or they would hold up other streams for milliseconds


class PoolingBody(Body, kw_only=True):
    api = "retrieval"
    ignored: ClassVar[tuple[str, ...]] = ("user", "priority")

    model: str
    truncate_prompt_tokens: int | None = None

    def to_job(self, size: int) -> PoolingJob:
        raise NotImplementedError

    def reply(self, results: list[PoolingResult], record: RequestRecord) -> Json:
        raise NotImplementedError

    def encoded_reply(self, results: list[PoolingResult], record: RequestRecord) -> Raw:
        usage = {"prompt_tokens": record.usage.prompt_tokens, "total_tokens": record.usage.prompt_tokens}
        return Raw(to_json(self.reply(results, record) | {"model": self.model, "usage": usage} | record.notices_field))


def require_inputs(inputs: Sequence[str | list[int]], parameter: str) -> None:
    if not 1 <= len(inputs) <= _MAX_INPUTS:
        raise invalid(parameter, f"must have from 1 to {_MAX_INPUTS} entries, and has {len(inputs)}")
    if not all(inputs):
        raise invalid(f"{parameter}[{next(at for at, each in enumerate(inputs) if not each)}]", "cannot be empty")


def with_truncation(item: Json, result: PoolingResult) -> Json:
    return item | {"truncated": True} if result.is_truncated else item


async def serve_pooling(shape: type[PoolingBody], fleet: Fleet, exchange: Exchange, caller: Caller) -> Raw:
    request, job = await exchange.parse(caller, shape, lambda body, size: (body, body.to_job(size)))
    results = await run_pooling_job(fleet, job, caller)
    is_small = len(results) * len(results[0].vector) <= _INLINE_BYTES
    return await caller.run(partial(request.encoded_reply, results, caller.record), inline=is_small)
