"""`vllm serve`, with ids in and out: through /v1/completions, or with images through /inference/v1/generate."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from gateway.backends.backlog import absorb
from gateway.backends.base import BackendError, EngineInfo, Refusal, RejectedError
from gateway.backends.http import error_for
from gateway.backends.keywords import ignored_keyword
from gateway.backends.remote import ErrorEvent, RemoteBackend, Tokens
from gateway.backends.remote_embeddings import Indexed, PromptUsage, embed, in_order
from gateway.backends.vllm_common import SUPPORTED, beyond_limits, finish_of, sampling_arguments, text_constraint
from gateway.backends.xgrammar import for_xgrammar, schema_notices, structural_tag
from gateway.model.image_files import data_url
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta, Generation, Logprobs, Sampling, Schema
from gateway.types.image import Image
from gateway.types.notice import Notices
from gateway.types.pooling import Batch, Pooled, pack


class _Ranked(Struct):
    token_id: int
    logprob: float
    top_logprobs: "tuple[_Ranked, ...]" = ()


class _Logprobs(Struct):
    token_logprobs: list[float | None] = []  # None for the first token of an echoed prompt
    top_logprobs: list[dict[str, float] | None] = []
    content: list[_Ranked] | None = None  # in place of those two, on the route for images


class _Choice(Struct, gc=False):
    text: str = ""
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = Raw()  # only counted, so not parsed
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct, gc=False):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: ErrorEvent | None = None


class _Score(Indexed, gc=False):
    score: float


class _Scores(Struct):
    data: list[_Score]
    usage: PromptUsage


class _Class(Indexed, gc=False):
    probs: list[float]


class _Classes(Struct):
    data: list[_Class]
    usage: PromptUsage


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_PATH, _IMAGES_PATH = "/v1/completions", "/inference/v1/generate"
_METRICS_SECONDS = 1
_NULL_BYTES = len("null")
_NO_BIAS = "not yet supported with speculative decoding"
# Words with which only an older server refuses what we send.
_TOO_OLD = {
    "top_k must be -1": "the gateway needs vLLM 0.10.2 or later",
    "'text_1'": "reranking needs vLLM 0.16 or later",
}


class VllmHttpBackend(RemoteBackend):
    options = (*RemoteBackend.options, "model")
    tasks = ("generate", "embed", "rerank")
    takes_pairs_as_text = True
    supported = SUPPORTED
    load_gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
    adapter_fix = "Start `vllm serve` with --enable-lora --lora-modules NAME=PATH."
    cached_tokens_fix = "Start `vllm serve` with --enable-prompt-tokens-details."
    takes_images = True
    forbids_tokens = True
    images_fix = "Use a vLLM later than 0.20, and start it with --enable-scale-out and with no limit of 0 images."
    grammar_fix = (
        "Use vLLM 0.11.1 or later with the xgrammar backend, and beside a reasoning parser set "
        "`enable_in_reasoning` in --structured-outputs-config."
    )
    _served_name = ""

    async def start(self) -> EngineInfo:
        served = await self.served_models()
        wanted = self.context.config.model or self.context.model.model
        matches = [model for model in served if wanted in (model.id, model.root)]
        bases = [model for model in served if not model.parent]
        if not matches and (self.context.config.model or len(bases) != 1):
            names = ", ".join(model.id for model in served)
            raise BackendError(f"the server has no model {wanted}; set the backend's `model` to one of these", names)
        model = (matches or bases)[0]
        # A LoRA adapter has no length of its own.
        length = model.max_model_len or next((m.max_model_len for m in served if m.max_model_len), None)
        if length is None:
            raise BackendError("/v1/models has no max_model_len, so this is not `vllm serve`; check `type`")
        if not self._served_name:
            self.forbids_tokens = not await self._speculates()
        self._served_name = model.id
        adapters = frozenset(each.id for each in served if each.parent)
        return EngineInfo(context_length=length, adapters=adapters, source=None if model.parent else model.root)

    async def _speculates(self) -> bool:
        """With speculative decoding it refuses a bias. Only its metrics show that, and they may be slow or off."""
        with suppress(BackendError, TimeoutError):
            async with asyncio.timeout(_METRICS_SECONDS):
                return await self._probe("/metrics", lambda page: b"vllm:spec_decode_" in page)
        return False

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._served_name, "prompt": text, "add_special_tokens": False}
        return (await self.ask("/tokenize", Tokens, body)).tokens

    async def tokenize_chat(self, chat: Conversation) -> list[int]:
        body = {"messages": chat.messages, "tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
        return (await self.ask("/tokenize", Tokens, body | {"model": self._served_name})).tokens

    async def count_image(self, image: Image) -> int:
        content = [{"type": "image_url", "image_url": {"url": data_url(image)}}]
        body = {"model": self._served_name, "messages": [{"role": "user", "content": content}]}
        return len((await self.post("/tokenize", Tokens, body)).tokens)

    def refusal(self, sampling: Sampling) -> Refusal | None:
        refusal = super().refusal(sampling) or beyond_limits(sampling)
        return refusal or ignored_keyword(sampling.schema, "vllm-http", lambda _: ())

    def enforced(self, schema: Schema) -> Schema:
        return for_xgrammar(schema)

    def notices(self, sampling: Sampling) -> Notices:
        return schema_notices(sampling.schema)

    def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        is_scored = generation.streamed and generation.sampling.prompt_logprobs is not None
        return self._scored_stream(generation) if is_scored else self._generate(generation)

    async def _scored_stream(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """vLLM 0.33's Rust front end scores a prompt only in a whole reply, so there it takes a second request."""
        async with aclosing(self._generate(generation)) as deltas:
            is_owed = True
            async for delta in deltas:
                is_owed &= delta.prompt_logprobs is None
                if is_owed and (delta.ids or delta.finish):
                    is_owed, whole = False, replace(generation, max_tokens=1, streamed=False)
                    (scored,) = [each async for each in self._generate(whole)]
                    delta = replace(delta, prompt_logprobs=scored.prompt_logprobs)
                yield delta

    async def _generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        path, body = _PATH, self._body(generation)
        if generation.images:  # /v1/completions would drop them
            path, body = _IMAGES_PATH, _with_images(body, generation)
        async with self._reading_refusals(), self.http.generation(path, body, generation.traceparent) as call:
            if not generation.streamed:
                reply = _decode_chunk(await call.read())
                if not reply.choices or not reply.choices[0].finish_reason:
                    raise BackendError("the reply has no finished choice")
                yield _delta(reply.choices[0], reply.usage)
                return
            stream = _Stream(generation, path)
            while not stream.is_done:
                for delta in stream.deltas_in(await call.events()):
                    yield delta
            if stream.error:
                raise stream.error

    @asynccontextmanager
    async def _reading_refusals(self) -> AsyncIterator[None]:
        try:
            yield
        except RejectedError as error:
            self.forbids_tokens &= _NO_BIAS not in error.detail  # it speculates, after all
            if need := next((need for words, need in _TOO_OLD.items() if words in error.detail), None):
                raise RejectedError(f"{error.summary}; {need}", error.detail) from None
            raise

    async def pool(self, batch: Batch) -> Pooled:
        fields: dict[str, object] = {"model": self._served_name, "use_activation": batch.normalize}
        if self.context.pooler.task == "embed":
            return await embed(self, batch, **fields)
        if pairs := [each.texts for each in batch.inputs if each.texts]:
            queries, documents = zip(*pairs, strict=True)
            body = fields | {"queries": queries, "documents": documents}
            async with self._reading_refusals():
                scores = await self.post("/score", _Scores, body, batch.traceparent)
            return Pooled([pack([item.score]) for item in in_order(scores.data)], scores.usage.prompt_tokens)
        # This route takes ids, and gives them all the type 0.
        body = fields | {"input": [each.ids for each in batch.inputs]}
        classes = await self.post("/classify", _Classes, body, batch.traceparent)
        return Pooled([pack(item.probs) for item in in_order(classes.data)], classes.usage.prompt_tokens)

    def _body(self, generation: Generation) -> dict[str, Any]:
        body, sampling = sampling_arguments(generation), generation.sampling
        body.update(model=generation.adapter or self._served_name, prompt=generation.ids, return_token_ids=True)
        if generation.streamed:
            body.update(stream=True, stream_options={"include_usage": True})
            if generation.tokens_per_delta > 1:  # older servers ignore it
                body["stream_interval"] = generation.tokens_per_delta
        body.update({name: getattr(sampling, name) for name in ("priority", "cache_salt") if sampling.uses(name)})
        if sampling.prompt_logprobs is not None:  # a stream refuses the field `prompt_logprobs`
            body.update(echo=True, logprobs=max(sampling.prompt_logprobs, sampling.logprobs or 0))
        if body["logprobs"] is not None:
            body["return_tokens_as_token_ids"] = True
        if constraint := text_constraint(sampling):
            body["structured_outputs"] = constraint
        if sampling.schema is not None:
            body["structured_outputs"] = {"structural_tag": structural_tag(sampling.schema)}
        return body


