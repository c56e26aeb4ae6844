"""`sglang serve`, through /generate with ids in and out."""

import math
import random
import re
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.backends.base import BackendError, BusyError, EngineInfo, Load, Refusal, RejectedError
from gateway.backends.http import error_for
from gateway.backends.keywords import ignored_keyword
from gateway.backends.remote import ErrorEvent, RemoteBackend, Size, Tokens
from gateway.backends.xgrammar import for_xgrammar, schema_notices, structural_tag
from gateway.grammar.schemas import regex_of
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta, Generation, Logprobs, Sampling, Schema
from gateway.types.notice import Notices

_PATH = "/generate"
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAME_NAMES = ("min_p", *_PENALTIES, "logit_bias", "ignore_eos")
_CHANGE_SCORES = (*_PENALTIES, "logit_bias", "min_tokens")
_MAX_REPETITION_PENALTY = 2
_PROMPT_MARGIN = 6  # between its longest prompt and its context. Whatever more it keeps free is for draft tokens
_STRICT_LOADING = "with --lora-strict-loading, the first request for an adapter that does not fit ends the server"


class _Scheduler(Struct):
    effective_max_running_requests_per_dp: Size


class _Server(Struct):
    max_req_len: Size
    max_req_input_len: Size
    internal_states: list[_Scheduler]
    incremental_streaming_output: bool = False
    lora_strict_loading: bool = False
    sampling_backend: str | None = None
    speculative_algorithm: str | None = None
    enable_deterministic_inference: bool = False
    startup_time: Any = None  # tells one process from the next


class _Model(Struct):
    model_path: str


class _Load(Struct):
    num_running_reqs: int
    num_waiting_reqs: int


class _Loads(Struct):
    loads: list[_Load]


class _Scored(Struct, array_like=True, gc=False):
    logprob: float | None  # None: minus infinity, or the prompt's first token
    id: int


class _Finish(Struct):
    type: str
    matched: Any = None
    message: str | None = None
    status_code: int | None = None


# The lists stay unparsed, since an event may repeat all that the earlier ones had.
class _Meta(Struct, gc=False):
    finish_reason: _Finish | None = None
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int | None = None
    output_token_logprobs: Raw = Raw(b"[]")
    output_top_logprobs: Raw = Raw(b"[]")
    input_token_logprobs: Raw = Raw(b"[]")
    input_top_logprobs: Raw = Raw(b"[]")


class _Event(Struct, gc=False):
    output_ids: Raw = Raw(b"[]")
    meta_info: _Meta | None = None
    error: ErrorEvent | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_chosen = msgspec.json.Decoder(list[_Scored]).decode
_decode_top = msgspec.json.Decoder(list[list[_Scored] | None]).decode


