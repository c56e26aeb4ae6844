"""A tokenizer as its file defines it, and the bytes that each id stands for."""

import codecs
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import msgspec
from tokenizers import Tokenizer

from gateway.model.files import ModelFiles
from gateway.model.spec import TokenizerSpec, steps
from gateway.types.errors import SetupError

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE shows the 188 printable bytes as themselves, and the rest as U+0100 onwards.
HIDDEN_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], start=256))
_SPARE_ROW = "\ufffd".encode()  # a model may have rows beyond its tokenizer
_PADDING_ROWS = 4096  # more than any engine or conversion adds to round a model's embeddings up


class Vocabulary:
    def __init__(self, spec: TokenizerSpec, files: ModelFiles) -> None:
        source = spec.to_json()
        try:
            self.reference = Tokenizer.from_str(source)
        except Exception as error:  # tokenizers raises nothing narrower
            raise SetupError(f"{files.tokenizer_folder}: the tokenizer does not load: {error}") from None
        self.spec, self.digest = spec, hashlib.sha256(source.encode()).hexdigest()[:12]
        added = self.reference.get_added_tokens_decoder()
        self.added: dict[int, str] = {id_: token.content for id_, token in added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special and len(token.content) > 1)
        self.size: int = 1 + max([self.reference.get_vocab_size(with_added_tokens=False) - 1, *self.added])
        rows = files.text_config.get("vocab_size")
        self.id_limit = max(self.size, rows if isinstance(rows, int) else 0) + _PADDING_ROWS  # no model id reaches it
        decoders = {step.get("type") for step in steps(spec.decoder)}
        self.is_byte_level = "ByteLevel" in decoders
        to_bytes = _read_byte_level if self.is_byte_level else _piece_reader("ByteFallback" in decoders)
        self.table: list[bytes] = [to_bytes(self.reference.id_to_token(id_) or "") for id_ in range(self.size)]
        for id_, text in self.added.items():
            # Added tokens are their own text, but for SentencePiece's words and runs of spaces.
            if self.is_byte_level or not text.startswith("▁"):
                self.table[id_] = text.encode()
        unknown = spec.model_field("unk_token")
        # Not the config's `unk_token`: SmolLM2 and GPT-2 name their end of text there.
        self.unknown_id: int | None = self.id_of(unknown) if unknown else spec.model_field("unk_id")

        probe = self.reference.encode("a")
        if 0 not in probe.special_tokens_mask:
            raise SetupError(f"{files.tokenizer_folder}: the tokenizer cannot encode the letter a")
        first, last = probe.special_tokens_mask.index(0), probe.special_tokens_mask[::-1].index(0)
        self.special_prefix: list[int] = probe.ids[:first]
        self.special_suffix: list[int] = probe.ids[len(probe.ids) - last :]
        plain = self.encode("a")
        # SentencePiece puts a space before the first word, which decoding takes away again.
        self.adds_space = self.decode(plain) == " a" and self.reference.decode(plain) == "a"

    @cached_property
    def fingerprint(self) -> bytes:
        """Within one process, equal for vocabularies in which each id has the same meaning."""
        return hashlib.sha256(msgspec.msgpack.encode(self.table)).digest()

    def id_of(self, piece: str | None) -> int | None:
        id_: int | None = self.reference.token_to_id(piece) if piece else None
        return id_

    def piece(self, id_: int) -> str:
        piece: str | None = self.reference.id_to_token(id_) if 0 <= id_ < self.size else None
        return f"<id {id_}>" if piece is None else piece

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Reads markers in the text as control tokens, as every other server does."""
        # The batch call is the one that lets other threads run, and the fast one skips offsets.
        ids: list[int] = self.reference.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def bytes_of(self, id_: int) -> bytes:
        return self.table[id_] if 0 <= id_ < self.size else _SPARE_ROW

    def join(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.table[id_] if 0 <= id_ < self.size else _SPARE_ROW for id_ in ids])

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(ids).decode(errors="replace")

    def text_of(self, ids: Iterable[int]) -> str:
        """Decodes a whole text, without the space that the tokenizer put before it."""
        text = self.decode(ids)
        return text.removeprefix(" ") if self.adds_space else text

    def is_text(self, ids: Sequence[int], is_whole: bool) -> bool:
        """Whether they decode with nothing replaced. What is not whole may end inside a character."""
        try:
            codecs.utf_8_decode(self.join(ids), "strict", is_whole)
        except UnicodeDecodeError:
            return False
        return max(ids, default=0) < self.size

    def continues_character(self, id_: int) -> bool:
        return b"\x80" <= self.bytes_of(id_) < b"\xc0"

    def last_run(self, ids: Sequence[int]) -> list[int]:
        """The ids from the last one that begins with a character of its own."""
        starts = (at for at in reversed(range(len(ids))) if not self.continues_character(ids[at]))
        return list(ids[next(starts, 0) :])

    def joined_texts(self, ids: Iterable[int]) -> list[str | None]:
        """Each token's text. Of tokens that share a character, the first has the text of all, and the others None."""
        runs: list[list[bytes]] = []
        for id_ in ids:
            if not (runs and self.continues_character(id_)):
                runs.append([])
            runs[-1].append(self.bytes_of(id_))
        texts: list[str | None] = []
        for run in runs:
            texts += [b"".join(run).decode(errors="backslashreplace"), *[None] * (len(run) - 1)]
        return texts

    def spell(self, data: bytes) -> list[int]:
        """Ordinary ids for these bytes, longest first."""
        ids, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + 64), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids_by_bytes), None)
            if end is not None:
                ids.append(self._ids_by_bytes[data[start:end]])
            start = end or start + 1
        return ids

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        return {data: id_ for id_, data in enumerate(self.table) if id_ not in self.added}


def _read_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(HIDDEN_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _piece_reader(byte_fallback: bool) -> Callable[[str], bytes]:
    def read(piece: str) -> bytes:
        if byte_fallback and (match := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    return read
