"""llama.cpp's `llama-server`, through /completion with ids in."""

from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Struct

from gateway.backends.base import Delta, EngineInfo, Generation, Refusal, Sampling, Schema
from gateway.backends.grammar import ignored_keyword
from gateway.backends.remote import RemoteBackend, error_for

_RANDOM_SEED = 2**32 - 1
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class _Settings(Struct):
    n_ctx: int


class _Props(Struct):
    default_generation_settings: _Settings
    total_slots: int | None = None


class _Tokens(Struct):
    tokens: list[int]


class _Timings(Struct):
    cache_n: int | None = None


class _Error(Struct):
    message: str = ""
    code: int = 500


class _Event(Struct, gc=False):
    content: str = ""
    tokens: tuple[int, ...] = ()
    tokens_predicted: int = 0
    tokens_evaluated: int | None = None
    stop: bool = False
    stop_type: str | None = None
    timings: _Timings | None = None
    error: _Error | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class LlamaCppBackend(RemoteBackend):
    # Its stream has no event for a token that ends inside a character, so no id or logprob either.
    cannot_honour = ("logprobs", "return_token_ids")

    async def start(self) -> EngineInfo:
        props = await self.ask("/props", _Props)
        return EngineInfo(context_length=props.default_generation_settings.n_ctx, slots=props.total_slots)

    async def tokenize(self, text: str) -> list[int]:
        return (await self.ask("/tokenize", _Tokens, {"content": text})).tokens

    def refusal(self, sampling: Sampling) -> Refusal | None:
        return super().refusal(sampling) or ignored_keyword(sampling.schema, "llamacpp", _ignored)

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        async with self.post("/completion", _body(generation), generation.traceparent) as call:
            reported = 0
            ids: list[int] = []
            while True:
                for data in await call.events():
                    event = _decode_event(data)
                    if event.error:
                        raise error_for(event.error.code, "/completion", event.error.message.encode())
                    held = bool(ids)
                    ids += self._ids_of(event, event.tokens_predicted - reported - len(ids))
                    unreported = event.tokens_predicted - reported - len(ids)
                    if event.stop:
                        cached = event.timings.cache_n if event.timings else None
                        finish: Any = "length" if event.stop_type == "limit" else "stop"
                        yield Delta(ids, None, finish, event.tokens_evaluated, cached, unreported)
                        return
                    # The last token waits for the closing event, which has the usage.
                    last = event.tokens_predicted >= generation.max_tokens or not generation.stop_ids.isdisjoint(ids)
                    if held or not last:
                        yield Delta(ids, None, None, event.tokens_evaluated, None, unreported)
                        reported, ids = event.tokens_predicted, []

    def _ids_of(self, event: _Event, count: int) -> list[int]:
        """A character of several tokens arrives with the last id alone. The others are spelt from its text."""
        if count <= len(event.tokens) or not event.content:
            return list(event.tokens)
        vocabulary = self.context.vocabulary
        text, tail = event.content.encode(), b"".join(map(vocabulary.bytes_of, event.tokens))
        if text.endswith(tail):
            return [*vocabulary.spell(text.removesuffix(tail)), *event.tokens]
        return vocabulary.spell(text)


def _body(generation: Generation) -> dict[str, Any]:
    """All samplers are named, because the server's defaults for top_k, top_p and min_p are not neutral."""
    sampling = generation.sampling
    body: dict[str, Any] = {
        "prompt": generation.ids,
        "n_predict": generation.max_tokens,
        "stream": True,
        "return_tokens": True,
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
        "logit_bias": list((sampling.logit_bias or {}).items()),
    }
    if sampling.schema is not None:
        body["json_schema"] = sampling.schema
    return body


def _ignored(schema: Schema) -> tuple[str, ...]:
    keywords = ("multipleOf", "patternProperties", "minProperties", "maxProperties")
    return keywords if schema.get("type") == "integer" else keywords + _BOUNDS
