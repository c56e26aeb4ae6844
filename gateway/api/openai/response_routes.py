"""Creating, counting, fetching and deleting responses."""

from functools import partial
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from gateway.access.caller import Caller
from gateway.api.http.exchange import SMALL_BODY_BYTES, Exchange
from gateway.api.http.parsing import Json, convert
from gateway.api.http.wire import to_json
from gateway.api.openai.response_events import ResponseReply
from gateway.api.openai.response_items import listed_items
from gateway.api.openai.response_storage import ResolvedInput, ResponseStorage
from gateway.api.openai.response_tools import Toolset
from gateway.api.openai.responses import ENCRYPTED_REASONING, InputTokensRequest, ResponseRequest
from gateway.api.protocol import run_for, written
from gateway.fleet.fleet import Fleet
from gateway.pipeline.counting import prompt_for
from gateway.types.errors import invalid, unsupported
from gateway.types.job import Job


async def create_response(storage: ResponseStorage, fleet: Fleet, exchange: Exchange, caller: Caller) -> object:
    record = caller.record
    request, input_ = await _read(ResponseRequest, storage, exchange, caller)
    is_stored = request.store is not False and storage.is_on
    if is_stored or input_.image_digests:
        record.image_digests = input_.image_digests

    def translate() -> tuple[Job, ResponseReply]:
        tools = Toolset(request.tools)
        job, echoed = request.job_for(input_, tools), request.echoed_fields(tools) | {"store": is_stored}
        packs_reasoning = not is_stored or ENCRYPTED_REASONING in request.include
        return job, ResponseReply(record, echoed, tools, packs_reasoning)

    job, reply = await caller.run(translate, inline=input_.size <= SMALL_BODY_BYTES)
    if request.store and not storage.is_on:
        record.notify("response_not_stored")
    updates = await run_for(job, reply, fleet, exchange, caller)
    if not job.streamed:
        await written(partial(reply.whole, updates, record.usage), caller)
    if is_stored:  # before the client can know that the reply is complete
        response = reply.final(record.usage)
        if not (storage.is_on and await storage.save(record, response, input_, request.continue_final_message)):
            response["store"] = False
            record.notify("response_not_stored")
    write = reply.last_events if job.streamed else lambda usage: Raw(to_json(reply.final(usage)))
    return await written(partial(write, record.usage), caller)


async def count_input_tokens(storage: ResponseStorage, fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    request, input_ = await _read(InputTokensRequest, storage, exchange, caller)
    is_small = input_.size <= SMALL_BODY_BYTES
    job = await caller.run(lambda: request.job_for(input_, Toolset(request.tools)), inline=is_small)
    _, prompt = await prompt_for(fleet, job, caller)
    return {"object": "response.input_tokens", "input_tokens": prompt.length}


async def refuse_to_compact(exchange: Exchange, caller: Caller) -> Json:
    advice = "Ask the model for a summary, or have `truncation: auto` drop the oldest turns."
    raise invalid(None, f"/v1/responses/compact is not served. {advice}", "unsupported_route")


async def _read(
    shape: type[ResponseRequest], storage: ResponseStorage, exchange: Exchange, caller: Caller
) -> tuple[ResponseRequest, ResolvedInput]:
    request, size = await exchange.parse(caller, shape, lambda body, size: (body, size))
    if request.refers_to_stored:
        await caller.charge_request()  # a few bytes of request can load megabytes
    return request, await storage.resolve(caller.record, request.previous_response_id, request.items, size)


class _Retrieval(Struct):
    stream: bool = False


class _Page(Struct):
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


async def get_response(storage: ResponseStorage, exchange: Exchange, caller: Caller) -> Json:
    id_ = await _id_of(exchange, caller)
    if convert(exchange.query, _Retrieval, strict=False).stream:
        raise unsupported("stream", "a stored response is complete, and comes as one body")
    return await storage.response(caller.record, id_)


async def list_input_items(storage: ResponseStorage, exchange: Exchange, caller: Caller) -> Json:
    id_ = await _id_of(exchange, caller)
    page, items = convert(exchange.query, _Page, strict=False), await storage.input_items(caller.record, id_)
    return _page_of(await caller.run(partial(listed_items, items, id_)), page)


async def delete_response(storage: ResponseStorage, exchange: Exchange, caller: Caller) -> Json:
    await storage.delete(caller.record, id_ := await _id_of(exchange, caller))
    return {"id": id_, "object": "response", "deleted": True}


async def _id_of(exchange: Exchange, caller: Caller) -> str:
    await caller.charge_request()
    return str(exchange.scope["path_params"]["id"])


def _page_of(items: list[Json], page: _Page) -> Json:
    items = items if page.order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if page.after is not None and page.after not in ids:
        raise invalid("after", "is not the id of one of this response's input items")
    start = 0 if page.after is None else ids.index(page.after) + 1
    data = items[start : start + page.limit]
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return {"object": "list", "data": data, "has_more": start + page.limit < len(items)} | ends
