"""What a model is given."""

from collections.abc import Iterable
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from gateway.types.image import Image, added_tokens
from gateway.types.notice import Notice, Notices
from gateway.types.turn import KeptTurn, TurnResult


class Prompt(Struct, frozen=True):
    ids: list[int]
    pieces: list[str] | None = None  # text, marker, text, ... after the last kept turn; None when the caller gave ids
    new_turn: bool = False  # else the model goes on with the text before it
    in_reasoning: bool = False
    notices: Notices = ()
    may_reason: bool = False  # the model is expected to reason next, or to go on reasoning
    in_answer: bool = False  # the prompt has opened the answer's wrapper
    unfinished_ids: tuple[int, ...] = ()  # its last ids, if they end inside a character
    images: tuple[Image, ...] = ()  # one for each placeholder in `ids`
    earlier: tuple[tuple[list[str], KeptTurn], ...] = ()  # each kept turn, with the pieces that lead to it
    settled: int = 0  # how many ids those have
    turns: tuple[TurnResult, ...] = ()  # for each of the assistant's messages
    continues: KeptTurn | None = None  # the cut reply with which it ends
    checksum: int = 0  # of the pieces in `earlier`
    is_irregular: bool = False  # its conversation was mended or reshaped as a whole, or lost characters

    @property
    def length(self) -> int:
        """In tokens, once an engine has expanded the placeholders. Where replicas differ, the most."""
        return len(self.ids) + added_tokens(self.images)

    def with_notice(self, notice: Notice) -> "Prompt":
        return replace(self, notices=(*self.notices, notice))


def checksum_of(texts: Iterable[list[str]], checksum: int = 0) -> int:
    """Of texts in pieces. It goes on from `checksum`."""
    for pieces in texts:
        checksum = crc32("".join(pieces).encode(), checksum)
    return checksum