class SglangBackend(RemoteBackend):
    supported = ("prompt_logprobs", "regex", "choice", "grammar", "min_tokens", "ignore_eos", "cache_salt")
    forbids_tokens = True
    adapter_fix = "Start SGLang with --enable-lora --lora-paths NAME=PATH, and without --lora-strict-loading."
    grammar_fix = "Start SGLang with its default --grammar-backend, xgrammar."
    _server: _Server | None = None
    _rows = 0

    async def start(self) -> EngineInfo:
        adapters = frozenset(model.id for model in await self.served_models() if model.parent)
        server = await self.ask("/server_info", _Server)
        if server != self._server:
            self._rows, self._server = await self._embedding_rows(), server
        return EngineInfo(
            context_length=min(server.max_req_len, server.max_req_input_len + _PROMPT_MARGIN),
            max_prompt_tokens=server.max_req_input_len,
            slots=sum(each.effective_max_running_requests_per_dp for each in server.internal_states),
            source=(await self.ask("/model_info", _Model)).model_path,
            adapters=frozenset() if server.lora_strict_loading else adapters,
            adapter_errors=dict.fromkeys(adapters, _STRICT_LOADING) if server.lora_strict_loading else {},
            embedding_rows=self._rows,
        )

    async def _embedding_rows(self) -> int:
        """A prompt with an id beyond them ends the server. It names their number only when it refuses a bias."""
        try:
            await self.ask(_PATH, Raw, {"input_ids": [0], "sampling_params": {"logit_bias": {-1: 0}}})
        except RejectedError as error:
            if last := re.search(r"\[0, (\d{1,9})\]", error.detail):
                return int(last[1]) + 1
        raise BackendError("the server does not say how many token ids it takes; the gateway needs SGLang 1.0")

    async def check_health(self) -> None:
        await self._probe("/ready", bytes)  # /health generates, which takes a second

    async def reported_load(self) -> Load | None:
        loads = (await self.ask("/v1/loads?include=core", _Loads)).loads
        running, waiting = sum(each.num_running_reqs for each in loads), sum(each.num_waiting_reqs for each in loads)
        return Load(running, waiting) if loads else None

    async def tokenize(self, text: str) -> list[int]:
        return (await self.ask("/tokenize", Tokens, {"prompt": text, "add_special_tokens": False})).tokens

    async def tokenize_chat(self, chat: Conversation) -> list[int] | None:
        if chat.tools:  # it adds fields of its own to them
            return None
        body = {"messages": chat.messages, "chat_template_kwargs": chat.template_kwargs}
        return (await self.ask("/tokenize", Tokens, body)).tokens

    def refusal(self, sampling: Sampling) -> Refusal | None:
        if sampling.repetition_penalty > _MAX_REPETITION_PENALTY:
            return Refusal("repetition_penalty", f"sglang takes at most {_MAX_REPETITION_PENALTY}")
        return super().refusal(sampling) or ignored_keyword(sampling.schema, "sglang", lambda _: ())

    def enforced(self, schema: Schema) -> Schema:
        return for_xgrammar(schema)

    def notices(self, sampling: Sampling) -> Notices:
        notices = schema_notices(sampling.schema)
        if sampling.repetition_penalty != 1:
            notices = (*notices, "prompt_not_penalized")
        if sampling.logprobs is not None and sampling.changes_scores(_CHANGE_SCORES):
            notices = (*notices, "logprobs_processed")
        return notices

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        server, sampling = self._server, generation.sampling
        assert server is not None
        if max(generation.ids) >= self._rows:
            raise RejectedError(f"the prompt has a token beyond the model's {self._rows} embeddings")
        # Under `ignore_eos` it ignores stop ids too, so the gateway must see them in time.
        in_parts = generation.streamed or (sampling.ignore_eos and bool(sampling.stop_token_ids))
        body = _body(generation, _sampler(sampling, server, self._rows), in_parts)
        reply = _Reply(generation, is_cumulative=not server.incremental_streaming_output)
        async with self.http.generation(_PATH, body, generation.traceparent) as call:
            while True:
                for data in await call.events():
                    if reply.read(data):
                        yield reply.take()
                        return
                if in_parts and reply.ids:
                    yield reply.take()


def _sampler(sampling: Sampling, server: _Server, rows: int) -> dict[str, Any]:
    """SGLang picks one sampler for a whole batch. These values keep the request right under any of them."""
    if server.speculative_algorithm and not server.enable_deterministic_inference and sampling.uses("seed"):
        raise RejectedError("with speculative decoding, SGLang needs --enable-deterministic-inference for a `seed`")
    # Where a grammar allows no token, torch's sampler raises and ends the server. The seeded one does not.
    may_raise = sampling.is_constrained and server.sampling_backend == "pytorch"
    seed = sampling.seed
    if seed is None and (may_raise or server.enable_deterministic_inference):  # the latter gives all the same seed
        seed = random.getrandbits(63)
    if may_raise and (sampling.temperature == 0 or sampling.top_k == 1):  # greedy in a form whose seed counts
        return {"temperature": sampling.temperature or 1, "top_p": 1e-9, "top_k": 2, "sampling_seed": seed}
    # A seed draws other tokens once any request in the batch has a top_k. With one of its own, that always holds.
    top_k = sampling.top_k or (-1 if seed is None else rows)
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": top_k, "sampling_seed": seed}


