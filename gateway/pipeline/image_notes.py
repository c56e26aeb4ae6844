"""Puts a note in place of an image that the model cannot be given. A refusal would end an agent's work for good."""

from msgspec.structs import replace

from gateway.types.conversation import Conversation, Message
from gateway.types.image import ImagePart

_CANNOT_SEE = "[An image was left out here, because this model cannot see images.]"
_TOO_MANY = "[An image was left out here, because the conversation has too many.]"


def within_image_count(chat: Conversation, most: int, *, trims: bool) -> Conversation:
    """Leaves out images of tools' results beyond the first `most`. What a user attaches is left to be refused.

    `trims`: the oldest go, also those of earlier questions.
    """
    messages = chat.messages
    places = [(at, number) for at, message in enumerate(messages) for number in range(len(message.get("images", ())))]
    if len(places) <= most:
        return chat
    if trims and most:
        question = _start_of_last_question(messages)
        older = [(at, number) for at, number in places if at < question or messages[at]["role"] == "tool"]
        left_out = set(older[: len(places) - most])
    else:
        left_out = {(at, number) for at, number in places[most:] if messages[at]["role"] == "tool"}
    note = _TOO_MANY if most else _CANNOT_SEE
    noted = [
        _with_notes(message, [(at, number) in left_out for number in range(len(message["images"]))], note)
        if "images" in message
        else message
        for at, message in enumerate(messages)
    ]
    return replace(chat, messages=noted) if left_out else chat


def _start_of_last_question(messages: list[Message]) -> int:
    """It may be several of the user's messages."""
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return max((at + 1 for at in range(last) if messages[at]["role"] == "assistant"), default=0)


def _with_notes(message: Message, left_out: list[bool], note: str) -> Message:
    text, kept, start, pieces, length = message["content"], list[ImagePart](), 0, list[str](), 0
    for part, is_left_out in zip(message["images"], left_out, strict=True):
        pieces.append(piece := text[start : part.offset])
        start, length = part.offset, length + len(piece)
        if is_left_out:
            pieces.append(line := ("\n" if piece else "") + note + ("\n" if start < len(text) else ""))
            length += len(line)
        else:
            kept.append(replace(part, offset=length))
    rest = {key: value for key, value in message.items() if key != "images"}
    return rest | {"content": "".join([*pieces, text[start:]])} | ({"images": kept} if kept else {})
