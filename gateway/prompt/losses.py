"""Tells whether a tokenizer drops or changes any character of a text."""

import unicodedata
from collections.abc import Iterable

from gateway.model.vocabulary import Vocabulary

_ASCII = bytes(range(128))
_REMEMBERED_CHARACTERS = 20_000
_CHARACTERS_PER_TRIAL = 4096  # a text can have a million different ones


class LossFinder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._survivors: set[str] = set()
        self.lost_ascii = [text for text in (*map(chr, range(128)), "  ") if not self._survive([text])]

    def loses(self, text: str) -> bool:
        if any(map(text.__contains__, self.lost_ascii)):
            return True
        if text.isascii():
            return False
        untried = set(text.encode().translate(None, _ASCII).decode()) - self._survivors
        listed = list(untried)
        for start in range(0, len(listed), _CHARACTERS_PER_TRIAL):
            if not self._survive(listed[start : start + _CHARACTERS_PER_TRIAL]):
                return True
        if len(self._survivors) + len(untried) <= _REMEMBERED_CHARACTERS:
            self._survivors |= untried
        return False

    def _survive(self, characters: Iterable[str]) -> bool:
        """Equal after NFC, which Qwen applies and which changes no meaning."""
        text = f"a {' a '.join(f'b{each}b' for each in characters)} a"
        decoded = self._vocabulary.text_of(self._vocabulary.encode(text))
        return same_text(decoded.lstrip(" "), text)


def same_text(left: str, right: str) -> bool:
    return unicodedata.normalize("NFC", left) == unicodedata.normalize("NFC", right)
