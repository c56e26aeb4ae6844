"""OpenAI's messages as a conversation."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from gateway.api.content import (
    INSTRUCTING_ROLES,
    ROLES_WITH_IMAGES,
    ContentPart,
    Unreadable,
    content_fields,
    image_part,
    labelled,
    text_in_file,
)
from gateway.api.http.parsing import MAX_NESTING, Json, decode, require_shallow
from gateway.api.http.unread import ReadIf, where
from gateway.api.shapes import MAX_CALLS, MAX_MESSAGES
from gateway.types.conversation import Message, tool_call
from gateway.types.errors import ApiError, invalid, unsupported
from gateway.types.notice import Notice

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_PARTS = ("image_url", "input_image")
_FILE_PARTS = ("file", "input_file")


class _ImageUrl(Struct):
    read_if: ClassVar[ReadIf] = {"detail": where("detail", "low")}

    url: str
    detail: str | None = None


class _File(Struct):
    file_data: str | None = None
    filename: str | None = None


class Part(_File, kw_only=True):
    read_if: ClassVar[ReadIf] = {
        "text": where("type", *_TEXT_PARTS),
        "refusal": where("type", "refusal"),
        "image_url": where("type", *_IMAGE_PARTS),
        "file": where("type", "file"),
        **dict.fromkeys(_File.__struct_fields__, lambda part: part.get("type") in _FILE_PARTS and not part.get("file")),
        "detail": lambda part: part["detail"] == "low" and isinstance(part.get("image_url"), str),
    }

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None  # chat nests it, and Responses does not
    detail: str | None = None
    file: _File | None = None  # likewise


Content = str | list[Part] | None


class _Function(Struct):
    name: str
    arguments: str | Json | None = None


class _Call(Struct):
    id: str
    function: _Function


class ChatMessage(Struct):
    read_if: ClassVar[ReadIf] = {
        "reasoning_content": where("role", "assistant"),
        "reasoning": lambda m: m["role"] == "assistant" and m.get("reasoning_content") in (None, "", m["reasoning"]),
        "refusal": where("content", None, []),
        "tool_call_id": where("role", "tool"),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Annotated[list[_Call], Meta(max_length=MAX_CALLS)] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


def read_messages(messages: list[ChatMessage], notices: set[Notice]) -> list[Message]:
    return [_message(message, index, notices) for index, message in enumerate(messages)]


def _message(message: ChatMessage, index: int, notices: set[Notice]) -> Message:
    role, content = message.role, message.content
    read: Message = {"role": role, "content": content}
    if content is None and role == "assistant":
        read["content"] = message.refusal or ""
    elif not isinstance(content, str) or role in INSTRUCTING_ROLES:
        if content is None:
            raise invalid(f"messages[{index}].content", "is required", "missing_required_parameter")
        given = content if isinstance(content, str) else content or message.refusal
        read = {"role": role} | read_content(given, f"messages[{index}].content", role, notices)
    if message.name:
        read["name"] = message.name
    if message.audio is not None:
        raise unsupported(f"messages[{index}].audio", "the gateway takes text and images only")
    if message.function_call is not None:
        raise unsupported(f"messages[{index}].function_call", "use tool_calls")
    if message.tool_calls:
        if role != "assistant":
            raise invalid(f"messages[{index}].tool_calls", "only the assistant can call tools")
        read["tool_calls"] = calls = list[Json]()
        for call in message.tool_calls:
            place = f"messages[{index}].tool_calls[{len(calls)}].function.arguments"
            calls.append(tool_call(call.id, call.function.name, read_arguments(call.function.arguments, place)))
    if role == "assistant" and (thought := message.reasoning_content or message.reasoning):
        read["reasoning_content"] = thought
    if role == "tool":
        if message.tool_call_id is None:
            raise invalid(f"messages[{index}].tool_call_id", "is required", "missing_required_parameter")
        read["tool_call_id"] = message.tool_call_id
    return read


def read_content(content: Content, place: str, role: str, notices: set[Notice]) -> Message:
    """A message's `content`, and its `images` if it has any."""
    if not isinstance(content, list):
        text = content or ""
        return content_fields([text], role, notices) if role in INSTRUCTING_ROLES else {"content": text}
    parts = [each for index, part in enumerate(content) for each in _read_part(part, f"{place}[{index}]", role)]
    return content_fields(parts, role, notices)


def text_of(content: Content, place: str) -> str:
    return str(read_content(content, place, "assistant", set())["content"])


def _read_part(part: Part, place: str, role: str) -> list[ContentPart]:
    if part.type in _IMAGE_PARTS:
        if role not in ROLES_WITH_IMAGES:
            raise unsupported(f"{place}.type", "only a user's message or a tool's result can have an image")
        if part.image_url is None:
            problem = "is required: the gateway keeps no files"
            return [Unreadable("image", f"{place}.image_url", problem, "missing_required_parameter")]
        given = _ImageUrl(part.image_url, part.detail) if isinstance(part.image_url, str) else part.image_url
        return [image_part(given.url, f"{place}.image_url", given.detail)]
    file = part.file or part
    if part.type in _FILE_PARTS and (text := text_in_file(file.file_data or "")) is not None:
        return [*labelled(file=file.filename), text]
    if part.type not in _TEXT_PARTS and part.type != "refusal":
        problem = "the gateway takes only text, images, and text files in a `data:` URL"
        return [Unreadable(part.type, f"{place}.type", problem)]
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise invalid(f"{place}.text", "is required", "missing_required_parameter")
    return [text]


def read_arguments(arguments: str | Json | None, place: str) -> Json | str:
    """Templates expect an object, and would quote its JSON a second time. What a model wrote wrongly stays text."""
    value: object = arguments or {}
    if isinstance(arguments, str):
        try:
            value = decode(arguments.strip() or "{}")
        except ApiError:
            return arguments
    if not isinstance(value, dict):
        return str(arguments)
    if not isinstance(arguments, str) or arguments.count("{") + arguments.count("[") > MAX_NESTING:
        require_shallow(value, place)
    return value
