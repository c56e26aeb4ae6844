"""A turn costs what is new in it: the lookup and the prompt go on from the checkpoint that an earlier turn left."""

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from gateway.access.checkpoints import Checkpoints, Prefix
from gateway.pipeline.turns.identity import Trail
from gateway.prompt.abridging import Abridgement, Make
from gateway.prompt.prompter import Prompter
from gateway.types.conversation import Conversation
from gateway.types.prompt import Prompt
from gateway.types.turn import KeptTurn, Miss

MIN_MESSAGES = 12  # fewer are rendered as quickly as their abridgement is
_STRIDE = 8  # messages from one checkpoint to the next
_MOST_NEW = 64
_MESSAGE_BYTES = 1000  # its digests and its entries in tables
_STORED_GROWTH = 12  # a kept turn is held as bytes, parsed, and as an object for each id
_encode = msgspec.msgpack.Encoder().encode  # unlike `==`, it tells 1 from 1.0 and True, and keeps a dict's order


class Lookup(Struct, frozen=True):
    """Of a history's turns. `found` holds for as long as the store gives these values."""

    trail: Trail
    secrets: dict[int, tuple[bytes, ...]] = {}
    values: dict[bytes, bytes | None] = {}
    found: dict[int, KeptTurn | Miss] = {}


class Checkpoint(Struct, frozen=True):
    lookup: Lookup | None = None
    abridgement: Abridgement | None = None


class Resumption:
    """One request's use of the checkpoints. Only a request with the same `scope` finds what it leaves."""

    def __init__(self, store: Checkpoints[Checkpoint], conversation: Conversation, scope: object) -> None:
        messages, self._store = conversation.messages, store
        self._own: Prefix = (
            _encode([scope, conversation.tools, conversation.template_kwargs]),
            *map(_encode, messages),
        )
        ends = range(len(messages), max(0, len(messages) - _MOST_NEW), -1)
        before_turns = (end for end in ends if end == len(messages) or messages[end]["role"] == "assistant")
        self._earlier, last = store.first_of(self._own[: 1 + end] for end in before_turns)
        self.lookup, self._last = (last.lookup, last.abridgement) if last else (None, None)
        self.new_bytes = sum(map(len, self._own[len(self._earlier) if self._last else 0 :]))  # to be rendered

    def prompt(self, conversation: "Resumed", prompter: Prompter, make: Make) -> Prompt:
        is_due = len(self._own) - len(self._earlier) >= _STRIDE
        plain = Conversation(*astuple(conversation)[:-1])  # or the new checkpoint would hold the old one
        prompt, abridgement = prompter.abridger.prompt(plain, self._last, make, renew=is_due)
        if is_due or abridgement is not self._last:
            stored = sum(map(len, filter(None, self.lookup.values.values()))) if self.lookup else 0
            size = sum(map(len, self._own)) + _MESSAGE_BYTES * len(self._own) + _STORED_GROWTH * stored
            size += abridgement.size(prompter.encoder.id_bytes) if abridgement else 0
            self._store.replace(self._earlier, self._own, Checkpoint(self.lookup, abridgement), size)
        return prompt


class Resumed(Conversation, frozen=True, kw_only=True):
    """A conversation whose prompt may be made the short way."""

    resumption: Resumption
