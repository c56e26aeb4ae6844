"""Anthropic's messages as a conversation."""

from itertools import groupby
from typing import Any, ClassVar

from msgspec import Struct

from gateway.api.anthropic.tools import Toolbox
from gateway.api.content import ContentPart, Unreadable, content_fields, image_part, labelled
from gateway.api.http.parsing import Json, convert, require_shallow
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.shapes import MAX_CALLS, join_parts
from gateway.types.conversation import Message, tool_call
from gateway.types.errors import invalid, unsupported
from gateway.types.notice import Notice

INVALID_JSON = "INVALID_JSON"  # Anthropic's key for arguments that are no JSON object
_FAILED = "The tool call failed."  # no template has a place for `is_error`
_FIELDS = {
    "text": ("text",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
}
_READABLE = ("text", "image", "document", "search_result")
_KINDS = {
    "system": ("text",),
    "user": (*_READABLE, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "compaction"),
}


class _ImageSource(Struct):
    read_if: ClassVar[ReadIf] = {"data": where("type", "base64"), "url": where("type", "url")}

    type: str
    data: str = ""
    url: str = ""


class _TextOrImage(Struct):
    read_as: ClassVar[ReadAs] = {"source": _ImageSource}
    read_if: ClassVar[ReadIf] = {"text": where("type", "text"), "source": where("type", "image")}

    type: str
    text: str | None = None
    source: Any = None


class _Source(_ImageSource):
    """Of an image or a document."""

    read_as: ClassVar[ReadAs] = {"content": _TextOrImage}
    read_if: ClassVar[ReadIf] = _ImageSource.read_if | {
        "data": where("type", "base64", "text"),
        "content": where("type", "content"),
    }

    content: Any = None


class _InAResult(_TextOrImage):
    read_as: ClassVar[ReadAs] = {"source": _Source, "content": _TextOrImage}
    read_if: ClassVar[ReadIf] = {
        "text": where("type", "text"),
        "source": where("type", "image", "document", "search_result"),
        "title": where("type", "document", "search_result"),
        "context": where("type", "document"),
        "content": where("type", "search_result"),
        "tool_name": where("type", "tool_reference"),
    }

    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    content: Any = None  # Any, so that an unsupported block is known by its type, not its shape


class Block(_InAResult):
    read_as: ClassVar[ReadAs] = _InAResult.read_as | {"content": _InAResult}
    read_if: ClassVar[ReadIf] = {
        **_InAResult.read_if,
        "thinking": where("type", "thinking"),
        "data": where("type", "redacted_thinking"),
        "content": where("type", "tool_result", "search_result", "compaction"),
        **dict.fromkeys(("id", "name", "input"), where("type", "tool_use")),
        **dict.fromkeys(("tool_use_id", "is_error"), where("type", "tool_result")),
        "status": lambda block: block["type"] == "tool_result" and block["status"] == "failed",
    }

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    data: Any = None  # left out with its block, which has a notice of its own
    is_error: bool | None = None
    status: str | None = None


Content = str | list[Block]
_Placed = tuple[Block, str]


class Turn(Struct):
    role: str
    content: Content


class TurnReader:
    def __init__(self, toolbox: Toolbox, notices: set[Notice]) -> None:
        self._toolbox, self._notices = toolbox, notices

    def read(self, system: Content, turns: list[Turn]) -> list[Message]:
        """Turns of one role that follow each other are one turn, as at Anthropic."""
        messages = self._messages("system", _blocks(system, "system", _KINDS["system"])) if system else []
        for at, turn in enumerate(turns):
            if turn.role not in _KINDS:
                problem = "must be user, assistant or system; a tool's result is a user's block"
                raise invalid(f"messages[{at}].role", problem)
        for role, group in groupby(enumerate(turns), key=lambda entry: entry[1].role):
            kinds = _KINDS[role]
            blocks = [each for at, turn in group for each in _blocks(turn.content, f"messages[{at}].content", kinds)]
            messages += self._messages(role, blocks)
        return messages

    def _messages(self, role: str, blocks: list[_Placed]) -> list[Message]:
        """Each result becomes a message of the role `tool`, in its place among the texts."""
        if role == "assistant":
            if any(block.type == "redacted_thinking" for block, _ in blocks):
                self._notices.add("content_dropped")
            return [_assistant_message(blocks)]
        messages: list[Message] = []
        for are_results, group in groupby(blocks, key=lambda entry: entry[0].type == "tool_result"):
            if are_results:
                messages += [self._result(block, f"{place}.content") for block, place in group]
            else:
                messages.append({"role": role} | content_fields(self._parts(list(group)), role, self._notices))
        return messages or [{"role": role, "content": ""}]

    def _result(self, block: Block, place: str) -> Message:
        parts = self._parts(_inner_blocks(block.content, place))
        if block.is_error or block.status == "failed":
            parts.insert(0, _FAILED)
        return {"role": "tool", **content_fields(parts, "tool", self._notices), "tool_call_id": block.tool_use_id}

    def _parts(self, blocks: list[_Placed]) -> list[ContentPart]:
        return [part for block, place in blocks for part in self._parts_of(block, place)]

    def _parts_of(self, block: Block, place: str) -> list[ContentPart]:
        match block.type:
            case "text":
                return [block.text or ""]
            case "image":
                return [_image(block, f"{place}.source")]
            case "document":
                return labelled(title=block.title, context=block.context) + self._document(block, place)
            case "search_result":
                texts = self._parts(_inner_blocks(block.content, f"{place}.content", ("text",)))
                return labelled(title=block.title, source=convert(block.source, str, f"{place}.source")) + texts
            case "tool_reference" if text := self._toolbox.load(block.tool_name or ""):
                return [text]
        return [Unreadable(block.type, f"{place}.type", "is not one that the gateway takes")]

    def _document(self, block: Block, place: str) -> list[ContentPart]:
        source = convert(block.source, _Source, f"{place}.source")
        if source.type == "text":
            return [source.data]
        if source.type == "content":
            return self._parts(_inner_blocks(source.content, f"{place}.source.content", ("text", "image")))
        problem = "the gateway takes no `document` but one whose source is `text` or `content`"
        return [Unreadable("document", f"{place}.type", problem)]


def _inner_blocks(content: object, place: str, kinds: tuple[str, ...] | None = None) -> list[_Placed]:
    return _blocks(convert(content or "", Content, place), place, kinds)  # type: ignore[arg-type]


def _blocks(content: Content, place: str, kinds: tuple[str, ...] | None) -> list[_Placed]:
    if isinstance(content, str):
        return [(Block("text", content), place)]
    placed = [(block, f"{place}[{at}]") for at, block in enumerate(content)]
    for block, spot in placed:
        if kinds and block.type not in kinds:
            problem = f"the gateway takes no such block here, only {', '.join(kinds)}"
            raise unsupported(f"{spot}.type", problem)
        for field in _FIELDS.get(block.type, ()):
            if getattr(block, field) is None:
                raise invalid(f"{spot}.{field}", "is required", "missing_required_parameter")
    return placed


def _text_of(blocks: list[_Placed], kind: str = "text") -> str:
    return join_parts([getattr(block, kind) for block, _ in blocks if block.type == kind])


def _assistant_message(blocks: list[_Placed]) -> Message:
    summaries = [convert(b.content or "", str, f"{place}.content") for b, place in blocks if b.type == "compaction"]
    message: Message = {"role": "assistant", "content": join_parts([*summaries, _text_of(blocks)])}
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


def _image(block: Block, place: str) -> ContentPart:
    source = convert(block.source, _ImageSource, place)
    if source.type not in ("base64", "url"):
        return Unreadable("image", f"{place}.type", "must be base64 or url: the gateway keeps no files")
    return image_part(source.url if source.type == "url" else f"data:;base64,{source.data}", place)
