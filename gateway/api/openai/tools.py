"""`tools` and `tool_choice`, in the shapes of both the chat and the responses endpoint."""

from typing import ClassVar, Literal

from msgspec import Struct

from gateway.api.http.parsing import Json, convert, require_shallow, without_nulls
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.shapes import MAX_TOOLS, ToolName
from gateway.types.conversation import Tool
from gateway.types.errors import invalid, unsupported
from gateway.types.job import ToolChoice

ToolChoiceParameter = Literal["none", "auto", "required"] | Json


class _Function(Struct):
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class ToolFields(_Function, kw_only=True):
    """What is read of a tool. It stays JSON, to keep the order of its keys."""

    read_if: ClassVar[ReadIf] = dict.fromkeys(_Function.__struct_fields__, where("function", None))

    type: Literal["function"]
    function: _Function | None = None


class _Named(Struct):
    name: str


class _Reference(Struct):
    read_if: ClassVar[ReadIf] = {"name": where("function", None)}

    type: str
    name: str | None = None
    function: _Named | None = None


class _Allowed(Struct):
    read_as: ClassVar[ReadAs] = {"tools": _Reference}

    mode: Literal["auto", "required"]
    tools: list[Json]


class ToolChoiceFields(_Reference):
    """What is read of a `tool_choice` that is an object."""

    read_as: ClassVar[ReadAs] = _Allowed.read_as
    read_if: ClassVar[ReadIf] = {
        "name": lambda choice: choice.get("type") != "allowed_tools" and "function" not in choice,
        "function": where("type", "function"),
        "allowed_tools": where("type", "allowed_tools"),
    } | dict.fromkeys(("mode", "tools"), lambda it: it.get("type") == "allowed_tools" and "allowed_tools" not in it)

    allowed_tools: _Allowed | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Json] | None = None


def read_tools(tools: list[Json] | None, places: list[str] | None = None) -> list[Tool] | None:
    """Keeps the client's keys in their order and adds none, since the template writes them out."""
    if not tools:
        return None
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"at most {MAX_TOOLS} are allowed")
    read: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        place = places[index] if places else f"tools[{index}]"
        require_shallow(tool, place)
        function = _function_of(tool, place)
        if function["name"] in read:
            raise invalid(place, "another tool has its name too", quote=function["name"])
        read[function["name"]] = {"type": "function", "function": function}
    return list(read.values())


def choose_tools(
    tools: list[Tool] | None, choice: ToolChoiceParameter, parallel: bool
) -> tuple[list[Tool] | None, ToolChoice]:
    """The tools, and what the model must do with them."""
    by_name = {tool["function"]["name"]: tool for tool in tools or ()}

    def known(reference: Json, place: str) -> str:
        name: str = _function_of(reference, place)["name"]
        if name not in by_name:
            raise invalid("tool_choice", "`tools` has none of this name", quote=name)
        return name

    if choice == "none":
        return tools, ToolChoice(allowed=frozenset())
    names = None
    if isinstance(choice, dict):
        if choice.get("type") != "allowed_tools":
            return tools, ToolChoice("required", known(choice, "tool_choice"), parallel)
        allowed = convert(choice.get("allowed_tools", choice), _Allowed, "tool_choice")
        names, choice = frozenset(known(reference, "tool_choice") for reference in allowed.tools), allowed.mode
    if choice == "required" and not (tools if names is None else names):
        raise invalid("tool_choice", "requires a tool, and `tools` has none")
    return tools, ToolChoice(choice, None, parallel, names)


def _function_of(tool: Json, place: str) -> Json:
    """The chat endpoint nests a function's fields, and the responses endpoint does not."""
    if tool.get("type") != "function":
        raise unsupported(f"{place}.type", "must be `function`")
    if "function" in tool:
        place += ".function"
        function = tool["function"] if type(tool["function"]) is dict else convert(tool["function"], Json, place)
    else:
        function = {name: value for name, value in tool.items() if name != "type"}
    function = without_nulls(function) if None in function.values() else function
    convert(function, _Function, place)
    return function
