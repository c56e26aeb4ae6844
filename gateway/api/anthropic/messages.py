"""/v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from gateway.access.caller import Caller
from gateway.api.anthropic.blocks import Content, Turn, read_turns
from gateway.api.anthropic.reply import MessageReply
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Json, require_shallow, without_nulls
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.protocol import GenerationBody, Reply
from gateway.api.shapes import MAX_MESSAGES, MAX_TOOLS, StopStrings, ToolName, conversation_of
from gateway.fleet.fleet import Fleet
from gateway.pipeline.counting import prompt_for
from gateway.prompt.effort import NO_REASONING
from gateway.telemetry.record import RequestRecord
from gateway.types.conversation import Tool
from gateway.types.errors import invalid
from gateway.types.generation import Sampling
from gateway.types.job import Job, ToolChoice
from gateway.types.notice import Notice, Notices
from gateway.types.settings import ReasoningEffort, SamplingSettings, Share, Temperature, TokenLimit, TopK


class _Tool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_built_in(self) -> bool:
        """Anthropic's own tools come without a schema, since its models know them."""
        return self.type not in (None, "custom")


class _ToolChoice(Struct, frozen=True):
    read_if: ClassVar[ReadIf] = {"name": where("type", "tool")}

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    read_if: ClassVar[ReadIf] = {"budget_tokens": lambda thinking: thinking["type"] != "disabled"}

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: TokenLimit | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct, frozen=True):
    effort: ReasoningEffort | None = None
    format: _Format | None = None


class _Diagnostics(Struct):
    previous_message_id: str | None = None


def _effort_fits_thinking(request: Json) -> bool:
    """If one of them turns reasoning off and the other on, it is off."""
    effort, thinking = request["output_config"].get("effort"), request.get("thinking")
    return not (effort and thinking) or (effort in NO_REASONING) == (thinking["type"] == "disabled")


class CountRequest(GenerationBody, kw_only=True):
    api = "Messages"
    ignored = (
        *("metadata", "cache_control", "service_tier", "speed"),
        *("inference_geo", "context_management"),
    )
    read_as: ClassVar[ReadAs] = {"tools": {None: _Tool, "custom": _Tool}}
    read_if: ClassVar[ReadIf] = {
        "output_format": lambda request: not (request.get("output_config") or {}).get("format"),
        "output_config": _effort_fits_thinking,
    }
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "container": (None, "the gateway runs no code"),
        "mcp_servers": (None, "the gateway calls no servers; pass their tools in `tools`"),
    }

    model: str
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _ToolChoice = _ToolChoice("auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier place of `output_config.format`
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings | None = None
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    chat_template_kwargs: Json | None = None
    trim_history: bool = False
    exact_turns: bool = True
    diagnostics: _Diagnostics | None = None
    stop_loops: bool | None = None

    def to_job(self, size: int) -> Job:
        messages = read_turns(self.system, self.messages)
        has_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        tools, tool_choice = self._tools()
        format_ = self.output_config.format or self.output_format
        if format_:
            require_shallow(format_.schema, "output_config.format.schema")
        effort = self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        return Job(
            model=self.model,
            input=conversation_of(messages, tools, self.chat_template_kwargs, continue_final_message=has_prefill),
            size=size,
            settings=SamplingSettings(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            sampling=Sampling(schema=format_.schema if format_ else None),
            max_tokens=self.max_tokens,
            stop_strings=tuple(filter(None, self.stop_sequences or ())),
            stop_loops=self.stop_loops,
            streamed=self.stream,
            tool_choice=tool_choice,
            reasoning_effort=effort,
            max_reasoning_tokens=self.thinking.budget_tokens if self.thinking else None,
            trim_history=self.trim_history,
            exact_turns=self.exact_turns,
            is_comparable=True,
            compare_with=self.diagnostics.previous_message_id if self.diagnostics else None,
            notices=self._notices(),
            schema_parameter="output_config.format",
        )

    def _notices(self) -> Notices:
        blocks = (block for turn in self.messages if isinstance(turn.content, list) for block in turn.content)
        applies: dict[Notice, bool] = {
            "tool_dropped": any(tool.is_built_in for tool in self.tools or ()),
            "content_dropped": any(block.type == "redacted_thinking" for block in blocks),
        }
        return tuple(notice for notice in applies if applies[notice])

    def _tools(self) -> tuple[list[Tool] | None, ToolChoice]:
        """Builds each tool with the same keys, in the same order, as a chat request does, so the prompts are equal."""
        tools: dict[str, Tool] = {}
        for index, tool in enumerate(self.tools or ()):
            if tool.is_built_in:
                continue
            if tool.name is None or tool.input_schema is None:
                field = "input_schema" if tool.name else "name"
                raise invalid(f"tools[{index}].{field}", "is required", "missing_required_parameter")
            if tool.name in tools:
                raise invalid(f"tools[{index}]", f"another tool is named {tool.name} too")
            require_shallow(tool.input_schema, f"tools[{index}].input_schema")
            fields = {"description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
            tools[tool.name] = {"type": "function", "function": {"name": tool.name} | without_nulls(fields)}
        choice = self.tool_choice
        if choice.type == "tool" and choice.name not in tools:
            raise invalid("tool_choice.name", "must name one of `tools` that has an `input_schema`")
        if choice.type == "any" and not tools:
            raise invalid("tool_choice", "requires a tool, and `tools` has none with an `input_schema`")
        if not tools:
            return None, ToolChoice()
        if choice.type == "none":
            return list(tools.values()), ToolChoice(allowed=frozenset())
        only = choice.name if choice.type == "tool" else None
        parallel = not choice.disable_parallel_tool_use
        return list(tools.values()), ToolChoice("auto" if choice.type == "auto" else "required", only, parallel)


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: TokenLimit

    def new_reply(self, record: RequestRecord) -> Reply:
        return MessageReply(record, self.model, self.stop_sequences or [])


async def count_tokens(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    _, prompt = await prompt_for(fleet, await exchange.parse(caller, CountRequest, CountRequest.to_job), caller)
    return {"input_tokens": prompt.length}
