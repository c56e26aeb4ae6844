"""Hugging Face's Text Generation Inference. It takes text, and adds the tokenizer's BOS by itself."""

import asyncio
import math
from collections.abc import AsyncGenerator
from ctypes import c_float
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.backends.base import BackendContext, BackendError, BusyError, EngineInfo, Refusal, RejectedError
from gateway.backends.remote import RemoteBackend, Size
from gateway.backends.tgi_failures import FAILED_BEFORE, GrammarGuard
from gateway.backends.tgi_grammar import for_tgi, grammar_refusal, is_narrowed
from gateway.backends.tgi_rounds import ENDING, ROUND, Round, Rounds
from gateway.grammar.schemas import regex_of
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta, Generation, Logprobs, Sampling
from gateway.types.notice import Notices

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
    _rounds: Rounds

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        self._grammars = GrammarGuard(context.vocabulary)

    async def start(self) -> EngineInfo:
        info = await self.ask("/info", _Info)
        self._max_stops = info.max_stop_sequences
        engine = EngineInfo(
            context_length=info.max_total_tokens,
            max_prompt_tokens=info.max_input_tokens,
            max_grammar_tokens=ROUND,  # its grammar would start again in the next round
            slots=info.max_concurrent_requests,
            source=info.model_id,
        )
        self._rounds = Rounds(self.context, engine)
        return engine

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
        if sampling.is_constrained and self._grammars.has_failed(sampling):
            return Refusal("regex" if sampling.schema is None else "schema", FAILED_BEFORE)
        return grammar_refusal(sampling, self.context.vocabulary) or super().refusal(sampling)

    def generate(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        sampling = generation.sampling
        if sampling.is_constrained and not self._grammars.has_compiled(sampling):
            return self._grammars.first_use(sampling, self._stream(generation))
        if generation.streamed or generation.max_tokens > ROUND:
            return self._stream(generation)
        return self._whole(generation)

    async def _whole(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        scores = await self._prompt_logprobs(generation)
        body = self._body(generation, generation.max_tokens)
        async with self.http.generation("/generate", body, generation.traceparent) as call:
            details = _decode_reply(await call.read()).details
            counted = call.headers.get("x-prompt-tokens", "")
            details.input_length = int(counted) if counted.isdecimal() else None
            if not details.tokens:
                raise BackendError("the reply has no tokens")
            delta = _delta(details.tokens, details.top_tokens, generation.sampling.logprobs is not None, details)
        yield replace(delta, prompt_logprobs=scores)

    async def _stream(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        with_logprobs = generation.sampling.logprobs is not None
        scores = await self._prompt_logprobs(generation)
        this: Round | None = await self._rounds.first(generation)
        while this:
            written: list[int] = []
            held: list[Delta] = []  # tokens after which the next round could not begin
            details, ending_from = None, this.length if this.is_last else this.length - ENDING
            body = self._body(this.generation, this.length)
            async with self.http.generation("/generate_stream", body, generation.traceparent) as call:
                while details is None:
                    for data in await call.events():
                        event = _decode_event(data)
                        if event.token is None:
                            raise _error(event)
                        written.append(event.token.id)
                        top, details = [event.top_tokens] if event.top_tokens else None, event.details
                        delta = _delta([event.token], top, with_logprobs, None)
                        if scores is not None:
                            delta, scores = replace(delta, prompt_logprobs=scores), None
                        if details is None and len(written) <= ending_from:
                            yield delta
                            continue
                        held.append(delta)
                        if details:
                            break
                        if self._rounds.may_end(written, len(held)):
                            while held:
                                yield held.pop(0)
            if details.input_length is not None:
                held[0] = replace(held[0], prompt_tokens=details.input_length - this.added_tokens)
            is_full = details.finish_reason == "length" and len(written) == this.length  # even if that was an EOS
            if this.is_last or not is_full or written[-1] in generation.sampling.stop_ids(generation.stop_ids):
                this, held[-1] = None, replace(held[-1], finish=_finish(details))
            else:
                this, held = await self._next_round(this, written, held)
            for delta in held:
                yield delta

    async def _next_round(self, last: Round, written: list[int], held: list[Delta]) -> tuple[Round | None, list[Delta]]:
        """With the deltas that end this one. Tokens that the next cannot begin after are left for it to write again."""
        kept = held if self._rounds.may_end(written, len(held)) else []
        following = await asyncio.to_thread(self._rounds.after, last, written[: len(written) - len(held) + len(kept)])
        if following is None:
            return None, [*held[:-1], replace(held[-1], finish="length")]
        notices: Notices = ("reply_retokenized",) if following.is_retokenized else ()
        return following, [*kept, Delta([], prompt_tokens=held[0].prompt_tokens, notices=notices)]

    def _body(self, generation: Generation, length: int) -> dict[str, Any]:
        return {"inputs": generation.text, "parameters": {"max_new_tokens": length} | self._parameters(generation)}

    def _parameters(self, generation: Generation) -> dict[str, Any]:
        """TGI refuses neutral values such as top_p 1 and temperature 0, so those are left out."""
        sampling, vocabulary = generation.sampling, self.context.vocabulary
        # TGI may not know the end of turn as an EOS, but it matches special tokens as stop strings.
        ends = [vocabulary.decode([id_]) for id_ in sorted(generation.stop_ids)]
        if self.context.files.special_token("eos_token") == "</s>":  # which it does know, and which HTML has too
            ends = [end for end in ends if end != "</s>"]
        stops = [*ends, *generation.stop_strings]
        parameters: dict[str, Any] = {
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
    return Delta(ids, logprobs, _finish(details), details.input_length)


def _finish(details: _Details) -> Literal["stop", "length"]:
    # A stop sequence that the gateway does not find too, such as a marker spelt out, has cut the reply short.
    return "stop" if details.finish_reason == "eos_token" else "length"


def _logprob(token: _Token) -> float:
    return -math.inf if token.logprob is None else token.logprob


def _error(event: _Event) -> BackendError:
    """In a stream, TGI reports errors inside an HTTP 200."""
    if event.error_type == "validation":
        return RejectedError("TGI calls it invalid", event.error)
    if event.error_type == "overloaded":
        return BusyError("TGI is overloaded")
    return BackendError("TGI failed while generating", event.error or "")
