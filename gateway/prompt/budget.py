"""How many tokens a generation may write, and who set that limit."""

from operator import itemgetter
from typing import Any

from msgspec import Struct

from gateway.backends.base import EngineInfo
from gateway.types.update import Cause


class Budget(Struct, frozen=True):
    tokens: int
    cause: Cause


class Window(Struct, frozen=True):
    """What one replica has room for."""

    context_length: int
    max_prompt_tokens: int
    max_grammar_tokens: int | None
    is_shared: bool  # False for an encoder and a decoder, which each have the whole length

    @classmethod
    def of(cls, engine: EngineInfo, configured: int | None, prompt_may_fill: bool) -> "Window":
        length = min(engine.context_length, configured or engine.context_length)
        max_prompt = min(length if prompt_may_fill else length - 1, engine.max_prompt_tokens or length)
        return cls(length, max_prompt, engine.max_grammar_tokens, not prompt_may_fill)

    def room_after(self, prompt_tokens: int) -> int:
        return self.context_length - prompt_tokens if self.is_shared else self.context_length


def budget_for(
    window: Window, prompt_tokens: int, requested: int | None, configured: int | None, grammar_from: int | None
) -> Budget:
    """The smallest limit. Of equal ones, the first here is named. A grammar holds from the token `grammar_from` on."""
    most = window.max_grammar_tokens
    under_grammar = grammar_from + most if most and grammar_from is not None else None
    limits: tuple[tuple[Any, Cause], ...] = (
        (requested, "request_limit"),
        (configured, "configured_limit"),
        (window.room_after(prompt_tokens), "context_window"),
        (under_grammar, "backend_limit"),
    )
    return Budget(*min([limit for limit in limits if limit[0] is not None], key=itemgetter(0)))
