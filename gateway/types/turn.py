"""A reply as the model wrote it, kept so that the model gets it back in the same tokens."""

from array import array
from typing import Literal

from msgspec import Struct

from gateway.types.update import Cut

# Why a turn of a history did not reach the model in its own ids.
Miss = Literal[
    "unknown",
    "edited",
    "other_model",
    "reasoning_stripped",
    "history_rewritten",
    "template",
    "cut",
    "control_token",
    "backend",
    "store_unavailable",
    "off",
]
TurnResult = Literal["exact", Miss]


def respelt(results: tuple[TurnResult, ...]) -> tuple[TurnResult, ...]:
    """Once a backend that takes text has made other ids of them."""
    return tuple("backend" if result == "exact" else result for result in results)


# Redis outlives an upgrade. A change to this form needs a new version, and the old one must still open.
class KeptTurn(Struct, frozen=True, kw_only=True, tag_field="version", tag=1, omit_defaults=True, gc=False):
    before: list[str]  # the end of its prompt: text, marker, text, ...
    packed_ids: bytes  # all that followed the prompt but the end token, as an array of 32-bit integers
    reasoning: bytes = b""  # a digest, if it has any
    context: bytes  # a digest of the instructions, tools and replies before it
    prompt_checksum: int
    miss: Miss | None = None  # why it cannot stand in a history
    is_closed: bool = True  # False: its text just stops, and the template's own ending must follow
    is_respelt: bool = False  # the engine did not report every id
    call_ids: tuple[str, ...] = ()  # as the model wrote them
    # To go on from a cut:
    cut: Cut | None = None
    new_turn: bool = True
    in_reasoning: bool = False
    prefilled: int = 0  # characters at the start of its text that the client wrote

    @property
    def ids(self) -> list[int]:
        return array("I", self.packed_ids).tolist()


class Comparison(Struct, frozen=True):
    """Of a request with an earlier one that its client named."""

    change: Literal["not_found", "unavailable", "model", "tools", "system", "messages", "effort", "variables"] | None
    missed_tokens: int = 0  # of the earlier prompt, roughly
    earlier_tokens: int = 0
