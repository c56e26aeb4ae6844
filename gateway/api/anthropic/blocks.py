"""Anthropic's messages as a conversation."""

from itertools import groupby
from typing import Any, ClassVar

from msgspec import Struct

from gateway.api.content import content_fields, image_part
from gateway.api.http.parsing import Json, convert, require_shallow
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.shapes import MAX_CALLS, join_parts
from gateway.types.conversation import Message, tool_call
from gateway.types.errors import invalid, unsupported
from gateway.types.image import ImagePart

INVALID_JSON = "INVALID_JSON"  # Anthropic's key for arguments that are no JSON object
_FIELDS = {"text": ("text",), "thinking": ("thinking",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
_KINDS = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_IN_A_RESULT = ("text", "image")


class _Source(Struct):
    read_if: ClassVar[ReadIf] = {"data": where("type", "base64"), "url": where("type", "url")}

    type: str
    data: str = ""
    url: str = ""


class _TextOrImage(Struct):
    read_as: ClassVar[ReadAs] = {"source": _Source}
    read_if: ClassVar[ReadIf] = {"text": where("type", "text"), "source": where("type", "image")}

    type: str
    text: str | None = None
    source: Any = None


class Block(_TextOrImage):
    read_as: ClassVar[ReadAs] = _TextOrImage.read_as | {"content": _TextOrImage}
    read_if: ClassVar[ReadIf] = {
        **_TextOrImage.read_if,
        "thinking": where("type", "thinking"),
        "data": where("type", "redacted_thinking"),
        **dict.fromkeys(("id", "name", "input"), where("type", "tool_use")),
        **dict.fromkeys(("tool_use_id", "content"), where("type", "tool_result")),
    }

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    data: Any = None  # left out with its block, which has a notice of its own
    content: Any = None  # of a tool's result. Any, so that an unsupported block is refused by its type, not its shape


Content = str | list[Block]
_Placed = tuple[Block, str]


class Turn(Struct):
    role: str
    content: Content


def read_turns(system: Content, turns: list[Turn]) -> list[Message]:
    """Turns of one role that follow each other are one turn, as at Anthropic."""
    messages = [{"role": "system", "content": _text_of(_blocks(system, "system", _KINDS["system"]))}] if system else []
    for at, turn in enumerate(turns):
        if turn.role not in _KINDS:
            raise invalid(
                f"messages[{at}].role", "must be user, assistant or system; a tool's result is a user's block"
            )
    for role, group in groupby(enumerate(turns), key=lambda entry: entry[1].role):
        kinds = _KINDS[role]
        blocks = [each for at, turn in group for each in _blocks(turn.content, f"messages[{at}].content", kinds)]
        messages += [_assistant_message(blocks)] if role == "assistant" else _other_messages(role, blocks)
    return messages


def _blocks(content: Content, place: str, kinds: tuple[str, ...]) -> list[_Placed]:
    if isinstance(content, str):
        return [(Block("text", content), place)]
    placed = [(block, f"{place}[{at}]") for at, block in enumerate(content)]
    for block, spot in placed:
        if block.type not in kinds:
            problem = f"the gateway takes no `{block.type[:40]}` block here, only {', '.join(kinds)}"
            raise unsupported(f"{spot}.type", problem)
        for field in _FIELDS.get(block.type, ()):
            if getattr(block, field) is None:
                raise invalid(f"{spot}.{field}", "is required", "missing_required_parameter")
    return placed


def _text_of(blocks: list[_Placed], kind: str = "text") -> str:
    return join_parts([getattr(block, kind) for block, _ in blocks if block.type == kind])


def _assistant_message(blocks: list[_Placed]) -> Message:
    message: Message = {"role": "assistant", "content": _text_of(blocks)}
    if calls := [(block, place) for block, place in blocks if block.type == "tool_use"]:
        if len(calls) > MAX_CALLS:
            raise invalid(calls[MAX_CALLS][1], f"a turn may have at most {MAX_CALLS} tool calls")
        message["tool_calls"] = [_call(block, place) for block, place in calls]
    if thought := _text_of(blocks, "thinking"):
        message["reasoning_content"] = thought
    return message


def _call(block: Block, place: str) -> Json:
    require_shallow(block.input, f"{place}.input")
    as_written = block.input.get(INVALID_JSON) if len(block.input) == 1 else None
    return tool_call(block.id or "", block.name or "", as_written if isinstance(as_written, str) else block.input)


def _other_messages(role: str, blocks: list[_Placed]) -> list[Message]:
    """Each result becomes a message of the role `tool`, in its place among the texts."""
    messages: list[Message] = []
    for are_results, group in groupby(blocks, key=lambda entry: entry[0].type == "tool_result"):
        if are_results:
            messages += [_result(block, f"{place}.content") for block, place in group]
        else:
            messages.append({"role": role} | _content_of(list(group)))
    return messages or [{"role": role, "content": ""}]


def _result(block: Block, place: str) -> Message:
    content: Content = convert(block.content or "", Content, place)  # type: ignore[arg-type]
    return {"role": "tool", **_content_of(_blocks(content, place, _IN_A_RESULT)), "tool_call_id": block.tool_use_id}


def _content_of(blocks: list[_Placed]) -> Message:
    return content_fields([_image(b, f"{place}.source") if b.type == "image" else b.text or "" for b, place in blocks])


def _image(block: Block, place: str) -> ImagePart:
    source = convert(block.source, _Source, place)
    if source.type not in ("base64", "url"):
        raise unsupported(f"{place}.type", "must be base64 or url: the gateway keeps no files")
    return image_part(source.url if source.type == "url" else f"data:;base64,{source.data}", place)
