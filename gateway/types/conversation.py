"""A conversation in the shape that chat templates read."""

from typing import Any

from msgspec import Struct

from gateway.types.image import ImagePart

# role and content, and perhaps name, reasoning_content, tool_call_id, images, or tool_calls with parsed arguments.
# Once it is looked up, an assistant's has `kept`: a KeptTurn, or why there is none.
Message = dict[str, Any]
Tool = dict[str, Any]


class Conversation(Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] | None = None
    template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def image_parts(self) -> list[ImagePart]:
        return [part for message in self.messages if "images" in message for part in message["images"]]


def identity_of(message: Message) -> str:
    """Its text, and what tells its images from others."""
    text: str = message["content"]
    return "".join([*(part.digest for part in message["images"]), text]) if "images" in message else text


def tool_call(id_: str, name: str, arguments: dict[str, Any] | str) -> dict[str, Any]:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def is_instruction(message: Message) -> bool:
    return message["role"] in ("system", "developer")
