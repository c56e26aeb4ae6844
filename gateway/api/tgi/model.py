"""/info, and /tokenize in TGI's shape."""

from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import chain, pairwise
from typing import ClassVar

import msgspec
from msgspec import Raw, Struct

from gateway.access.caller import Caller
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Json
from gateway.api.http.unread import ReadAs
from gateway.api.shapes import MAX_STOPS
from gateway.api.tgi.errors import tgi_error
from gateway.api.tgi.generate import MAX_BEST_OF, GenerateRequest
from gateway.fleet.fleet import Fleet
from gateway.fleet.served import ChatModel
from gateway.fleet.tasks import for_task
from gateway.model.vocabulary import Vocabulary
from gateway.pipeline.counting import prompt_for
from gateway.types.errors import no_replica
from gateway.types.job import Job, Texts


async def info(fleet: Fleet, _: Exchange, caller: Caller) -> Json:
    model = fleet.find("", caller.key)
    if (window := model.widest_window) is None:
        raise no_replica("No replica of this model has reported its limits yet.")
    files = model.tokenizer.files
    return {
        "model_id": model.config.model if files.commit else model.config.name,  # not a folder of this machine
        "model_sha": files.commit,
        "model_pipeline_tag": "text2text-generation" if files.is_encoder_decoder else "text-generation",
        "max_concurrent_requests": model.capacity + model.config.routing.queue_size,
        "max_best_of": MAX_BEST_OF,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": window.max_prompt_tokens,
        "max_total_tokens": window.context_length,
        "validation_workers": 1,
        "max_client_batch_size": 1,
        "router": "verbatim-gateway",
        "version": version("verbatim-gateway"),
    }


class _Inputs(Struct):
    inputs: Raw


class _ModelChoice(Struct):
    adapter_id: str | None = None


class _TokenizeRequest(GenerateRequest, kw_only=True):
    read_as: ClassVar[ReadAs] = {"parameters": _ModelChoice}


def has_inputs(body: bytes) -> bool:
    """Whether a body for /tokenize is TGI's. vLLM has a route of the same name."""
    with suppress(ValueError, RecursionError):
        return b'"inputs"' in body and bool(msgspec.json.decode(body, type=_Inputs))
    return False


async def tokenize_inputs(fleet: Fleet, exchange: Exchange, caller: Caller) -> list[Json]:
    exchange.error_format = tgi_error
    request, size = await exchange.parse(caller, _TokenizeRequest, lambda body, size: (body, size))
    job = Job(model=request.model_name, input=Texts([request.inputs]), size=size, prompt_parameter="prompt")
    model, prompt = await prompt_for(fleet, job, caller)
    # An embedder's prefix would shift every token's place.
    vocabulary = for_task(model, ChatModel, "generate", model.config.name).prompter.vocabulary
    return await caller.run(partial(_with_offsets, prompt.ids, request.inputs, vocabulary))


def _with_offsets(ids: list[int], text: str, vocabulary: Vocabulary) -> list[Json]:
    """Each token with its place in the text, in bytes. One that the tokenizer adds, such as BOS, has none."""
    (encoding,) = vocabulary.reference.encode_batch([text], add_special_tokens=False)
    before = 0 if ids[: len(encoding.ids)] == encoding.ids else len(vocabulary.special_prefix)
    spans = [(0, 0)] * before + encoding.offsets
    spans += [(0, 0)] * (len(ids) - len(spans))
    byte_at = {0: 0}
    for previous, at in pairwise(sorted({0, *chain.from_iterable(spans)})):
        byte_at[at] = byte_at[previous] + len(text[previous:at].encode())
    return [
        {"id": id_, "text": text[start:stop], "start": byte_at[start], "stop": byte_at[stop]}
        for id_, (start, stop) in zip(ids, spans, strict=True)
    ]
