"""A long reply as several requests to TGI, each from a text whose ids are known.

Left to itself, TGI goes on after 1,024 tokens from its own text, unchecked. If that ends inside a character, it begins
the reply again.
"""

import asyncio
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from gateway.backends.base import BackendContext, EngineInfo
from gateway.types.generation import Generation

ROUND = 1024
ENDING = 32  # a round ends at the last of this many tokens after which the text gives the same ids back
_CONTEXT_TOKENS, _COMPARED_TOKENS = 16, 3
_MOST_HELD = 8  # if the ids still differ after so many, the cause is not where the text ends
_SEED_STEP = 0x9E3779B97F4A7C15  # the choices of a request have neighbouring seeds
_IMAGE_LINK = "![]("


class Round(Struct, frozen=True):
    generation: Generation  # the rest of the reply, with what is written so far in its prompt
    length: int  # the most that this request may write
    is_last: bool
    added_tokens: int = 0  # to the first round's prompt
    is_retokenized: bool = False  # its prompt has the reply's text, but in other tokens than the model wrote


class Rounds:
    def __init__(self, context: BackendContext, engine: EngineInfo) -> None:
        self._files, self._vocabulary = context.files, context.vocabulary
        self._most_total, self._most_input = engine.context_length, engine.max_prompt_tokens or engine.context_length

    async def first(self, generation: Generation) -> Round:
        # A grammar would start again, and an encoder-decoder would take the reply for its input.
        if generation.max_tokens <= ROUND or generation.sampling.is_constrained or self._files.is_encoder_decoder:
            return Round(generation, min(ROUND, generation.max_tokens), is_last=True)
        if len(generation.ids) + ROUND > self._most_input:  # a neutralized prompt has more tokens than its ids
            generation = replace(generation, ids=await asyncio.to_thread(self._encode, generation.text or ""))
        return self._round(generation)

    def may_end(self, written: list[int], held: int) -> bool:
        """Whether the text's end is no obstacle, as half a character is, or two line breaks that would merge."""
        tail = written[-_CONTEXT_TOKENS:]
        text = self._vocabulary.decode(tail)
        if self._vocabulary.encode(text)[-_COMPARED_TOKENS:] == tail[-_COMPARED_TOKENS:]:
            return True
        return held >= _MOST_HELD and not text.endswith("\ufffd")

    def after(self, last: Round, written: list[int]) -> Round | None:
        """None if TGI cannot be given the reply so far. This tokenizes the whole prompt, so it belongs in a thread."""
        generation = last.generation
        before = self._encode(generation.text or "")
        wanted = before + written
        spellings = [(generation.text or "") + each for each in self._spellings(before[-1], written)]
        readings = [(text, self._encode(text)) for text in dict.fromkeys(spellings)]
        usable = [(text, ids) for text, ids in readings if ids == wanted or self._says_the_same(ids, wanted)]
        if not usable:
            return None
        text, ids = min(usable, key=lambda each: each[1] != wanted)
        is_fetched = self._files.has_vision and _IMAGE_LINK in text  # TGI would fetch the address
        if is_fetched or len(ids) > min(self._most_input, self._most_total - 1):
            return None
        sampling = generation.sampling
        if sampling.seed is not None:  # the same one would draw the same numbers again
            sampling = replace(sampling, seed=(sampling.seed + _SEED_STEP) % 2**64)
        rest = replace(
            generation, text=text, ids=ids, sampling=sampling, max_tokens=generation.max_tokens - len(written)
        )
        added = last.added_tokens + len(ids) - len(before)
        return replace(self._round(rest), added_tokens=added, is_retokenized=ids != wanted)

    def _round(self, generation: Generation) -> Round:
        left = min(generation.max_tokens, self._most_total - len(generation.ids))
        if left <= ROUND:
            return Round(generation, left, is_last=True)
        room = self._most_input - len(generation.ids)  # a round that ends within this can be followed by one more
        return Round(generation, room if ENDING < room < ROUND else ROUND, is_last=False)

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_special_tokens=True)

    def _spellings(self, previous: int, written: list[int]) -> list[str]:
        vocabulary = self._vocabulary
        if not vocabulary.adds_space:
            return [vocabulary.decode(written)]
        # Older SentencePiece files put a space after each marker by themselves.
        tight = b"".join(
            vocabulary.bytes_of(id_).removeprefix(b" " if before in vocabulary.added else b"")
            for before, id_ in pairwise([previous, *written])
        )
        return [vocabulary.decode(written), tight.decode(errors="replace")]

    def _says_the_same(self, ids: list[int], wanted: list[int]) -> bool:
        """The same bytes, and no marker that the model only spelt out has become a control token."""
        vocabulary = self._vocabulary
        markers = {id_ for id_, text in vocabulary.added.items() if text.strip(" \t\n▁")}
        ours, theirs = ([id_ for id_ in each if id_ in markers] for each in (wanted, ids))
        return ours == theirs and vocabulary.join(ids) == vocabulary.join(wanted)
