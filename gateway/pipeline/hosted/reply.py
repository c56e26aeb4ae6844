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


class _Choice(Struct):
    index: int = 0
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # vLLM's


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ReportedUsage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


class HostedChoice:
    def __init__(self, index: int, job: ResolvedJob, reply_id: str) -> None:
        self.index, self.chunks = index, 0
        self.reason: str | None = None  # the host's
        self.parts: list[Part] = []
        self.logprobs: list[TokenLogprob] | None = [] if job.lists_tokens or job.sampling.logprobs is not None else None
        self._job, self._reply_id = job, reply_id
        self._calls: list[_Call] = []
        self._stop_string: str | None = None

    def read(self, choice: _Choice) -> Update:
        delta, parts = choice.delta or _Delta(choice.text), list[Part]()
        if thought := delta.reasoning_content or delta.reasoning:
            parts.append(Reasoning(thought))
        if text := (delta.content or "") + (delta.refusal or ""):
            parts.append(Text(text))
        for call in delta.tool_calls or ():
            parts += self._parts_of(call)
        self.parts += parts
        self.chunks += bool(parts)
        self.reason = choice.finish_reason or self.reason
        if choice.stop_reason in self._job.stop_strings:
            self._stop_string = str(choice.stop_reason)
        tokens = None
        if self.logprobs is not None:
            tokens = choice.logprobs.described() if choice.logprobs else []
            if text and not tokens and self._job.lists_tokens:  # its protocol has no other place for text
                tokens = [_Token(text).described()]
            self.logprobs += tokens
        return Update(self.index, parts, [], tokens, None)

    def _parts_of(self, call: _Call) -> list[Part]:
        function, latest, parts = call.function or _Function(), self._calls[-1] if self._calls else None, list[Part]()
        if not latest or call.index not in (None, latest.index) or call.id not in (None, "", latest.id):
            if not function.name:
                raise BackendError("it sent a part of a call that is not the latest")
            id_ = call.id or f"call_{self._reply_id}{self.index}{len(self._calls)}"
            parts.append(CallStart(len(self._calls), id_, function.name))
            self._calls.append(call)
        return [*parts, CallArguments(len(self._calls) - 1, function.arguments)] if function.arguments else parts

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
            cause: Cause = "request_limit" if limit == job.max_tokens else "configured_limit"
            cause = cause if is_at_limit else "backend_limit"
            setting = job.limit_setting if cause == "configured_limit" else None
            reached = limit if limit and is_at_limit else tokens
            return Finish("length", Truncation(cause, cut, reached, self._is_looping(), setting=setting), 0)
        if job.stop_strings and cut in ("json", "tool_call"):
            stop = self._stop_string
            return Finish("stop", Truncation("stop_string", cut, tokens), 0, stop, requested_stop=stop)
        reason = "tool_calls" if self._calls else "stop"
        return Finish(reason, None, 0, self._stop_string, requested_stop=self._stop_string)  # type: ignore[arg-type]

    def _open_part(self) -> Cut:
        last, text = self.parts[-1] if self.parts else None, self.text
        if isinstance(last, CallStart | CallArguments):
            pieces = [part.text for part in self.parts if isinstance(part, CallArguments) and part.index == last.index]
            return "text" if is_whole_json("".join(pieces)) else "tool_call"
        if isinstance(last, Reasoning):
            return "reasoning"
        is_open = ends_inside_json(text) if self._job.sampling.schema is None else not is_whole_json(text)
        return "json" if is_open else "text"

    def _is_looping(self) -> bool:
        written = "".join([part.text for part in self.parts if not isinstance(part, CallStart)])
        words = _WORD.findall(written[-_LOOP_CHARACTERS:])
        return ends_in_loop(range(len(words)), lambda at: str(words[at]).encode())
