"""The input items of /v1/responses: as a conversation, and as the list that a client can fetch."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from msgspec import Struct

from gateway.api.http.parsing import Json, convert, without_nulls
from gateway.api.http.unread import Kinds, ReadAs, ReadIf, where
from gateway.api.openai.messages import Content, read_arguments, read_content, text_of
from gateway.api.openai.response_reasoning import packed, unpacked
from gateway.api.openai.response_tools import CUSTOM_ARGUMENT, SEARCH, TOOLS, Toolset, qualified_name
from gateway.types.conversation import Message, tool_call
from gateway.types.errors import invalid
from gateway.types.notice import Notice


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    type: Literal["message"] = "message"


class _WithContent(Struct):
    content: Content = None
    encrypted_content: str | None = None

    def text(self, place: str, notices: set[Notice]) -> str:
        text = text_of(self.content, place)
        carried = unpacked(self.encrypted_content) if self.encrypted_content else text
        if carried is None or (text and text != carried):
            notices.add("parameter_ignored" if text else "content_dropped")
        return text or carried or ""


class _ReasoningItem(_WithContent, kw_only=True):
    type: Literal["reasoning"]


class _CallItem(Struct):
    read_if: ClassVar[ReadIf] = {
        "arguments": where("type", "function_call"),
        "input": where("type", "custom_tool_call"),
    }

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""  # of a function
    input: str = ""  # of a custom tool


class _ResultItem(Struct):
    read_if: ClassVar[ReadIf] = dict.fromkeys(("name", "namespace"), where("call_id", None, ""))

    type: Literal["function_call_output", "custom_tool_call_output"]
    output: Content
    call_id: str = ""
    name: str = ""  # for an output that answers no call, which Codex sends
    namespace: str = ""


class _SearchItem(Struct):
    type: Literal["tool_search_call"]
    arguments: Any = None
    call_id: str = ""


class _FoundItem(Struct):
    read_as: ClassVar[ReadAs] = {"tools": TOOLS}

    type: Literal["tool_search_output"]
    tools: list[Json]
    call_id: str = ""


class _ItemReference(Struct):
    type: Literal["item_reference"]
    id: str


ITEMS: Kinds = {
    None: _MessageItem,
    "message": _MessageItem,
    "reasoning": _ReasoningItem,
    "function_call": _CallItem,
    "custom_tool_call": _CallItem,
    "function_call_output": _ResultItem,
    "custom_tool_call_output": _ResultItem,
    "tool_search_call": _SearchItem,
    "tool_search_output": _FoundItem,
    "item_reference": _ItemReference,
}


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or without_nulls(item).keys() == {"id"}


def read_items(items: Iterable[tuple[str, Json]], toolset: Toolset, notices: set[Notice]) -> list[Message]:
    """Each item comes with its place in the request, for errors."""
    messages: list[Message] = []
    for place, item in items:
        _add_item(messages, without_nulls(item), place, toolset, notices)
    return messages


def _add_item(messages: list[Message], item: Json, place: str, toolset: Toolset, notices: set[Notice]) -> None:
    """A turn of the assistant's comes as several items: reasoning, then text, then calls."""

    def assistant_turn(*must_lack: str) -> Message:
        last = messages[-1] if messages else None
        if not last or last["role"] != "assistant" or any(last.get(field) for field in must_lack):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match kind := item.get("type", "message"):
        case "message":
            message = convert(item, _MessageItem, place)
            content = read_content(message.content, f"{place}.content", message.role, notices)
            if message.role == "assistant" and messages and "tool_calls" in messages[-1]:  # text between calls
                messages[-1]["content"] = "\n".join(filter(None, (messages[-1]["content"], content["content"])))
            elif message.role == "assistant":
                assistant_turn("content").update(content)
            else:
                messages.append({"role": message.role} | content)
        case "reasoning":
            thought = convert(item, _ReasoningItem, place).text(f"{place}.content", notices)
            turn = assistant_turn("reasoning_content", "content", "tool_calls")
            turn.update({"reasoning_content": thought} if thought else {})
        case "function_call" | "custom_tool_call":
            call = convert(item, _CallItem, place)
            given = call.arguments if kind == "function_call" else {CUSTOM_ARGUMENT: call.input}
            name, arguments = qualified_name(call.namespace, call.name), read_arguments(given, f"{place}.arguments")
            assistant_turn().setdefault("tool_calls", []).append(tool_call(call.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, _ResultItem, place)
            output = read_content(result.output, f"{place}.output", "tool", notices)
            if not (result.call_id or result.name):
                raise invalid(f"{place}.call_id", "is required", "missing_required_parameter")
            named = {} if result.call_id else {"name": qualified_name(result.namespace, result.name)}
            messages.append({"role": "tool", **output, "tool_call_id": result.call_id} | named)
        case "tool_search_call":
            search = convert(item, _SearchItem, place)
            arguments = read_arguments(search.arguments, f"{place}.arguments")
            assistant_turn().setdefault("tool_calls", []).append(tool_call(search.call_id, SEARCH, arguments))
        case "tool_search_output":
            found = convert(item, _FoundItem, place)
            text = toolset.load(found.tools, f"{place}.tools")
            messages.append({"role": "tool", "content": text, "tool_call_id": found.call_id})
        case _:
            kinds = "message, reasoning, item_reference, function_call, custom_tool_call, tool_search_call or an output"
            raise invalid(f"{place}.type", f"must be {kinds}")


def with_continuation(items: list[Json], output: list[Json]) -> list[Json]:
    """A conversation, then the output that continued its last item. The two halves of that item become one."""
    last, first = items[-1], output[0]
    if (last.get("type") or "message") != first["type"]:
        return items + output
    (part,) = first["content"]
    text = convert(last, _WithContent).text("previous_response_id", set()) + part["text"]
    carried = {"encrypted_content": packed(text)} if "encrypted_content" in first else {}
    return [*items[:-1], first | {"content": [part | {"text": text}]} | carried, *output[1:]]


def listed_items(items: list[Json], response_id: str) -> list[Json]:
    """The items as `input_items` lists them. Each gets a unique id, since pagination uses ids."""
    listed: dict[str, Json] = {}
    for index, item in enumerate(items):
        id_ = item.get("id")
        if not isinstance(id_, str) or id_ in listed:
            id_ = f"item_{response_id.removeprefix('resp_')}{index}"
        listed[id_] = _with_default_fields(without_nulls(item)) | {"id": id_}
    return list(listed.values())


def _with_default_fields(item: Json) -> Json:
    item = {"type": "message", "status": "completed"} | item
    if item["type"] == "reasoning":
        return {"summary": []} | item
    if item["type"] != "message":
        return item
    is_output = item["role"] == "assistant"
    parts = item["content"]
    if isinstance(parts, str):
        parts = [{"type": "output_text" if is_output else "input_text", "text": parts}]
    of_text: Json = {"annotations": [], "logprobs": []} if is_output else {}
    of_image = {"detail": "auto"}
    return item | {"content": [(of_image if part["type"] == "input_image" else of_text) | part for part in parts]}
