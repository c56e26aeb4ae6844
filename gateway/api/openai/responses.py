"""A request to /v1/responses."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.api.http.parsing import Body, Json, convert, require_shallow
from gateway.api.http.unread import ReadAs, ReadIf, where
from gateway.api.openai.parameters import Parameters, answer_schema
from gateway.api.openai.response_items import ITEMS, is_reference, read_items
from gateway.api.openai.response_storage import ResolvedInput
from gateway.api.openai.response_tools import TOOLS, Toolset
from gateway.api.openai.tools import ToolChoiceFields, ToolChoiceParameter
from gateway.api.shapes import MAX_MESSAGES, Alternatives, conversation_of
from gateway.types.conversation import Message
from gateway.types.errors import invalid
from gateway.types.job import Job
from gateway.types.notice import Notice
from gateway.types.settings import ReasoningEffort, ReasoningLimit, TokenLimit

_LOGPROBS = "message.output_text.logprobs"
ENCRYPTED_REASONING = "reasoning.encrypted_content"


class _Format(Struct):
    read_if: ClassVar[ReadIf] = {"schema": where("type", "json_object", "json_schema")}

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: ReasoningEffort | None = None


class _CacheOptions(Struct):
    comparison_response_id: str | None = None


class ResponseRequest(Parameters, kw_only=True):
    api = "Responses"
    ignored = (*set(Parameters.ignored) - {"prompt_cache_options"}, "max_tool_calls", "client_metadata")
    read_as: ClassVar[ReadAs] = {"input": ITEMS, "text": _Text, "tools": TOOLS, "tool_choice": ToolChoiceFields}
    read_if: ClassVar[ReadIf] = {"include": lambda request: {*request["include"]} <= {_LOGPROBS, ENCRYPTED_REASONING}}
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "conversation": (None, "the gateway has no conversation objects; use `previous_response_id`"),
        "prompt": (None, "the gateway stores no prompt templates; use `instructions`"),
        "background": (False, "the gateway generates only while the client waits"),
        "context_management": ([], "the gateway does not compact; `truncation: auto` drops the oldest turns"),
        "moderation": (None, "the gateway does not moderate"),
    }

    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = []  # noqa: RUF012 (msgspec copies it)
    previous_response_id: str | None = None
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    text: Json | None = None
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: ToolChoiceParameter = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    include: tuple[str, ...] = ()
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    max_reasoning_tokens: ReasoningLimit | None = None
    trim_history: bool = False
    exact_turns: bool = True
    prompt_cache_options: _CacheOptions | None = None
    metadata: Json | None = None
    store: bool | None = None

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def refers_to_stored(self) -> bool:
        return self.previous_response_id is not None or any(map(is_reference, self.items))

    def job_for(self, input_: ResolvedInput, toolset: Toolset) -> Job:
        for name in ("input", "metadata", "text", "tool_choice"):  # they are repeated or stored as they are
            require_shallow(getattr(self, name), name)
        format_ = convert(self.text or {}, _Text, "text").format or _Format()
        tools, tool_choice = toolset.choose(self.tool_choice, self.parallel_tool_calls)
        logprobs = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        notices = set[Notice]()
        messages = self._messages(input_, toolset, notices)
        is_narrowed = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "allowed_tools"
        job = Job(
            model=self.model,
            input=conversation_of(
                messages,
                tools,
                self.chat_template_kwargs,
                continue_final_message=self.continue_final_message,
            ),
            size=input_.size,
            preferred_model=input_.model,
            settings=self.settings,
            sampling=self.sampling(logprobs, answer_schema(format_.type, format_.schema, "text.format.schema")),
            max_tokens=self.max_output_tokens,
            stop_strings=self.stop_strings,
            stop_loops=self.stop_loops,
            streamed=self.stream,
            tool_choice=tool_choice,
            loaded_tools=tuple(toolset.loaded.values()) if tools and not is_narrowed else (),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            max_reasoning_tokens=self.max_reasoning_tokens,
            trim_history=self.trim_history or self.truncation == "auto",
            exact_turns=self.exact_turns,
            is_comparable=True,
            compare_with=self.prompt_cache_options.comparison_response_id if self.prompt_cache_options else None,
            notices=(*notices, *toolset.notices),
            prompt_parameter="input",
            schema_parameter="text.format",
        )
        job = self.extend(job)
        return replace(job, given=(*job.given, "response_format")) if self.text and self.text.get("format") else job

    def echoed_fields(self, toolset: Toolset) -> Json:
        """The fields of the request that its response repeats."""
        names = ("model", "instructions", "max_output_tokens", "previous_response_id", "tool_choice", "truncation")
        return {name: getattr(self, name) for name in names} | {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "parallel_tool_calls": self.parallel_tool_calls,
            "metadata": self.metadata or {},
            "text": self.text or {"format": {"type": "text"}},
            "tools": toolset.served,
        }

    def _messages(self, input_: ResolvedInput, toolset: Toolset, notices: set[Notice]) -> list[Message]:
        """The instructions of an earlier response do not carry over."""
        if not (input_.own or input_.earlier):
            raise invalid("input", "is required", "missing_required_parameter")
        system = [("instructions", {"role": "system", "content": self.instructions})] if self.instructions else []
        earlier = [("previous_response_id", item) for item in input_.earlier]
        own = [(f"input[{index}]", item) for index, item in enumerate(input_.own)]
        return read_items([*system, *earlier, *own], toolset, notices)


class InputTokensRequest(ResponseRequest, kw_only=True):
    """Any request for a response."""

    model: str = ""


class CompactRequest(Body):
    """Not served."""
