"""Sends one request to a hosted model. After a failure, the next attempt is an alias's next fallback."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.access.caller import Caller
from gateway.backends.base import BackendError, BusyError, RejectedError, StalledError
from gateway.backends.http import Call, NoRouteError, StreamEndedError
from gateway.fleet.hosted import BACKEND, HostedModel
from gateway.fleet.names import Target
from gateway.output.conformance import breaks_schema, call_fault, whole_calls
from gateway.pipeline.as_request import CHAT, Json
from gateway.pipeline.choice import Deliver
from gateway.pipeline.defaults import with_defaults
from gateway.pipeline.hosted.reply import Chunk, HostedChoice, ReportedUsage
from gateway.pipeline.hosted.request import request_for
from gateway.routing.slot import as_api_error
from gateway.telemetry.logs import log
from gateway.types.errors import ApiError, invalid, too_many_requests, unsupported
from gateway.types.job import Job, ResolvedJob, Texts, Usage
from gateway.types.pooling import PoolingJob, PoolingResult, pack
from gateway.types.update import Update

_read_chunk = msgspec.json.Decoder(Chunk).decode
_CHARACTERS_PER_TOKEN = 4  # the estimate, until the host gives its count
_COMPLETION_LIMIT = 4096  # left alone, a host cuts a completion at 16 tokens
_LOWER_LIMITS = (16384, 4096, 512, 64)  # only a host's refusal tells that a limit is too high
_DATA_URL = re.compile(rb'"data:[^"]*')
_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|input token count", re.IGNORECASE)
_ABOUT_THE_LIMIT = re.compile(r"max_?(completion|output|new)?_?tokens", re.IGNORECASE)


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0  # some hosts leave a 0 out


class _Embeddings(Struct):
    data: list[_Embedding]
    usage: ReportedUsage | None = None


async def generate_hosted(
    model: HostedModel, asked: Job, job: ResolvedJob, target: Target, caller: Caller, deliver: Deliver
) -> list[Update]:
    record = caller.record
    whole = with_defaults(asked, [layer for layer in (target.defaults, model.config.defaults) if layer])
    whole = replace(whole, input=job.input, reasoning_effort=job.reasoning_effort, max_tokens=None)
    path, body = await caller.run(partial(request_for, whole, model.config, record))
    field, unlimited = (model.upstream.max_tokens_field, None) if path == CHAT else ("max_tokens", _COMPLETION_LIMIT)
    limit = min(filter(None, (job.max_tokens, job.configured_limit)), default=unlimited)
    while True:
        record.max_tokens = limit
        if limit and job.max_tokens and limit < job.max_tokens:
            record.notify("max_tokens_clamped")
        try:
            return await _ask(model, job, path, caller, deliver, body | {field: limit} if limit else body)
        except ApiError as error:
            limit = next((lower for lower in _LOWER_LIMITS if limit and lower < limit), None)
            is_about_limit = error.code == "backend_rejected" and _ABOUT_THE_LIMIT.search(error.message)
            if not (limit and (is_about_limit or error.code == "context_length_exceeded")):
                raise
        await caller.settle()


async def _ask(
    model: HostedModel, job: ResolvedJob, path: str, caller: Caller, deliver: Deliver, body: Json
) -> list[Update]:
    record = caller.record
    prompts = len(job.input.prompts) if isinstance(job.input, Texts) else 1
    choices = [HostedChoice(index, job, record.reply_id) for index in range(prompts * job.choices_per_prompt)]
    async with _calling(model, path, body, caller) as (call, deadline):
        reported = None
        while chunks := await _next_chunks(call):
            deadline.reschedule(None)  # a slow client is no stall of the host's
            for chunk in chunks:
                reported = chunk.reported_usage or reported
                await _read(chunk, choices, job, caller, deliver)
            deadline.reschedule(asyncio.get_running_loop().time() + _patience(model, choices))
        deadline.reschedule(None)
        _take_usage(reported, caller)
        endings = await caller.run(partial(_endings, choices, job, model, caller))
    for ending in endings if job.streamed else ():
        record.has_streamed = True
        await deliver(ending)
    return endings


async def embed_hosted(model: HostedModel, job: PoolingJob, caller: Caller) -> list[PoolingResult]:
    if job.truncate_to:
        raise unsupported("truncate_prompt_tokens", "the model's host decides what is too long")
    if job.input_type:
        caller.record.notify("prefix_missing")
    body: Json = {"model": model.upstream.model, "input": job.inputs}
    if job.dimensions:
        body["dimensions"] = job.dimensions
    async with _calling(model, "/embeddings", body, caller) as (call, _):
        content = await call.read(caller.shared.held.limit // 2)
        caller.hold(len(content))
        reply = await caller.run(partial(msgspec.json.decode, content, type=_Embeddings))
        if sorted(each.index for each in reply.data) != list(range(len(job.inputs))):
            raise BackendError(f"it gave {len(reply.data)} vectors for {len(job.inputs)} inputs")
        _take_usage(reply.usage, caller)
    if job.dimensions and (size := len(reply.data[0].embedding)) != job.dimensions:
        raise unsupported("dimensions", f"the model's host gave vectors of {size} numbers all the same")
    in_order = sorted(reply.data, key=lambda each: each.index)
    return await caller.run(lambda: [PoolingResult(pack(each.embedding), False) for each in in_order])


@asynccontextmanager
async def _calling(
    model: HostedModel, path: str, body: Json, caller: Caller
) -> AsyncIterator[tuple[Call, asyncio.Timeout]]:
    """Charges the key, translates what goes wrong, and counts the tokens of a reply that ends in any way."""
    record, is_answered = caller.record, False
    record.notify("unverified")
    record.raise_for_notices()
    content = msgspec.Raw(msgspec.json.encode(body))
    estimate = max(1, len(_DATA_URL.sub(b"", content)) // _CHARACTERS_PER_TOKEN)
    await caller.reserve_tokens(estimate)
    record.backend, record.url = BACKEND, model.upstream.url
    record.usage.prompt_tokens = record.prompt_length = estimate
    model.metrics.in_flight.inc()
    try:
        async with (
            asyncio.timeout(model.config.routing.first_token_timeout_seconds) as deadline,
            model.http.generation(path, content, None) as call,
        ):
            is_answered = True
            yield call, deadline
    except (BackendError, TimeoutError) as error:
        if not is_answered:
            record.usage, record.prompt_length = Usage(), 0
        failure = error if isinstance(error, BackendError) else StalledError("it sent nothing in time")
        raise _explained(failure, caller) from None
    finally:
        model.metrics.in_flight.dec()
        model.metrics.prompt_tokens.inc(record.usage.prompt_tokens)
        model.metrics.completion_tokens.inc(record.usage.completion_tokens)
        model.metrics.cached_tokens.inc(record.usage.cached_tokens or 0)


def _explained(failure: BackendError, caller: Caller) -> Exception:
    record = caller.record
    if isinstance(failure, RejectedError):
        code = "context_length_exceeded" if _TOO_LONG.search(failure.detail) else "backend_rejected"
        return invalid(None, "The model's host refused the request", code, failure.detail)
    if isinstance(failure, NoRouteError):
        failure = BackendError("it has no such route or model; check `upstream.url` and `upstream.model`")
    where = {"id": record.id, "model": record.model, "backend": BACKEND, "url": record.url}
    log.warning("backend_failed", **where, problem=failure.summary)  # a host's own words may hold its key
    if isinstance(failure, BusyError):
        return too_many_requests("The model's host is overloaded, or the gateway's allowance there is spent.", 1)
    error = as_api_error(failure, "The model is hosted, so no other replica can take over.")
    del error.headers["x-should-retry"]  # the gateway has not tried again, so the client may
    return error


async def _next_chunks(call: Call) -> list[Chunk]:
    """Empty at the end. Whether that came too early shows in the choices, since not every host sends [DONE]."""
    try:
        while not (events := [event for event in await call.events() if event.strip() not in (b"", b"[DONE]")]):
            pass
    except StreamEndedError:
        return []
    return list(map(_read_chunk, events))


async def _read(chunk: Chunk, choices: list[HostedChoice], job: ResolvedJob, caller: Caller, deliver: Deliver) -> None:
    record = caller.record
    if chunk.error:
        raise BackendError("it sent an error in its stream")
    for each in chunk.choices or ():
        update = choices[each.index].read(each)
        if not (update.parts or update.logprobs):
            continue
        record.first_token_seconds = record.first_token_seconds or time.monotonic() - record.arrived
        record.usage.completion_tokens += 1
        caller.hold(200 + 3 * len(msgspec.json.encode(each)))
        if job.streamed:
            record.has_streamed = True
            await deliver(update)


def _patience(model: HostedModel, choices: list[HostedChoice]) -> float:
    """A host may open its stream at once, and then reason unseen."""
    routing = model.config.routing
    has_begun = any(choice.chunks for choice in choices)
    return routing.token_timeout_seconds if has_begun else routing.first_token_timeout_seconds


def _take_usage(reported: ReportedUsage | None, caller: Caller) -> None:
    if reported and (prompt := reported.prompt_tokens or 0) > 0:
        cached, written = reported.prompt_tokens_details, reported.completion_tokens_details
        caller.record.prompt_length = prompt
        caller.record.usage = Usage(
            prompt,
            # All keys share one cache there, so the count would confirm a guess at another key's text.
            None if caller.has_neighbours or not cached else cached.cached_tokens,
            # Some hosts count reasoning only in the total.
            max(0, reported.completion_tokens or 0, (reported.total_tokens or 0) - prompt),
            (written and written.reasoning_tokens) or 0,
        )


def _endings(choices: list[HostedChoice], job: ResolvedJob, model: HostedModel, caller: Caller) -> list[Update]:
    """Each choice's last update. Unless the job is streamed, that is all of it."""
    record, endings = caller.record, []
    for choice in choices:
        tokens = record.usage.completion_tokens if len(choices) == 1 else choice.chunks
        if choice.reason == "length" and len(choices) > 1:  # the host counts them only together
            tokens = max(tokens, min(record.max_tokens or 0, record.usage.completion_tokens))
        finish = choice.finish(tokens, record.max_tokens)
        schema, is_whole_answer = job.sampling.schema, finish.reason == "stop" and not finish.truncation
        if schema is not None and is_whole_answer and breaks_schema(choice.text, schema):
            record.notify("schema_broken")
        lacks_logprobs = job.sampling.logprobs is not None and choice.text and not choice.logprobs
        if lacks_logprobs or (is_whole_answer and job.tool_choice.mode == "required"):
            record.notify("parameter_ignored")
        for name, arguments in whole_calls(choice.parts, finish.truncation):
            if fault := call_fault({tool: job.schema_of(tool) for tool in job.tools}, name, arguments):
                model.metrics.invalid_calls[fault].inc()
        record.count_finish(finish, tokens, model.metrics)
        parts, logprobs = ([], choice.logprobs and []) if job.streamed else (choice.parts, choice.logprobs)
        endings.append(Update(choice.index, parts, [], logprobs, finish))
    if record.first_token_seconds:
        model.metrics.first_token.observe(record.first_token_seconds)
    return endings
