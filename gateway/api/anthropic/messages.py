"""/v1/messages and /v1/messages/count_tokens"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from gateway.access.caller import Caller
from gateway.api.anthropic.blocks import Content, Turn, TurnReader
from gateway.api.anthropic.reply import MessageReply, WarmingReply
from gateway.api.anthropic.tools import DeclaredChoice, DeclaredTool, Toolbox
from gateway.api.http.exchange import Exchange
from gateway.api.http.parsing import Json, require_shallow
from gateway.api.http.unread import ReadAs, ReadIf
from gateway.api.protocol import GenerationBody, Reply
from gateway.api.shapes import MAX_MESSAGES, MAX_TOOLS, StopStrings, conversation_of
from gateway.fleet.fleet import Fleet
from gateway.pipeline.counting import prompt_for
from gateway.prompt.effort import NO_REASONING
from gateway.telemetry.record import RequestRecord
from gateway.types.generation import Sampling
from gateway.types.job import Job
from gateway.types.notice import Notice
from gateway.types.settings import ReasoningEffort, SamplingSettings, Share, Temperature, TokenLimit, TopK

_MaxTokens = Annotated[int, Meta(ge=0, le=2**63 - 1)]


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
    read_as: ClassVar[ReadAs] = {"tools": {None: DeclaredTool, "custom": DeclaredTool}}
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
    tools: Annotated[list[DeclaredTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: DeclaredChoice = DeclaredChoice("auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier place of `output_config.format`
    max_tokens: _MaxTokens | None = None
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
        notices = set[Notice]()
        toolbox = Toolbox(self.tools or [], notices)
        messages = TurnReader(toolbox, notices).read(self.system, self.messages)
        has_prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        tools, loaded_tools, tool_choice = toolbox.choose(self.tool_choice)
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
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            stop_strings=tuple(filter(None, self.stop_sequences or ())),
            stop_loops=self.stop_loops,
            given=self.given,
            streamed=self.stream,
            tool_choice=tool_choice,
            loaded_tools=loaded_tools,
            reasoning_effort=effort,
            max_reasoning_tokens=self.thinking.budget_tokens if self.thinking else None,
            trim_history=self.trim_history,
            exact_turns=self.exact_turns,
            is_comparable=True,
            compare_with=self.diagnostics.previous_message_id if self.diagnostics else None,
            notices=tuple(notices),
            schema_parameter="output_config.format",
        )


class MessagesRequest(CountRequest, kw_only=True):
    max_tokens: _MaxTokens

    def new_reply(self, record: RequestRecord) -> Reply:
        return (MessageReply if self.max_tokens else WarmingReply)(record, self.model, self.stop_sequences or [])


async def count_tokens(fleet: Fleet, exchange: Exchange, caller: Caller) -> Json:
    _, prompt = await prompt_for(fleet, await exchange.parse(caller, CountRequest, CountRequest.to_job), caller)
    return {"input_tokens": prompt.length}
