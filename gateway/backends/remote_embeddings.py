"""OpenAI's /v1/embeddings with ids in and base64 out, as both vLLM and llama.cpp serve it."""

from typing import Any, TypeVar

from msgspec import Struct

from gateway.backends.base import BackendError
from gateway.backends.remote import RemoteBackend
from gateway.types.pooling import Batch, Pooled


class PromptUsage(Struct):
    prompt_tokens: int


class Indexed(Struct, gc=False):
    index: int


class _Embedding(Indexed, gc=False):
    embedding: bytes


class _Embeddings(Struct):
    data: list[_Embedding]
    usage: PromptUsage


Item = TypeVar("Item", bound=Indexed)


async def embed(backend: RemoteBackend, batch: Batch, **fields: Any) -> Pooled:
    body = {"input": [each.ids for each in batch.inputs], "encoding_format": "base64", **fields}
    reply = await backend.post("/v1/embeddings", _Embeddings, body, batch.traceparent)
    return Pooled([item.embedding for item in in_order(reply.data)], reply.usage.prompt_tokens)


def in_order(items: list[Item]) -> list[Item]:
    ordered = sorted(items, key=lambda item: item.index)
    if [item.index for item in ordered] != list(range(len(items))):
        raise BackendError("the reply does not have one result for each input")
    return ordered
