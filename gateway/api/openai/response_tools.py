"""The tools of /v1/responses as plain functions, which are all that a chat template knows, and their calls."""

from contextlib import suppress
from functools import cached_property
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.content import found_tool
from gateway.api.http.parsing import Json, convert, require_shallow, without_nulls
from gateway.api.http.unread import Kinds, ReadAs, ReadIf, where
from gateway.api.openai.tools import ToolChoiceParameter, ToolFields, choose_tools, read_tools
from gateway.api.shapes import MAX_TOOLS, ToolName, join_parts
from gateway.types.conversation import Tool
from gateway.types.errors import invalid, unsupported
from gateway.types.job import ToolChoice
from gateway.types.notice import Notices

CUSTOM_ARGUMENT = "input"
SEARCH = "tool_search"
# Prefixes of the types of OpenAI's built-in tools, which only OpenAI can run or only its models can call.
_BUILT_IN = (
    *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp", "computer"),
    *("shell", "local_shell", "apply_patch", "programmatic_tool_calling"),
)


class _Allowed(Struct):
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)]


class _Grammar(Struct):
    read_if: ClassVar[ReadIf] = dict.fromkeys(("syntax", "definition"), where("type", "grammar"))

    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Declared(Struct):
    type: Literal["function", "custom"]
    name: ToolName
    description: str = ""
    format: _Grammar | None = None


_MEMBERS: Kinds = {"function": ToolFields, "custom": _Declared}


class _Namespace(Struct):
    read_as: ClassVar[ReadAs] = {"tools": _MEMBERS}

    type: Literal["namespace"]
    name: ToolName
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)]
    description: str = ""


class _Search(Struct):
    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: Json | None = None


TOOLS: Kinds = _MEMBERS | {"namespace": _Namespace, SEARCH: _Search}


class _CustomArguments(Struct, forbid_unknown_fields=True):
    text: str = msgspec.field(name=CUSTOM_ARGUMENT)


class ClientTool(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    kind: Literal["function", "custom", "tool_search"] = "function"


def qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """Arguments that are cut, or are not the one string, stay as the model wrote them."""
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(arguments, type=_CustomArguments).text
    return arguments


class Toolset:
    def __init__(self, tools: list[Json], place: str = "tools") -> None:
        self.loaded: dict[str, Tool] = {}  # by searches in the history
        self.served: list[Json] = []  # as the client wrote them
        self.notices: Notices = ()
        self._functions: dict[str, Json] = {}  # by their place in the request
        self._names: dict[str, ClientTool] = {}  # by the name that the model sees
        for index, tool in enumerate(tools):
            self._add(tool, f"{place}[{index}]")
            if len(self._functions) > MAX_TOOLS:
                raise invalid(place, f"at most {MAX_TOOLS} are allowed")

    def name_of(self, shown: str) -> ClientTool:
        return self._names.get(shown) or ClientTool(shown)

    def load(self, tools: list[Json], place: str) -> str:
        """What the model reads for the tools that a search has found."""
        found, shown, texts = Toolset(tools, place), self._shown, []
        for tool in found._read() or ():
            name = tool["function"]["name"]
            texts.append(found_tool(tool, is_new=name not in shown))
            if name not in shown:
                self.loaded[name], self._names[name] = tool, found.name_of(name)
            elif shown[name] != tool:  # the definition in `tools` holds
                found.notices += ("parameter_ignored",)
        if len(self.loaded) > MAX_TOOLS:
            raise invalid(place, f"at most {MAX_TOOLS} tools may be loaded")
        self.notices = tuple({*self.notices, *found.notices})
        return join_parts(texts) or "No tool was found."

    @cached_property
    def _shown(self) -> dict[str, Tool]:
        return {tool["function"]["name"]: tool for tool in self._read() or ()}

    def _read(self) -> list[Tool] | None:
        return read_tools(list(self._functions.values()), list(self._functions))

    def choose(self, choice: ToolChoiceParameter, parallel: bool) -> tuple[list[Tool] | None, ToolChoice]:
        if isinstance(choice, dict):
            if choice.get("type") != "allowed_tools":
                choice = self._as_function(choice)
            elif "tools" in choice:
                allowed = convert(choice, _Allowed, "tool_choice").tools
                choice = choice | {"tools": [self._as_function(each) for each in allowed if not _is_built_in(each)]}
        return choose_tools(self._read(), choice, parallel)

    def _add(self, tool: Json, place: str) -> None:
        require_shallow(tool, place)
        if tool.get("type") == SEARCH and tool.get("execution") == "client":
            search = convert(tool, _Search, place)
            fields = {"name": SEARCH, "description": search.description, "parameters": search.parameters}
            self._functions[place], self._names[SEARCH] = (
                {"type": "function"} | fields,
                ClientTool(SEARCH, "", "tool_search"),
            )
            self.served.append(tool)
        elif _is_built_in(tool):
            self.notices += ("tool_dropped",)
        elif tool.get("type") == "function":
            self._functions[place] = _as_loaded(tool)
            self.served.append({"strict": False, "parameters": None} | tool)
        elif tool.get("type") == "namespace":
            namespace = convert(without_nulls(tool), _Namespace, place)
            for index, member in enumerate(namespace.tools):
                # Only the first tool carries the namespace's description, since there can be hundreds.
                preface = "" if index else namespace.description
                self._add_as_function(member, f"{place}.tools[{index}]", namespace.name, preface)
            self.served.append(tool)
        else:
            self._add_as_function(tool, place)
            self.served.append(tool)

    def _add_as_function(self, tool: Json, place: str, namespace: str = "", preface: str = "") -> None:
        if tool.get("type") not in ("function", "custom"):
            kinds = "function or custom" if namespace else "function, custom, namespace or one of OpenAI's own tools"
            raise unsupported(f"{place}.type", f"must be {kinds}")
        declared, is_custom = convert(without_nulls(tool), _Declared, place), tool["type"] == "custom"
        name = qualified_name(namespace, declared.name)
        description = "\n\n".join(filter(None, (preface, declared.description))) or None
        function: Json = {"type": "function", "name": name, "description": description}
        if is_custom:
            function["parameters"] = self._custom_parameters(declared.format)
        self._functions[place] = function if is_custom else _as_loaded(tool) | function
        self._names[name] = ClientTool(declared.name, namespace, declared.type)

    def _custom_parameters(self, grammar: _Grammar | None) -> Json:
        about = "The tool's whole input, as plain text."
        if grammar and grammar.type == "grammar":
            about += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
            self.notices += ("strict_not_enforced",)
        properties = {CUSTOM_ARGUMENT: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}

    def _as_function(self, reference: Json) -> Json:
        """`tool_choice` names a tool without its namespace. A tool outside any namespace comes first."""
        if _is_built_in(reference):
            raise unsupported("tool_choice", "names one of OpenAI's own tools, and the gateway leaves those out")
        name = reference.get("name")
        if name is None or reference.get("type") not in ("function", "custom"):
            return reference
        if all(function.get("name") != name for function in self._functions.values()):
            name = next((shown for shown, each in self._names.items() if each.name == name), name)
        return {"type": "function", "name": name}


def _as_loaded(function: Json) -> Json:
    return {name: value for name, value in function.items() if name != "defer_loading"}


def _is_built_in(tool: Json) -> bool:
    return isinstance(kind := tool.get("type"), str) and kind.startswith(_BUILT_IN)