class _Stream:
    """Turns events into deltas. The tokens of one read go on together, and the last one waits for the usage."""

    def __init__(self, generation: Generation, path: str) -> None:
        self.is_done = False
        self.error: BackendError | None = None  # to raise after the tokens that came before it
        self._path = path
        self._stop_ids, self._left = generation.sampling.stop_ids(generation.stop_ids), generation.max_tokens
        self._last: Delta | None = None  # the Rust front end sends its finish in an event of its own

    def deltas_in(self, events: list[bytes]) -> list[Delta]:
        deltas: list[Delta] = []
        for data in events:
            if self._last and data.strip() == b"[DONE]":
                self.is_done = True
                return [*deltas, self._last]
            chunk = _decode_chunk(data)
            if chunk.error:
                self.is_done, self.error = True, error_for(chunk.error.code, self._path, chunk.error.message.encode())
                break
            delta = _delta(chunk.choices[0], chunk.usage) if chunk.choices else None
            if (last := self._last) and (last.finish or not (delta and delta.ids)):
                if delta and delta.ids:
                    raise BackendError("the stream goes on after its finish")
                last = replace(last, finish=last.finish or (delta.finish if delta else None))
                self._last = _with_usage(last, chunk.usage) if chunk.usage else last
            elif delta:
                if last:
                    deltas.append(last)
                    self._last = None
                self._left -= len(delta.ids)
                if delta.finish or (delta.ids and (self._left == 0 or delta.ids[-1] in self._stop_ids)):
                    self._last = delta
                elif not (deltas and absorb(deltas[-1], delta)):
                    deltas.append(delta)
        return deltas


