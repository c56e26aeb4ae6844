"""tokie, which encodes for BERT's tokenizers ten times as fast as tokenizers does."""

import re
import tempfile
from collections.abc import Iterable
from importlib.util import find_spec

from gateway.model.spec import TokenizerSpec, steps
from gateway.prompt import probes
from gateway.prompt.fast import Encode

_ASCII = bytes(range(128))
_LONGEST_TEXT = 8192  # tokie divides a much longer one among threads, even in the middle of a word
_TRIALS_PER_TEXT = 16  # each costs as much as a few words
_REMEMBERED_CHARACTERS = 50_000


class FastWordPiece:
    """BERT treats each character by itself. So tokie gets a text only if it was right about each of its characters."""

    def __init__(self, fast: Encode, reference: Encode) -> None:
        self._fast = fast
        self._reference = reference
        self._right: set[str] = set()
        self._wrong: set[str] = set()
        self._try(_ASCII.decode())
        self._has_wrong_ascii = re.compile("|".join(map(re.escape, self._wrong)) or "(?!)").search

    def encode(self, text: str) -> list[int]:
        is_safe = len(text) <= _LONGEST_TEXT and not self._has_wrong_ascii(text)
        if is_safe and not text.isascii():
            characters = set(text.encode().translate(None, _ASCII).decode())
            if not characters <= self._right and len(self._right) + len(self._wrong) < _REMEMBERED_CHARACTERS:
                self._try(list(characters - self._right - self._wrong)[:_TRIALS_PER_TEXT])
            is_safe = characters <= self._right
        return self._fast(text) if is_safe else self._reference(text)

    def _try(self, characters: Iterable[str]) -> None:
        for each in characters:
            text = f"{each} a{each}b {each}{each} 1{each}. b{each}"
            (self._right if self._fast(text) == self._reference(text) else self._wrong).add(each)


def is_berts(spec: TokenizerSpec) -> bool:
    kinds = [step.get("type") for step in steps(spec.normalizer) + steps(spec.pre_tokenizer)]
    return kinds == ["BertNormalizer", "BertPreTokenizer"]


def fast_wordpiece(spec: TokenizerSpec, reference: Encode) -> Encode | None:
    """None unless tokie gives the reference's ids on every probe."""
    if find_spec("tokie") is None:
        return None
    import tokie

    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".json") as file:
            file.write(spec.to_json())
            file.flush()
            tokenizer = tokie.Tokenizer.from_json(file.name)
    except (OSError, tokie.TokieError):
        return None

    encode = FastWordPiece(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, reference).encode
    texts = [*probes.TEXTS, "[UNK] [CLS] ##a a##b", *(letter * n for n in (100, 101) for letter in "aя")]
    texts += [f"{token.content}a{token.content} A {token.content.upper()}" for token in spec.added_tokens]
    return encode if all(encode(text) == reference(text) for text in texts) else None
