"""Stops the work on a prompt that is far beyond the context. Encoding takes about 300 bytes of memory a token."""

import secrets
import sys
from collections.abc import Iterable

from msgspec import Struct

from gateway.prompt.fast import Encode
from gateway.types.errors import ApiError, ContextLengthError

# This far beyond the context, a prompt is still counted exactly.
_SPARE_TOKENS, _SPARE_CHARACTERS = 2**18, 2**21
_MAX_CHARACTERS = 2**25
_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 32  # more than cutting a text in two adds to its count
_SAMPLES, _SAMPLE_CHARACTERS = 64, 128


class PromptTooLongError(Exception):
    """Its text says how long, as in "more than 1000 tokens"."""


class PromptLimit(Struct, frozen=True):
    tokens: int = sys.maxsize
    characters: int = sys.maxsize

    @classmethod
    def beyond(cls, context_length: int, longest_token: int) -> "PromptLimit":
        characters = min(context_length * longest_token, _MAX_CHARACTERS)
        return cls(context_length + _SPARE_TOKENS, characters + _SPARE_CHARACTERS)

    def check_tokens(self, count: int) -> None:
        if count > self.tokens:
            raise PromptTooLongError(f"more than {self.tokens} tokens")

    def check_characters(self, count: int) -> None:
        if count > self.characters:
            raise PromptTooLongError(f"more than {self.characters} characters")

    def encode(self, encode: Encode, text: str, tokens_before: int = 0) -> list[int]:
        """A text that looks too long is first counted in slices, which can stop early. Others are encoded once."""
        if len(text) > _SLICE_CHARACTERS and tokens_before + _estimate_tokens(encode, text) > self.tokens:
            count = tokens_before
            for start in range(0, len(text), _SLICE_CHARACTERS):
                count += len(encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
                self.check_tokens(count)
        ids = encode(text)
        self.check_tokens(tokens_before + len(ids))
        return ids


NO_LIMIT = PromptLimit()


class TextMeter:
    """Joins texts as they are written, and stops when all that it has joined passes the limit."""

    def __init__(self, limit: PromptLimit) -> None:
        self._limit = limit
        self._characters = 0

    def join(self, pieces: Iterable[str]) -> str:
        kept, most = [], self._limit.characters
        for piece in pieces:
            self._characters += len(piece)
            if self._characters > most:
                self._limit.check_characters(self._characters)
            kept.append(piece)
        return "".join(kept)


def context_length_exceeded(
    length: str, parameter: str, context_length: int | None, max_prompt_tokens: int | None = None
) -> ApiError:
    share = f", of which a prompt may take {max_prompt_tokens}" if max_prompt_tokens else ""
    context = f"This model's maximum context length is {context_length} tokens{share}. " if context_length else ""
    advice = "." if parameter == "prompt" else ", or have trim_history drop earlier turns."
    message = f"{context}This prompt has {length}. Shorten it{advice}"
    return ContextLengthError(message, parameter, length, max_prompt_tokens or context_length)


def input_too_long(parameter: str, length: str, most: int) -> ApiError:
    message = (
        f"{parameter} has {length}, and this model's maximum context length is {most} tokens. "
        "Split it, or have it cut: send `truncate_prompt_tokens: -1`, or give the model `long_inputs: truncate`."
    )
    return ApiError(400, "context_length_exceeded", message, param=parameter)


def _estimate_tokens(encode: Encode, text: str) -> int:
    """From places that a client cannot foresee, and so cannot fill with long tokens."""
    step = len(text) // _SAMPLES
    starts = (number * step + secrets.randbelow(step) for number in range(_SAMPLES))
    sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
    return len(encode(sample)) * len(text) // len(sample)
