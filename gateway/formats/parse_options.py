"""What the parser is told to look for in one generation, and where it says that the gateway must take over."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from gateway.formats.syntax import CallSyntax, Syntax
from gateway.types.generation import Schema


class ParseOptions(Struct, frozen=True, kw_only=True):
    syntax: Syntax | None = None  # None: all that the model writes is the answer
    may_reason: bool = False
    in_reasoning: bool = False  # the prompt has opened the block
    new_turn: bool = True
    is_json: bool = False
    tools: Mapping[str, Schema] = {}
    parallel_calls: bool = True
    stop_strings: tuple[str, ...] = ()
    unfinished_ids: tuple[int, ...] = ()  # with which the prompt ends, inside a character
    # A reply that takes several generations:
    must_write: Literal["answer", "call"] | None = None  # what a grammar holds for, once the model has reasoned
    checked_tools: frozenset[str] = frozenset()  # their calls are held back until the arguments have been checked
    forbidden_tools: frozenset[str] = frozenset()  # the model is shown them, and must name another
    max_reasoning_tokens: int | None = None
    calls_before: int = 0
    after_call: CallSyntax | None = None  # the prompt ends with a call in this form

    @property
    def is_plain(self) -> bool:
        return self.syntax is None

    @property
    def may_hand_over(self) -> bool:
        return (
            bool(self.must_write or self.checked_tools or self.forbidden_tools) or self.max_reasoning_tokens is not None
        )


class Handover(Struct, frozen=True):
    """The reply holds up to `offset`, in characters, and the next generation goes on from there."""

    offset: int
    in_reasoning: bool = False
    is_capped: bool = False  # the reasoning has used its budget
    is_forbidden: bool = False  # a call of a tool that is not allowed begins at `offset`
    # If the model has begun a call, whose body starts at `offset`:
    call: CallSyntax | None = None
    head_offset: int = 0
    name: str = ""
    arguments: str | None = None  # that it wrote, if they break the tool's schema


class HeldCall(Struct, frozen=True):
    """A whole call. If its arguments break the tool's schema, they are written again from `handover`."""

    index: int
    arguments: str
    handover: Handover