def _with_images(completion: dict[str, Any], generation: Generation) -> dict[str, Any]:
    """A completion's body, in the form of the route that takes ids and images."""
    sampling = sampling_arguments(generation) | {"structured_outputs": completion.get("structured_outputs")}
    body = {name: value for name, value in completion.items() if name in ("model", "priority", "cache_salt")}
    body.update(token_ids=generation.ids, sampling_params=sampling | {"detokenize": False})
    body["content_parts"] = [{"type": "image_url", "url": data_url(image)} for image in generation.images]
    if generation.streamed:  # the first event then has the prompt's count
        body.update(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    return body


def _delta(choice: _Choice, usage: _Usage | None) -> Delta:
    is_plain = not (usage or choice.logprobs or choice.finish_reason or len(choice.prompt_token_ids) > _NULL_BYTES)
    if is_plain and choice.token_ids:  # nearly every token
        return Delta(choice.token_ids)
    if choice.token_ids is None and choice.text:
        raise BackendError("the server ignores return_token_ids; it needs vLLM 0.10.2 or later")
    ids, logprobs, of_prompt = choice.token_ids or [], None, None
    if choice.logprobs and (content := choice.logprobs.content):
        logprobs = [Logprobs(at.logprob, [(top.token_id, top.logprob) for top in at.top_logprobs]) for at in content]
    elif choice.logprobs:
        logprobs = [
            Logprobs(chosen, [(int(token.partition("token_id:")[2]), p) for token, p in (top or {}).items()])
            for chosen, top in zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True)
            if chosen is not None
        ]
        if choice.logprobs.token_logprobs[:1] == [None]:
            echoed = len(logprobs) - len(ids)
            of_prompt, logprobs = logprobs[:echoed], logprobs[echoed:]
    finish = finish_of(choice.finish_reason) if choice.finish_reason else None
    delta = Delta(ids, logprobs, finish, prompt_logprobs=of_prompt)
    if usage:
        return _with_usage(delta, usage)
    if len(choice.prompt_token_ids) > _NULL_BYTES:  # a stream that is left early never gets to its usage
        return replace(delta, prompt_tokens=bytes(choice.prompt_token_ids).count(b",") + 1)
    return delta


def _with_usage(delta: Delta, usage: _Usage) -> Delta:
    details = usage.prompt_tokens_details
    return replace(delta, prompt_tokens=usage.prompt_tokens, cached_tokens=details and details.cached_tokens)