def _body(generation: Generation, sampler: dict[str, Any], in_parts: bool) -> dict[str, Any]:
    """All values, always: --preferred-sampling-params fills the others.

    It is always a stream. Only there does a full queue differ from other faults, and SGLang sees sooner that we left.
    """
    sampling = generation.sampling
    parameters = {name: getattr(sampling, name) for name in _SAME_NAMES} | {
        **sampler,
        "max_new_tokens": generation.max_tokens,
        "min_new_tokens": min(sampling.min_tokens, generation.max_tokens),
        "stop_token_ids": list(sampling.stop_ids(generation.stop_ids)),
        "stop": None,
        "stop_regex": None,
        "structural_tag": None if sampling.schema is None else structural_tag(sampling.schema),
        "regex": regex_of(sampling),
        "ebnf": sampling.grammar,
        "stream_interval": generation.tokens_per_delta if in_parts else generation.max_tokens,
    }
    body = {"input_ids": generation.ids, "sampling_params": parameters, "stream": True}
    body.update(lora_path=generation.adapter, cache_salt=sampling.cache_salt)
    if sampling.logprobs is not None or sampling.prompt_logprobs is not None:
        body.update(return_logprob=True, top_logprobs_num=max(sampling.logprobs or 0, sampling.prompt_logprobs or 0))
        body["logprob_start_len"] = -1 if sampling.prompt_logprobs is None else 0
    return body


class _Reply:
    """Gathers what is new in each event of a stream."""

    def __init__(self, generation: Generation, is_cumulative: bool) -> None:
        self.ids: list[int] = []
        self._generation, self._is_cumulative = generation, is_cumulative
        self._logprobs: list[Logprobs] = []
        self._of_prompt: list[Logprobs] | None = None
        self._meta = _Meta()
        self._lengths = [0, 0, 0]  # of the last event's three lists, in bytes

    def read(self, data: bytes) -> bool:
        """Gives whether that was the last event."""
        event, sampling = _decode_event(data), self._generation.sampling
        if (meta := event.meta_info) is None:
            error = event.error or ErrorEvent("an event has no meta_info")
            raise error_for(error.code, _PATH, error.message.encode())
        if meta.finish_reason:
            _raise_if_failed(meta.finish_reason)
        ids, earlier = _decode_ids(self._new(0, event.output_ids)), self._meta.completion_tokens
        if earlier + len(ids) != meta.completion_tokens:
            raise BackendError("the stream's ids do not add up to its count")
        self.ids += ids
        self._meta = meta
        if sampling.logprobs is not None:
            self._logprobs += _logprobs(
                self._new(1, meta.output_token_logprobs), self._new(2, meta.output_top_logprobs)
            )
        if sampling.prompt_logprobs is not None and not earlier:
            self._of_prompt = _logprobs(meta.input_token_logprobs, meta.input_top_logprobs)[1:]
        return meta.finish_reason is not None

    def take(self) -> Delta:
        meta, ids, logprobs, of_prompt = self._meta, self.ids, self._logprobs, self._of_prompt
        self.ids, self._logprobs, self._of_prompt = [], [], None
        finish: Any = meta.finish_reason and meta.finish_reason.type
        return Delta(ids, logprobs or None, finish, meta.prompt_tokens, meta.cached_tokens, prompt_logprobs=of_prompt)

    def _new(self, which: int, items: Raw) -> bytes | Raw:
        """Of a list that grows from event to event, only the new end, so that nothing is parsed twice."""
        seen, self._lengths[which] = self._lengths[which], len(items)
        if not self._is_cumulative or seen <= len("[]"):
            return items
        rest = bytes(memoryview(items)[seen - 1 :])  # from where the bracket was
        if rest[:1] not in (b",", b"]"):
            raise BackendError("an event does not extend the one before it")
        return b"[" + rest.removeprefix(b",")


def _raise_if_failed(finish: _Finish) -> None:
    if finish.status_code == 503:
        raise BusyError("SGLang is overloaded", finish.message)
    if "Grammar accept_token failed" in (finish.message or ""):  # a 500, which would cast doubt on a healthy replica
        raise RejectedError("the grammar came to a point where it allows no token")
    if finish.status_code:
        raise error_for(finish.status_code, _PATH, (finish.message or "").encode())
    # We send no stop string. It names one when the sampler broke, and makes up an end token.
    if finish.type not in ("stop", "length") or isinstance(finish.matched, str):
        raise BackendError("SGLang gave up on the generation", finish.message or finish.matched or finish.type)


def _logprobs(of_chosen: bytes | Raw, of_top: bytes | Raw) -> list[Logprobs]:
    chosen = _decode_chosen(of_chosen)
    return [
        Logprobs(_logprob(token), [(other.id, _logprob(other)) for other in top or ()])
        for token, top in zip(chosen, _decode_top(of_top) or [None] * len(chosen), strict=True)
    ]


def _logprob(token: _Scored) -> float:
    return -math.inf if token.logprob is None else token.logprob
