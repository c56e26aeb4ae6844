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
    context: bytes  # everything else that its prompt was made from

    @property
    def for_any_reply(self) -> bytes:
        return sha256(self.after_all + b"any").digest()

    def for_turn(self, writer: bytes, turn: Message, reasoning: bytes) -> bytes:
        return sha256(self.after_all + writer + reasoning + meaning_of(turn)).digest()

    def for_calls(self, writer: bytes, turn: Message) -> bytes:
        ids = _canonical([call["id"] for call in turn["tool_calls"]])
        return sha256(self.after_last + writer + ids + meaning_of(turn)).digest()

    def for_cut(self, writer: bytes, turn: Message, reasoning: bytes) -> bytes:
        """To the letter, since white space at its end matters to what follows."""
        return sha256(self.after_all + writer + reasoning + b"cut" + turn["content"].encode()).digest()


def places_in(conversation: Conversation, scope: bytes) -> dict[int, Place]:
    """By index: those of the assistant's messages, and that of the reply to come."""
    messages = conversation.messages
    said, context = sha256(scope), sha256(_canonical([conversation.tools, conversation.template_kwargs]))
    places, last, instructions = {}, b"", b""
    for at in range(len(messages) + 1):
        if at == len(messages) or (message := messages[at])["role"] == "assistant":
            # Instructions that stand right before a turn are part of how its prompt ended.
            places[at] = Place(
                said.digest() + instructions, sha256(scope + last).digest() + instructions, context.digest()
            )
            if at < len(messages):
                context.update(meaning_of(message))
            continue
        digest = sha256(f"{message['role']} {message.get('name')!r} {identity_of(message)}".encode()).digest()
        if is_instruction(message):
            context.update(digest)
            instructions = sha256(instructions + digest).digest()
        else:
            said.update(digest)
            last, instructions = digest, b""
    return places


def meaning_of(turn: Message) -> bytes:
    """Without its reasoning, which clients drop, and its calls' ids, which some change."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    text = _canonical([turn["content"].strip(), turn.get("name"), calls])
    return _WHOLE_FLOAT.sub(rb"\1", text) if calls and b".0" in text else text


def reasoning_of(turn: Message) -> bytes:
    thought = turn.get("reasoning_content", "").strip()
    return sha256(thought.encode()).digest()[:16] if thought else b""
