"""The chunks of OpenAI's streams, and one choice that is read from them."""

import math
import re
from typing import Any

from msgspec import Struct

from gateway.backends.base import BackendError
from gateway.output.loops import ends_in_loop
from gateway.output.open_json import ends_inside_json, is_whole_json
from gateway.types.errors import ApiError
from gateway.types.job import ResolvedJob
from gateway.types.update import (
    CallArguments,
    CallStart,
    Cause,
    Cut,
    Finish,
    Part,
    Reasoning,
    Text,
    TokenLogprob,
    Truncation,
    Update,
)

_WORD = re.compile(r" ?\w+|.", re.DOTALL)  # stands in for a token where loops are looked for
_LOOP_CHARACTERS = 2**14
# What Together, TGI, Mistral and proxies of Anthropic's API call OpenAI's finish reasons.
_REASONS = dict.fromkeys(("eos", "eos_token", "stop_sequence", "end_turn"), "stop")
_REASONS |= {"model_length": "length", "max_tokens": "length", "tool_use": "tool_calls"}


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Token(Struct):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None

    def described(self) -> TokenLogprob:
        data = self.token.encode() if self.bytes is None else bytes(self.bytes)
        others = tuple(other.described() for other in self.top_logprobs or ())
        return TokenLogprob(0, data, self.token, False, math.nan if self.logprob is None else self.logprob, others)


class _Logprobs(Struct):
    content: list[_Token] | None = None
    # As /completions has them:
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None

    def described(self) -> list[TokenLogprob]:
        tops = self.top_logprobs or [None] * len(self.tokens)
        listed = (
            _Token(text, logprob, None, [_Token(*other) for other in (top or {}).items()])
            for text, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=True)
        )
        return [token.described() for token in self.content or listed]


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ReportedUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _WithUsage(Struct, kw_only=True):
    usage: ReportedUsage | None = None


class _Choice(_WithUsage):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM's


class Chunk(_WithUsage):
    choices: list[_Choice] | None = None
    x_groq: _WithUsage | None = None
    error: Any = None

    @property
    def reported_usage(self) -> ReportedUsage | None:
        """Groq has a field of its own for it, and Moonshot puts it in a choice."""
        return next((each.usage for each in (self, self.x_groq, *(self.choices or ())) if each and each.usage), None)


class HostedChoice:
    def __init__(self, index: int, job: ResolvedJob, reply_id: str) -> None:
        self.index, self.chunks = index, 0
        self.reason: str | None = None  # the host's
        self.parts: list[Part] = []
        self.logprobs: list[TokenLogprob] | None = [] if job.lists_tokens or job.sampling.logprobs is not None else None
        self._job, self._reply_id = job, reply_id
        self._calls: list[_Call] = []
        self._arguments: list[str] = []  # of the latest
        self._stop_string: str | None = None

    def read(self, choice: _Choice) -> Update:
        delta, known = choice.delta or _Delta(choice.text), len(self.parts)
        if thought := delta.reasoning_content or delta.reasoning:
            self.parts.append(Reasoning(thought))
        if text := (delta.content or "") + (delta.refusal or ""):
            self.parts.append(Text(text))
        for call in delta.tool_calls or ():
            self._read_call(call)
        self.chunks += len(self.parts) > known
        if choice.finish_reason:
            self.reason = _REASONS.get(choice.finish_reason, choice.finish_reason)
            if self.reason != "length":
                self._end_call()
        if choice.stop_reason in self._job.stop_strings:
            self._stop_string = str(choice.stop_reason)
        tokens = None
        if self.logprobs is not None:
            tokens = choice.logprobs.described() if choice.logprobs else []
            if text and not tokens and self._job.lists_tokens:  # its protocol has no other place for text
                tokens = [_Token(text).described()]
            self.logprobs += tokens
        return Update(self.index, self.parts[known:], [], tokens, None)

    def _read_call(self, call: _Call) -> None:
        function = call.function or _Function()
        if not self._goes_on(call, function):
            if not function.name:
                raise BackendError("it sent a part of a call that is not the latest")
            id_ = call.id or f"call_{self._reply_id}{self.index}{len(self._calls)}"
            self._end_call()
            self.parts.append(CallStart(len(self._calls), id_, function.name))
            self._calls.append(call)
            self._arguments = []
        if function.arguments:
            self._add_arguments(function.arguments)

    def _add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self.parts.append(CallArguments(len(self._calls) - 1, text))

    def _end_call(self) -> None:
        """For a tool that takes no arguments, some hosts send no text at all."""
        if self.parts and isinstance(self.parts[-1], CallStart):
            self._add_arguments("{}")

    def _goes_on(self, call: _Call, function: _Function) -> bool:
        """Whether it is a part of the latest call. Hosts leave out ids and indexes, repeat names, and make up ids."""
        if not self._calls or call.index not in (None, self._calls[-1].index):
            return False
        if not function.name:
            return True
        latest = self._calls[-1]
        if call.id or latest.function is None or function.name != latest.function.name:
            return bool(call.id) and call.id == latest.id
        return not ((function.arguments or "").startswith("{") and is_whole_json("".join(self._arguments)))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    def finish(self, tokens: int, limit: int | None) -> Finish:
        """`tokens` is how many it has, as far as the host tells."""
        job, cut, is_at_limit = self._job, self._open_part(), limit is not None and tokens >= limit
        if self.reason == "content_filter":
            raise ApiError(400, "content_filter", "The content filter of the model's host ended the reply.")
        if self.reason not in ("stop", "length", "tool_calls"):
            raise BackendError("the reply has no proper end", self.reason or "")
        # Some hosts say `tool_calls` of a call that their limit has cut.
        if self.reason == "length" or (is_at_limit and cut == "tool_call"):
            causes: dict[int | None, Cause] = {
                job.configured_limit: "configured_limit",
                job.max_tokens: "request_limit",
            }
            cause = causes.get(limit, "backend_limit") if is_at_limit else "backend_limit"
            setting = job.limit_setting if cause == "configured_limit" else None
            reached = limit if limit and is_at_limit else tokens
            return Finish("length", Truncation(cause, cut, reached, self._is_looping(), setting=setting), 0)
        if job.stop_strings and cut in ("json", "tool_call") and (self.reason == "stop" or self._stop_string):
            stop = self._stop_string
            return Finish("stop", Truncation("stop_string", cut, tokens), 0, stop, requested_stop=stop)
        reason = "tool_calls" if self._calls else "stop"
        return Finish(reason, None, 0, self._stop_string, requested_stop=self._stop_string)  # type: ignore[arg-type]

    def _open_part(self) -> Cut:
        last, text = self.parts[-1] if self.parts else None, self.text
        if isinstance(last, CallStart | CallArguments):
            return "text" if is_whole_json("".join(self._arguments)) else "tool_call"
        if isinstance(last, Reasoning):
            return "reasoning"
        is_open = ends_inside_json(text) if self._job.sampling.schema is None else not is_whole_json(text)
        return "json" if is_open else "text"

    def _is_looping(self) -> bool:
        written = "".join([part.text for part in self.parts if not isinstance(part, CallStart)])
        words = _WORD.findall(written[-_LOOP_CHARACTERS:])
        return ends_in_loop(range(len(words)), lambda at: str(words[at]).encode())
