"""What a reply is made of. Streamed and unstreamed replies are built from the same parts."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

Cause = Literal["request_limit", "configured_limit", "context_window", "backend_limit", "loop"]
Cut = Literal["text", "json", "tool_call", "reasoning"]
Diagnosis = Literal[Cause, "reasoning"]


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


class TokenLogprob(Struct, frozen=True):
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

    @property
    def diagnosis(self) -> Diagnosis:
        """The one thing to change. A higher limit is no remedy for a loop, or for reasoning that takes all of it."""
        if self.looping:
            return "loop"
        return "reasoning" if self.cut == "reasoning" else self.cause


class ReplyTokens(Struct, frozen=True):
    """All that the model has after its prompt."""

    ids: list[int] = []
    inserted: tuple[tuple[int, int], ...] = ()  # the start and end of each run that the gateway wrote

    def then(self, sampled: list[int], inserted: Sequence[int] = ()) -> "ReplyTokens":
        start = len(self.ids) + len(sampled)
        run = ((start, start + len(inserted)),) if inserted else ()
        return ReplyTokens([*self.ids, *sampled, *inserted], self.inserted + run)


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    truncation: Truncation | None
    reasoning_tokens: int
    stop_string: str | None = None  # the one that matched
    end_token: TokenLogprob | None = None  # the stop token, if tokens are listed. It is not among `logprobs`
    tokens: ReplyTokens | None = None  # of a whole choice


class Update(Struct, frozen=True, gc=False):
    """What one choice has gained since its last update."""

    choice: int
    parts: list[Part]
    ids: list[int]
    logprobs: list[TokenLogprob] | None
    finish: Finish | None
    prompt_ids: list[int] | None = None  # on the first update
    prompt: list[TokenLogprob] | None = None  # likewise, if the client asked for an echo
    prompt_tokens: int | None = None  # likewise: the prompt's length, with its images counted
