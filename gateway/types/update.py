"""What a reply is made of. Streamed and unstreamed replies are built from the same parts."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Raw, Struct

Cause = Literal[
    "request_limit", "configured_limit", "context_window", "backend_limit", "loop", "stop_string", "stop_token"
]
Cut = Literal["text", "json", "tool_call", "reasoning"]
EndedBy = Literal["end_token", "stop_string", "stop_token", "limit", "loop"]
Diagnosis = Literal[Cause, "reasoning"]
CallFault = Literal["invalid_json", "unknown_tool", "schema"]


class Text(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True, gc=False):
    index: int
    text: str


Part = Text | Reasoning | CallStart | CallArguments


class TokenLogprob(Struct, frozen=True, gc=False):
    id: int
    data: bytes
    text: str  # what it adds to the text before it: nothing, if it ends inside a character
    is_special: bool
    logprob: float  # NaN if there is none, which JSON shows as null
    alternatives: "tuple[TokenLogprob, ...]" = ()


class Truncation(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    cut: Cut
    limit: int
    looping: bool = False
    unfinished_ids: tuple[int, ...] = ()  # the last tokens, if they end inside a character
    unfinished_text: str = ""  # what the model wrote of a call or a marker, and that no part of the reply holds
    setting: str | None = None  # where in the configuration the limit stands

    @property
    def is_by_stop(self) -> bool:
        """The request's own stop ended the reply, so its finish reason is `stop`."""
        return self.cause in ("stop_string", "stop_token")

    @property
    def diagnosis(self) -> Diagnosis:
        """The one thing to change. A higher limit is no remedy for a loop, or for reasoning that takes all of it."""
        if self.looping:
            return "loop"
        return "reasoning" if self.cut == "reasoning" and not self.is_by_stop else self.cause


class ReplyTokens(Struct, frozen=True):
    """All that the model has after its prompt."""

    ids: list[int] = []
    logprobs: list[float | None] = []  # one for each id, if they were asked for
    inserted: tuple[tuple[int, int], ...] = ()  # the start and end of each run that the gateway wrote
    has_end_token: bool = False

    def __getitem__(self, part: slice) -> "ReplyTokens":
        """Of sampled tokens."""
        return ReplyTokens(self.ids[part], self.logprobs[part])

    def then(self, sampled: "ReplyTokens", inserted: Sequence[int] = ()) -> "ReplyTokens":
        start, runs = len(self.ids) + len(sampled.ids), self.inserted
        if inserted:
            is_joined = bool(runs) and runs[-1][1] == start
            runs = (*runs[: len(runs) - is_joined], (runs[-1][0] if is_joined else start, start + len(inserted)))
        logprobs = [*self.logprobs, *sampled.logprobs, *[None] * len(inserted)]
        return ReplyTokens([*self.ids, *sampled.ids, *inserted], logprobs, runs, sampled.has_end_token)


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    truncation: Truncation | None
    reasoning_tokens: int
    stop_string: str | None = None  # the one that matched
    end_token: TokenLogprob | None = None  # the stop token, if tokens are listed. It is not among `logprobs`
    tokens: ReplyTokens | None = None  # of a whole choice
    requested_stop: str | int | None = None  # the stop string or id that ended it, if the request named that

    @property
    def ended_by(self) -> EndedBy:
        if self.reason == "length":
            return "loop" if self.truncation and self.truncation.cause == "loop" else "limit"
        if isinstance(self.requested_stop, int):
            return "stop_token"
        return "stop_string" if self.requested_stop or self.truncation else "end_token"


class Update(Struct, frozen=True, gc=False):
    """What one choice has gained since its last update."""

    choice: int
    parts: list[Part]
    ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish: Finish | None
    prompt_ids: list[int] | None = None  # on the first update
    prompt: list[TokenLogprob] | None = None  # likewise, if the client asked for an echo
    id_logprobs: list[float | None] | None = None  # one for each of `ids`, if logprobs were asked for
    tokenized: Raw | None = None  # as JSON, if the job `tokenizes`
    tokenized_prompt: Raw | None = None
