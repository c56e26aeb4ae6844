"""Reads a finished text with a constraint's grammar. The constraint must have passed its trial."""

import threading
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from cachetools import LRUCache

from gateway.grammar.schemas import guidance_source
from gateway.types.deadline import current_deadline, require_thread
from gateway.types.generation import Constraint, Sampling

# llguidance lets no other thread run while it reads, and under an ambiguous grammar each byte is slower than the last.
_STEP_BYTES, _SMALL_STEP_BYTES, _MOST_SECONDS = 8, 64, 1
# A compiled grammar grows as it reads. One that is kept stays within about 1 MB under these limits.
_SMALL = {"max_lexer_states": 1000, "max_grammar_size": 5000, "initial_lexer_fuel": 50_000, "max_items_in_row": 64}
_SMALL_BYTES = 2**14
_kept: LRUCache[bytes, Any] = LRUCache(64)
_lock = threading.Lock()


def is_known_to_accept(constraint: Constraint, text: str) -> bool:
    """Quick, since it uses only a grammar that `accepts` has kept. False says nothing against the text."""
    with _lock:
        kept = _kept.get(_encode(constraint))
    if kept is None or (matcher := kept.deep_copy()).is_error():
        return False
    steps = _steps(text.encode(), _SMALL_STEP_BYTES)
    return all(step and matcher.consume_tokens(step) for step in steps) and bool(matcher.is_accepting())


def accepts(constraint: Constraint, text: bytes) -> bool:
    """Also if it cannot tell: the text is beyond its limits, or the grammar names tokens of the model's own."""
    require_thread()
    if len(key := _encode(constraint)) <= _SMALL_BYTES and key not in _kept:
        small = _compile(constraint, **_SMALL)
        with _lock:
            _kept[key] = small
    matcher = _compile(constraint)
    for step in _steps(text, _STEP_BYTES):
        if step is None or matcher.try_consume_tokens(step) < len(step):
            return step is None or bool(matcher.is_error())
    return bool(matcher.is_accepting() or matcher.is_error())


def _steps(text: bytes, size: int) -> Iterator[list[int] | None]:
    """None once the time is up."""
    deadline, began = current_deadline.get(), time.thread_time()
    next_look = time.monotonic() + _MOST_SECONDS
    for start in range(0, len(text), size):
        if deadline:
            deadline.check()
        is_late = time.monotonic() > next_look and time.thread_time() > began + _MOST_SECONDS
        yield None if is_late else list(text[start : start + size])


def require_thread_if_large(constraint: Constraint) -> None:
    """Before any walk through it."""
    if len(_encode(constraint)) > _SMALL_BYTES:
        require_thread()


def _encode(constraint: Constraint) -> bytes:
    """In a list or not, so that no schema can pass for a constraint of another kind."""
    return msgspec.json.encode(constraint if isinstance(constraint, dict) else [constraint])


def _compile(constraint: Constraint, **limits: Any) -> Any:
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    grammar = grammar_from(*guidance_source(Sampling().under(constraint)))  # type: ignore[arg-type]
    return LLMatcher(_bytes_as_tokens(), grammar, log_level=0, limits=LLParserLimits(**limits))


@cache
def _bytes_as_tokens() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
