"""Hugging Face's Text Generation Inference. It takes text, and adds the tokenizer's BOS by itself."""

import math
from collections import deque
from collections.abc import AsyncGenerator
from ctypes import c_float
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.backends.base import BackendError, BusyError, EngineInfo, Refusal, RejectedError
from gateway.backends.remote import RemoteBackend, Size
from gateway.backends.tgi_grammar import for_tgi, grammar_refusal, is_narrowed
from gateway.grammar.schemas import regex_of
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta, Generation, Logprobs, Sampling
from gateway.types.notice import Notices

_ROUND = 1024  # TGI generates in rounds of this many tokens, and its grammar starts again in each
_MAX_TOP_TOKENS = 5  # TGI's default, which /info does not report
_CHANGE_SCORES = ("top_k", "top_p", "typical_p", "repetition_penalty", "scaled_frequency_penalty", "watermark")


class _Info(Struct):
    max_total_tokens: Size
    model_id: str | None = None
    max_stop_sequences: int = 4
    max_concurrent_requests: Size | None = None
    max_input_tokens: Size | None = None


class _Token(Struct, gc=False):
    id: int
    logprob: float | None = None


class _Chat(Struct):
    tokenize_response: list[_Token]


class _Details(Struct):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    input_length: int | None = None
    prefill: list[_Token] | None = None
    tokens: list[_Token] | None = None
    top_tokens: list[list[_Token]] | None = None


class _Reply(Struct):
    details: _Details


class _Event(Struct, gc=False):
    token: _Token | None = None
    top_tokens: list[_Token] | None = None
    details: _Details | None = None
    error: str | None = None
    error_type: str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_reply = msgspec.json.Decoder(_Reply).decode


