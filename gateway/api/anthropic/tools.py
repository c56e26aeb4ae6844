"""Anthropic's tools: those that the template shows, and those that a search loads later."""

from typing import ClassVar, Literal

from msgspec import Struct

from gateway.api.content import found_tool
from gateway.api.http.parsing import Json, require_shallow, without_nulls
from gateway.api.http.unread import ReadIf, where
from gateway.api.shapes import ToolName
from gateway.types.conversation import Tool
from gateway.types.errors import invalid
from gateway.types.job import ToolChoice
from gateway.types.notice import Notice

_MAX_REPEATED_CHARACTERS = 2**18  # so that short references cannot make a huge prompt


class DeclaredTool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_built_in(self) -> bool:
        """Anthropic's own tools come without a schema, since its models know them."""
        return self.type not in (None, "custom")


class DeclaredChoice(Struct, frozen=True):
    read_if: ClassVar[ReadIf] = {"name": where("type", "tool")}

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Toolbox:
    def __init__(self, declared: list[DeclaredTool], notices: set[Notice]) -> None:
        self._tools: dict[str, Tool] = {}
        self._loaded: dict[str, Tool] = {}
        self._repeated = 0
        for index, tool in enumerate(declared):
            if tool.is_built_in:
                notices.add("tool_dropped")
            else:
                self._add(tool, f"tools[{index}]")
        self._deferred = {tool.name for tool in declared if tool.defer_loading and not tool.is_built_in}
        has_built_in_search = any((tool.type or "").startswith("tool_search") for tool in declared)
        if self._deferred and (has_built_in_search or self._deferred == self._tools.keys()):  # nothing could load them
            self._deferred.clear()
            notices.add("parameter_ignored")

    def _add(self, tool: DeclaredTool, place: str) -> None:
        """With the same keys, in the same order, as in a chat request, so the prompts are equal."""
        if tool.name is None or tool.input_schema is None:
            field = "input_schema" if tool.name else "name"
            raise invalid(f"{place}.{field}", "is required", "missing_required_parameter")
        if tool.name in self._tools:
            raise invalid(place, "another tool has its name too", quote=tool.name)
        require_shallow(tool.input_schema, f"{place}.input_schema")
        fields = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
        self._tools[tool.name] = {"type": "function", "function": {"name": tool.name} | without_nulls(fields)}

    def load(self, name: str) -> str | None:
        """What the model reads for a reference. Each has the definition, since an earlier one may be trimmed."""
        if name not in self._tools:
            return None
        is_new = name in self._deferred and (name not in self._loaded or self._repeated < _MAX_REPEATED_CHARACTERS)
        text = found_tool(self._tools[name], is_new=is_new)
        if is_new:
            self._repeated += len(text) * (name in self._loaded)
            self._loaded[name] = self._tools[name]
        return text

    def choose(self, choice: DeclaredChoice) -> tuple[list[Tool] | None, tuple[Tool, ...], ToolChoice]:
        """The tools for the template, those that the history has loaded, and what the model must do with them."""
        if choice.type == "tool" and choice.name not in self._tools:
            raise invalid("tool_choice.name", "must name one of `tools` that has an `input_schema`")
        if choice.type == "any" and not self._tools:
            raise invalid("tool_choice", "requires a tool, and `tools` has none with an `input_schema`")
        if not self._tools:
            return None, (), ToolChoice()
        only = choice.name if choice.type == "tool" else None
        hidden = (self._deferred - {only}) | self._loaded.keys()
        shown = [tool for name, tool in self._tools.items() if name not in hidden]
        if choice.type == "none":
            return shown, tuple(self._loaded.values()), ToolChoice(allowed=frozenset())
        parallel = not choice.disable_parallel_tool_use
        return (
            shown,
            tuple(self._loaded.values()),
            ToolChoice("auto" if choice.type == "auto" else "required", only, parallel),
        )
