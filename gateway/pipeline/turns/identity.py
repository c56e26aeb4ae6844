"""Which turn is this? The secrets under which a reply is kept, made from what its conversation means. No I/O.

A turn's place is given by what the user and the tools said before it. So it is found again after an edit to the
instructions, the tools or an earlier reply. A turn with calls is also found by their ids, whatever came long before.
"""

import re
from hashlib import sha256

import msgspec
from msgspec import Struct

from gateway.types.conversation import Conversation, Message, identity_of, is_instruction

_canonical = msgspec.json.Encoder(order="sorted").encode
_WHOLE_FLOAT = re.compile(rb'("(?:[^"\\]|\\.)*+")|(?<=\d)\.0(?!\d)')  # JavaScript sends 1.0 back as 1


class Place(Struct, frozen=True, gc=False):
    """Where a reply stands in a conversation. Each field is a digest."""

    after_all: bytes  # that the user and the tools have said
    after_last: bytes  # of them
    history: bytes  # `after_all`, and the earlier replies
    context: bytes  # `history`, and everything else that its prompt was made from

    @property
    def for_any_reply(self) -> bytes:
        return sha256(self.after_all + b"any").digest()

    def for_turn(self, writer: bytes, turn: Message, reasoning: bytes) -> tuple[bytes, bytes]:
        """In this very context, and in any."""
        return self._both(writer + reasoning + meaning_of(turn))

    def for_calls(self, writer: bytes, turn: Message) -> bytes:
        ids = _canonical([call["id"] for call in turn["tool_calls"]])
        return sha256(self.after_last + writer + ids + meaning_of(turn)).digest()

    def for_cut(self, writer: bytes, turn: Message, reasoning: bytes) -> tuple[bytes, bytes]:
        """To the letter, since white space at its end matters to what follows."""
        return self._both(writer + reasoning + b"cut" + turn["content"].encode())

    def _both(self, turn: bytes) -> tuple[bytes, bytes]:
        anywhere = sha256(self.after_all + turn).digest()
        return sha256(anywhere + self.context).digest(), anywhere


class Trail:
    """The places of a conversation's turns, and the digests from which those of later turns follow."""

    def __init__(self, conversation: Conversation, scope: bytes, effort: str | None) -> None:
        """It begins before the first message."""
        self.places: dict[int, Place] = {}  # by index: of the assistant's messages, and of the reply to come
        self.length = 0
        self._scope, self._last, self._instructions = scope, b"", b""
        settings = _canonical([conversation.tools, conversation.template_kwargs, effort])
        self._digests = sha256(scope), sha256(), sha256(settings)

    def through(self, messages: list[Message]) -> "Trail":
        """A longer one. The messages must begin with those that this one has passed."""
        said, replies, settings = digests = self._digests[0].copy(), self._digests[1].copy(), self._digests[2].copy()
        places, last, instructions = dict(self.places), self._last, self._instructions
        for at in range(self.length, len(messages) + 1):
            if at == len(messages) or (message := messages[at])["role"] == "assistant":
                # Instructions that stand right before a turn are part of how its prompt ended.
                after_all = said.digest() + instructions
                history = after_all[:8] + replies.digest()[:8]
                context = history + settings.digest()[:16]
                places[at] = Place(after_all, self._scope + last + instructions, history, context)
                if at < len(messages):
                    replies.update(meaning_of(message))
                continue
            digest = sha256(f"{message['role']} {message.get('name')!r} {identity_of(message)}".encode()).digest()
            if is_instruction(message):
                settings.update(digest)
                instructions = sha256(instructions + digest).digest()
            else:
                said.update(digest)
                last, instructions = digest, b""
        longer = object.__new__(Trail)
        longer.places, longer.length, longer._digests = places, len(messages), digests
        longer._scope, longer._last, longer._instructions = self._scope, last, instructions
        return longer


def padding_of(turn: Message) -> tuple[str, str]:
    """The white space around its text. Clients trim that, but to put other white space there is an edit."""
    text = turn["content"]
    return text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]


def meaning_of(turn: Message) -> bytes:
    """Without its reasoning, which clients drop, and its calls' ids, which some change."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    # Calls part a text into blocks, which protocols join in different ways.
    content = turn["content"].strip().replace("\n", "") if calls else turn["content"].strip()
    text = _canonical([content, turn.get("name"), calls])
    return _WHOLE_FLOAT.sub(rb"\1", text) if calls and b".0" in text else text


def reasoning_of(turn: Message) -> bytes:
    thought = turn.get("reasoning_content", "").strip()
    return sha256(thought.encode()).digest()[:16] if thought else b""
