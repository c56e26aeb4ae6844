"""Keeps images in their places while a conversation is guarded, reshaped and rendered.

Meanwhile each image is a numbered mark in its message's text, so whatever joins or moves texts carries it along.
A mark is made of the guard character, which the request does not have, so no user can type one.
"""

import re
from collections.abc import Callable
from typing import Any

from gateway.types.conversation import Conversation, Message
from gateway.types.errors import invalid
from gateway.types.image import Image


def mark(number: int, guard: str) -> str:
    return f"{guard}{guard}:{number}{guard}"


def marked_text(message: Message, guard: str, guard_text: Callable[[str, str], str], images: list[Image]) -> str:
    """The message's guarded text. Its images are added to `images`, where each mark's number is the index."""
    text, pieces, start = message["content"], [], 0
    for part in message["images"]:
        if part.image is None:
            raise invalid(part.place, "only a replica can count an image. Send the request to a gateway's /tokenize")
        pieces += [guard_text(text[start : part.offset], guard), mark(len(images), guard)]
        images.append(part.image)
        start = part.offset
    return "".join([*pieces, guard_text(text[start:], guard)])


def marked_numbers(conversation: Conversation, guard: str) -> list[int]:
    return [int(number) for message in conversation.messages for number in _split(message["content"], guard)[1::2]]


def has_marks(text: str, guard: str) -> bool:
    return guard in text and f"{guard}{guard}:" in text  # one character is found much sooner


def as_parts(text: str, guard: str) -> list[dict[str, Any]]:
    """A message's content in the form in which templates take images."""
    pieces = enumerate(_split(text, guard))
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]
    return parts or [{"type": "text", "text": ""}]


def _split(text: str, guard: str) -> list[str]:
    return re.split(rf"{guard}{guard}:(\d+){guard}", text)