class TgiBackend(RemoteBackend):
    takes_text = True
    grammar_fix = "Start TGI without --disable-grammar-support."
    hides_adapters = True
    adapter_fix = (
        "Start TGI with --lora-adapters NAME=PATH. If it has the adapter, and that changes the model very little, "
        "add `adapters` to `accept`."
    )
    default_concurrency = 128
    # TGI has a frequency_penalty, but it counts the prompt and divides by the length: not OpenAI's.
    unsupported = ("presence_penalty", "frequency_penalty", "logit_bias", "min_p")
    supported = ("typical_p", "scaled_frequency_penalty", "watermark", "prompt_logprobs", "regex", "choice")
    load_gauges = ("tgi_batch_current_size", "tgi_queue_size")
    _max_stops = 4

    async def start(self) -> EngineInfo:
        info = await self.ask("/info", _Info)
        self._max_stops = info.max_stop_sequences
        return EngineInfo(
            context_length=info.max_total_tokens,
            max_prompt_tokens=info.max_input_tokens,
            max_grammar_tokens=_ROUND,
            slots=info.max_concurrent_requests,
            source=info.model_id,
        )

    async def tokenize(self, text: str) -> list[int]:
        return [token.id for token in await self.ask("/tokenize", list[_Token], {"inputs": text})]

    async def tokenize_chat(self, chat: Conversation) -> list[int] | None:
        if chat.tools or chat.template_kwargs:  # it rewrites the first, and ignores the second
            return None
        reply = await self.ask("/chat_tokenize", _Chat, {"messages": chat.messages})
        return [token.id for token in reply.tokenize_response]

    async def prefill(self, text: str) -> list[int] | None:
        return [token.id for token in await self._prefill(text)] or None

    async def _prefill(self, text: str | None, adapter: str | None = None) -> list[_Token]:
        parameters: dict[str, Any] = {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        if adapter:
            parameters["adapter_id"] = adapter
        prefill = (await self.post("/generate", _Reply, {"inputs": text, "parameters": parameters})).details.prefill
        # Empty without --enable-prefill-logprobs. For T5 and its kind it shows the decoder's input.
        return prefill if prefill and not self.context.files.is_encoder_decoder else []

    async def _prompt_logprobs(self, generation: Generation) -> list[Logprobs] | None:
        """From a request of their own, since a stream cannot have them."""
        if generation.sampling.prompt_logprobs is None:
            return None
        prefill = await self._prefill(generation.text, generation.adapter)
        if not prefill:
            raise RejectedError("TGI scores a prompt only for a decoder, and with --enable-prefill-logprobs")
        if [token.id for token in prefill] != generation.ids:
            raise RejectedError("TGI reads this prompt as other tokens, so it cannot score these")
        return [Logprobs(_logprob(token)) for token in prefill[1:]]

    def notices(self, sampling: Sampling) -> Notices:
        notices: Notices = ("schema_narrowed",) if is_narrowed(sampling.schema) else ()
        if sampling.logprobs is None:
            return notices
        # TGI takes logprobs from the scores that it samples from. Other engines give the model's own.
        return (*notices, "logprobs_processed") if sampling.changes_scores(_CHANGE_SCORES) else notices

    def refusal(self, sampling: Sampling) -> Refusal | None:
        if (sampling.logprobs or 0) > _MAX_TOP_TOKENS:
            return Refusal("alternatives", f"tgi gives at most {_MAX_TOP_TOKENS} alternatives")
        if sampling.prompt_logprobs:
            return Refusal("prompt_logprobs", "tgi gives no alternatives for a prompt's tokens; set `logprobs` to 0")
        return grammar_refusal(sampling, self.context.vocabulary) or super().refusal(sampling)

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        body = {"inputs": generation.text, "parameters": self._parameters(generation)}
        with_logprobs = generation.sampling.logprobs is not None
        scores = await self._prompt_logprobs(generation)
        if not generation.streamed:
            async with self.http.generation("/generate", body, generation.traceparent) as call:
                details = _decode_reply(await call.read()).details
                counted = call.headers.get("x-prompt-tokens", "")
                details.input_length = int(counted) if counted.isdecimal() else None
                if not details.tokens:
                    raise BackendError("the reply has no tokens")
                delta = _delta(details.tokens, details.top_tokens, with_logprobs, details)
            yield replace(delta, prompt_logprobs=scores)
            return
        async with self.http.generation("/generate_stream", body, generation.traceparent) as call:
            count, latest = 0, deque[int](maxlen=4)  # no character has more tokens
            while True:
                for data in await call.events():
                    event = _decode_event(data)
                    if event.token is None:
                        raise _error(event)
                    count += 1
                    latest.append(event.token.id)
                    top = [event.top_tokens] if event.top_tokens else None
                    delta = _delta([event.token], top, with_logprobs, event.details)
                    if scores is not None and count == 1:
                        delta = replace(delta, prompt_logprobs=scores)
                    if event.details:
                        # TGI begins no round that lacks room for all its tokens, however few of them are wanted.
                        is_short = event.details.finish_reason == "length" and _ROUND <= count < generation.max_tokens
                        yield replace(delta, resumable=is_short)
                        return
                    if count % _ROUND == 0 and self.context.vocabulary.decode(latest).endswith("\ufffd"):
                        # TGI drops the text of a round that ends inside a character, and would begin the reply again.
                        yield replace(delta, finish="length")
                        return
                    yield delta

    def _parameters(self, generation: Generation) -> dict[str, Any]:
        """TGI refuses neutral values such as top_p 1 and temperature 0, so those are left out."""
        sampling, vocabulary = generation.sampling, self.context.vocabulary
        # TGI may not know the end of turn as an EOS, but it matches special tokens as stop strings.
        ends = [vocabulary.decode([id_]) for id_ in sorted(generation.stop_ids)]
        if self.context.files.special_token("eos_token") == "</s>":  # which it does know, and which HTML has too
            ends = [end for end in ends if end != "</s>"]
        stops = [*ends, *generation.stop_strings]
        parameters: dict[str, Any] = {
            "max_new_tokens": generation.max_tokens,
            "details": True,
            "stop": stops[: self._max_stops],
            "do_sample": sampling.temperature > 0,  # without it, temperature 1 is greedy
        }
        for name in ("seed", "top_k", "repetition_penalty", "watermark"):
            if sampling.uses(name):
                parameters[name] = getattr(sampling, name)
        if sampling.temperature not in (0, 1):
            parameters["temperature"] = sampling.temperature
        for name in ("top_p", "typical_p"):
            if sampling.uses(name) and c_float(getattr(sampling, name)).value < 1:
                parameters[name] = getattr(sampling, name)
        if sampling.scaled_frequency_penalty:
            parameters["frequency_penalty"] = sampling.scaled_frequency_penalty
        if generation.adapter:
            parameters["adapter_id"] = generation.adapter
        if sampling.logprobs:
            parameters["top_n_tokens"] = sampling.logprobs
        if sampling.schema is not None:
            parameters["grammar"] = {"type": "json", "value": for_tgi(sampling.schema)}
        elif regex := regex_of(sampling):
            parameters["grammar"] = {"type": "regex", "value": regex}
        return parameters


def _delta(
    tokens: list[_Token], top: list[list[_Token]] | None, with_logprobs: bool, details: _Details | None
) -> Delta:
    ids = [token.id for token in tokens]
    logprobs = None
    if with_logprobs:
        logprobs = [
            Logprobs(_logprob(token), [(other.id, _logprob(other)) for other in (top[index] if top else ())])
            for index, token in enumerate(tokens)
        ]
    if details is None:
        return Delta(ids, logprobs)
    # A stop sequence that the gateway does not find too, such as a marker spelt out, has cut the reply short.
    return Delta(ids, logprobs, "stop" if details.finish_reason == "eos_token" else "length", details.input_length)


def _logprob(token: _Token) -> float:
    return -math.inf if token.logprob is None else token.logprob


def _error(event: _Event) -> BackendError:
    """In a stream, TGI reports errors inside an HTTP 200."""
    if event.error_type == "validation":
        return RejectedError("TGI calls it invalid", event.error)
    if event.error_type == "overloaded":
        return BusyError("TGI is overloaded")
    return BackendError("TGI failed while generating", event.error or "")
