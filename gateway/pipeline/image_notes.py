"""Puts a note in place of an image that the model cannot be given. A refusal would end an agent's work for good."""

from msgspec.structs import replace

from gateway.types.conversation import Conversation, Message
from gateway.types.image import Image, ImagePart

Position = tuple[int, int]  # the index of a message, and of one of its images
CANNOT_SEE, TOO_MANY = "this model cannot see images", "the conversation has too many"
TOO_LARGE, UNREADABLE = "it does not fit the limits on size", "its file cannot be read"


class ImageSelection:
    """Which of a conversation's images the model gets. Those of tools may go, and if it `trims`, all old ones."""

    def __init__(self, chat: Conversation, *, trims: bool) -> None:
        self._chat, messages = chat, chat.messages
        parts = {(at, number): part for at, m in enumerate(messages) for number, part in enumerate(m.get("images", ()))}
        question = _start_of_last_question(messages) if trims else 0
        self._spare = {each for each in parts if each[0] < question or messages[each[0]]["role"] == "tool"}
        self.positions = list(parts)
        order = sorted(parts, key=lambda each: (each not in self._spare, each), reverse=True) if trims else parts
        self.wanted = {position: parts[position] for position in order}  # the first have the first claim on a limit
        self.reasons: dict[Position, str] = {}

    def leave_out(self, position: Position, reason: str) -> bool:
        """False if the request must be refused instead."""
        if position in self._spare:
            del self.wanted[position]
            self.reasons[position] = reason
        return position in self._spare

    def conversation_with(self, images: dict[Position, Image]) -> Conversation:
        messages = [self._message(at, m, images) if "images" in m else m for at, m in enumerate(self._chat.messages)]
        return replace(self._chat, messages=messages)

    def _message(self, at: int, message: Message, images: dict[Position, Image]) -> Message:
        text, start, noted, kept = message["content"], 0, "", list[ImagePart]()
        for number, part in enumerate(message["images"]):
            noted, start = noted + text[start : part.offset], part.offset
            if reason := self.reasons.get((at, number)):
                noted += "\n" if noted and not noted.endswith("\n") else ""
                noted += f"[An image was left out here, because {reason}.]" + ("\n" if start < len(text) else "")
            else:
                kept.append(replace(part, offset=len(noted), url="", image=images[at, number]))
        rest = {key: value for key, value in message.items() if key != "images"}
        return rest | {"content": noted + text[start:]} | ({"images": kept} if kept else {})


def _start_of_last_question(messages: list[Message]) -> int:
    """It may be several of the user's messages."""
    last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return max((at + 1 for at in range(last) if messages[at]["role"] == "assistant"), default=0)
