"""Encodes rendered text so that only the template's markers become control tokens.

A twin of the tokenizer knows each control token under a random alias. The template's markers are
swapped for those; a typed marker is, to the twin, ordinary text. Encoding the pieces between markers
separately would not do: SentencePiece tokenizers treat the start of a text differently.
"""

import secrets
import sys
import threading
from contextlib import suppress
from itertools import pairwise

from cachetools import LRUCache
from msgspec import Struct
from tokenizers import Tokenizer

from gateway.model.vocabulary import Vocabulary
from gateway.prompt import probes
from gateway.prompt.fast import Encode, fast_encoder
from gateway.prompt.limit import NO_LIMIT, PromptLimit
from gateway.prompt.losses import LossFinder
from gateway.prompt.markers import Markers
from gateway.prompt.wordpiece import fast_wordpiece, is_berts
from gateway.types.errors import invalid

CACHE_BYTES = 16 * 2**20
_ENTRY_OVERHEAD = 400
_ID_BYTES, _SHARED_ID_BYTES = 40, 8  # fastokens keeps one object for each id
# The pieces from one boundary to the next. A prompt's first run begins with text, and all others with a marker.
Run = tuple[str, ...]


class _Chunk(Struct, frozen=True, gc=False):
    ids: tuple[int, ...]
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
        self._standard: Tokenizer | None = None
        self._fast = self._fast_encoder() if serving else None
        self.is_fast = self._fast is not None
        self.id_bytes = _SHARED_ID_BYTES if self._fast else _ID_BYTES
        if serving and not self.is_fast:
            self._standard = self._twin()
        # Keyed by text, not by a message's place: some templates rewrite earlier turns.
        self._cache: LRUCache[Run, _Chunk] = LRUCache(CACHE_BYTES, getsizeof=lambda chunk: chunk.size)
        self._lock = threading.Lock()

    def encode(self, pieces: list[str], limit: PromptLimit = NO_LIMIT) -> tuple[list[int], bool]:
        """Takes text, marker, text, ... and gives the ids, and whether characters were lost."""
        cuts = [at for at in range(1, len(pieces), 2) if pieces[at] in self._boundaries]
        runs = [tuple(pieces[start:end]) for start, end in pairwise([0, *cuts, len(pieces)])]
        with self._lock:
            known = {run: self._cache.get(run) for run in set(runs)}
        ids: list[int] = []
        lost = False
        for run in runs:
            if (chunk := known[run]) is None:
                chunk = known[run] = self._new_chunk(run, limit, len(ids))
            ids += chunk.ids
            lost |= chunk.loses_characters
        limit.check_tokens(len(ids))
        return ids, lost

    def _new_chunk(self, run: Run, limit: PromptLimit, tokens_before: int) -> _Chunk:
        first_marker = len(run) % 2
        markers, texts, aliased = run[first_marker::2], run[1 - first_marker :: 2], list(run)
        aliased[first_marker::2] = [self._aliases[marker] for marker in markers]
        ids = limit.encode(self.encode_text, "".join(aliased), tokens_before)
        self._require_markers(ids, markers)
        size = sum(map(sys.getsizeof, run)) + len(ids) * self.id_bytes
        chunk = _Chunk(tuple(ids), any(map(self.losses.loses, texts)), size + _ENTRY_OVERHEAD)
        if chunk.size <= CACHE_BYTES // 4:
            with self._lock:
                self._cache[run] = chunk
        return chunk

    def with_aliases(self, text: str) -> str:
        """Lets `encode_text` read the text's markers as control tokens."""
        return self._markers.pattern.sub(lambda match: self._aliases[match[0]], text)

    def encode_text(self, text: str) -> list[int]:
        """A typed marker stays text."""
        try:
            return (self._fast or self._encode_standard)(text)
        except ValueError:  # the fast one's regular expressions overflow on a million spaces
            return self._encode_standard(text)

    def _encode_standard(self, text: str) -> list[int]:
        if self._standard is None:
            self._standard = self._twin()
        ids: list[int] = self._standard.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _twin(self) -> Tokenizer:
        return Tokenizer.from_str(self._vocabulary.spec.renamed(self._aliases).to_json())

    def control_ids(self, ids: list[int]) -> list[int]:
        return list(filter(self._control_ids.__contains__, ids))

    def _require_markers(self, ids: list[int], markers: tuple[str, ...]) -> None:
        if self.control_ids(ids) != self.control_ids([self._markers.ids[marker] for marker in markers]):
            raise invalid(
                "messages",
                f"the tokenizer does not keep the template's markers here ({' '.join(markers[:4])}). "
                "`gateway verify` shows the cause",
                "marker_lost",
            )

    def _fast_encoder(self) -> Encode | None:
        """fastokens or tokie, if it reads this tokenizer and gives the reference's ids on every probe."""
        if is_berts(self._vocabulary.spec):
            return fast_wordpiece(self._vocabulary.spec.renamed(self._aliases), self._encode_standard)
        encode = fast_encoder(self._vocabulary.spec.renamed(self._aliases)) if self._vocabulary.is_byte_level else None
        if encode is None:
            return None
        texts = [*probes.TEXTS, "".join(map(chr, range(0x250)))]
        texts += [f"{text} {marker}\n {text}{marker}{text}" for text in ("a", "") for marker in self._aliases]
        texts += [f"a{text} {text}b" for text in self._vocabulary.added.values()]
        aliased = list(map(self.with_aliases, texts))
        with suppress(ValueError):  # it may refuse a byte that has no token
            if list(map(encode, aliased)) == list(map(self._vocabulary.encode, texts)):
                return encode
        return None
