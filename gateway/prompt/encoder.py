"""Encodes rendered text so that only the template's markers become control tokens.

A twin of the tokenizer knows each control token under a random alias. The template's markers are
swapped for those; a typed marker is, to the twin, ordinary text. Encoding the pieces between markers
separately would not do: SentencePiece tokenizers treat the start of a text differently.
"""

import secrets
import sys
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from cachetools import LRUCache
from msgspec import Struct
from tokenizers import Tokenizer

from gateway.errors import invalid
from gateway.model.vocabulary import Vocabulary
from gateway.prompt import probes
from gateway.prompt.losses import LossFinder
from gateway.prompt.markers import Markers

CACHE_BYTES = 16 * 2**20
_ENTRY_OVERHEAD = 400
Encode = Callable[[str], list[int]]


class _Chunk(Struct, frozen=True, gc=False):
    ids: "array[int]"
    loses_characters: bool
    size: int


class Encoder:
    def __init__(self, vocabulary: Vocabulary, markers: Markers, serving: bool = True) -> None:
        self._vocabulary = vocabulary
        self._markers = markers
        self.losses = LossFinder(vocabulary)
        secret = secrets.token_hex(10)
        self._aliases = {text: f"<{secret}{id_}>" for text, id_ in markers.ids.items()}
        # The unknown token also stands for characters that the tokenizer lacks.
        self._control_ids = frozenset(markers.ids.values()) - {vocabulary.unknown_id}
        # Nothing before these can change how they, or the text after them, are encoded.
        self._boundaries = {
            token.content
            for token in vocabulary.spec.added_tokens
            if not (token.lstrip or token.normalized or token.single_word)
        }
        self._fast = self._fast_encoder() if serving else None
        self.is_fast = self._fast is not None
        self._standard = self._twin() if serving and not self.is_fast else None
        # Keyed by text, not by a message's place: some templates rewrite earlier turns.
        self._cache: LRUCache[str, _Chunk] = LRUCache(CACHE_BYTES, getsizeof=lambda chunk: chunk.size)
        self._lock = threading.Lock()

    def encode(self, pieces: list[str]) -> tuple[list[int], bool]:
        """Takes text, marker, text, ... and gives the ids, and whether characters were lost."""
        ids: array[int] = array("I")
        lost, start = False, 0
        for end in range(1, len(pieces) + 1, 2):
            if end == len(pieces) or pieces[end] in self._boundaries:
                chunk = self._chunk(pieces, start, end)
                ids += chunk.ids
                lost |= chunk.loses_characters
                start = end
        return ids.tolist(), lost

    def _chunk(self, pieces: list[str], start: int, end: int) -> _Chunk:
        text = "".join([self._aliases[pieces[at]] if at % 2 else pieces[at] for at in range(start, end)])
        with self._lock:
            chunk = self._cache.get(text)
        if chunk is None:
            ids = self._encode(text)
            self._require_markers(ids, pieces[start | 1 : end : 2])
            lost = any(map(self.losses.loses, pieces[start + start % 2 : end : 2]))
            chunk = _Chunk(array("I", ids), lost, sys.getsizeof(text) + 4 * len(ids) + _ENTRY_OVERHEAD)
            if chunk.size <= CACHE_BYTES // 4:
                with self._lock:
                    self._cache[text] = chunk
        return chunk

    def _encode(self, text: str) -> list[int]:
        if self._fast:
            with suppress(ValueError):  # its regular expressions overflow on a million spaces
                return self._fast(text)
        if self._standard is None:
            self._standard = self._twin()
        ids: list[int] = self._standard.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _twin(self) -> Tokenizer:
        return Tokenizer.from_str(self._vocabulary.spec.renamed(self._aliases).to_json())

    def control_ids(self, ids: list[int]) -> list[int]:
        return list(filter(self._control_ids.__contains__, ids))

    def _require_markers(self, ids: list[int], markers: list[str]) -> None:
        if self.control_ids(ids) != self.control_ids([self._markers.ids[marker] for marker in markers]):
            raise invalid(
                "messages",
                f"the tokenizer does not keep the template's markers here ({' '.join(markers[:4])}). "
                "`gateway verify` shows the cause",
                "marker_lost",
            )

    def _fast_encoder(self) -> Encode | None:
        """fastokens, if it reads this tokenizer and gives the reference's ids on every probe."""
        if not self._vocabulary.is_byte_level or find_spec("fastokens") is None:
            return None
        import fastokens

        try:
            tokenizer = fastokens.Tokenizer.from_json_str(self._vocabulary.spec.renamed(self._aliases).to_json())
        except ValueError:
            return None

        def encode(text: str) -> list[int]:
            ids: list[int] = tokenizer.encode(text).ids
            return ids

        texts = [*probes.TEXTS, "".join(map(chr, range(0x250)))]
        texts += [f"{text} {marker}\n {text}{marker}{text}" for text in ("a", "") for marker in self._aliases]
        texts += [f"a{text} {text}b" for text in self._vocabulary.added.values()]
        for text in texts:
            aliased = self._markers.pattern.sub(lambda match: self._aliases[match[0]], text)
            if encode(aliased) != self._vocabulary.encode(text):
                return None
        return encode
