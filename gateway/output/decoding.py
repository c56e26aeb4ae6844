"""From a reply's ids to its text, as they arrive."""

from codecs import utf_8_decode
from collections.abc import Sequence
from os.path import commonprefix

from gateway.model.vocabulary import Vocabulary


class Decoder:
    """Reads bytes, not pieces, so that a character may span tokens and an unfinished one spoils only itself."""

    def __init__(self, vocabulary: Vocabulary, begun: Sequence[int], strips_space: bool, leading_space: bytes) -> None:
        """`begun` are the prompt's last ids, if it ends inside a character. `leading_space` is the template's own."""
        self.has_replacement = False
        self._vocabulary = vocabulary
        data = vocabulary.join(begun) if begun else b""
        self._pending = data[utf_8_decode(data, "replace", False)[1] :]
        self._strips_space = strips_space
        self._leading_space = leading_space.removeprefix(b" ") if strips_space else leading_space

    def feed(self, ids: list[int]) -> str:
        data = self._vocabulary.bytes_of(ids[0]) if len(ids) == 1 else self._vocabulary.join(ids)
        if data and (self._strips_space or self._leading_space):
            data = self._without_leading_space(data)
        data = self._pending + data
        text, read = utf_8_decode(data, "replace", False)
        self._pending = data[read:]
        if "\ufffd" in text:
            self.has_replacement = True
        return text

    def flush(self) -> str:
        """A replacement for the character that was begun, if there is one."""
        return self._pending.decode(errors="replace")

    def _without_leading_space(self, data: bytes) -> bytes:
        if self._strips_space:
            data, self._strips_space = data.removeprefix(b" "), False
        shared = len(commonprefix([self._leading_space, data]))  # noqa: RUF071 (these are not paths)
        self._leading_space = b"" if data[shared:] else self._leading_space[shared:]
        return data[shared:]
