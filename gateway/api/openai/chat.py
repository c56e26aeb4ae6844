"""/v1/chat/completions"""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gateway.api.http.parsing import Json
from gateway.api.http.unread import ReadAs, ReadIf
from gateway.api.http.wire import one_line
from gateway.api.openai.messages import ChatMessages, read_messages
from gateway.api.openai.parameters import Choices, Parameters, answer_schema
from gateway.api.openai.tools import ToolChoiceFields, ToolChoiceParameter, ToolFields, choose_tools, read_tools
from gateway.api.openai.wire import ChoicesReply, ending, logprob_body, token_fields
from gateway.api.protocol import Reply
from gateway.api.shapes import Alternatives, conversation_of, read_tgi_schema
from gateway.telemetry.record import RequestRecord
from gateway.types.errors import invalid
from gateway.types.generation import Schema
from gateway.types.job import Job, Usage
from gateway.types.notice import Notice
from gateway.types.settings import ReasoningEffort, ReasoningLimit, TokenLimit
from gateway.types.update import CallArguments, CallStart, Part, Reasoning, Text, Update


class _JsonSchema(Struct):
    schema: Json | None = None


class _ResponseFormat(Struct):
    read_if: ClassVar[ReadIf] = {
        "json_schema": lambda given: given["type"] != "text",
        "schema": lambda given: given["type"] != "text" and given.get("json_schema") is None,
        "value": lambda given: (
            given["type"] != "text" and (given.get("json_schema"), given.get("schema")) == (None, None)
        ),
    }

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: Json | None = None  # where llama.cpp has it
    value: str | Json | None = None  # where TGI has it

    def answer_schema(self) -> Schema | None:
        given = self.json_schema.schema if self.json_schema else self.schema
        if (self.json_schema, self.schema) == (None, None) and self.value is not None and self.type != "text":
            given = read_tgi_schema(self.type, self.value, "response_format.value")
        return answer_schema(self.type, given, "response_format.json_schema.schema")


class ChatRequest(Parameters, kw_only=True):
    api = "chat"
    ignored = (*Parameters.ignored, "metadata", "store", "prediction")
    read_as: ClassVar[ReadAs] = {"tools": ToolFields, "tool_choice": ToolChoiceFields}
    read_if: ClassVar[ReadIf] = {
        "max_tokens": lambda request: request.get("max_completion_tokens") in (None, request["max_tokens"])
    }
    refused: ClassVar[dict[str, tuple[object, str]]] = {
        "modalities": (["text"], "the gateway serves text only"),
        "audio": (None, "the gateway serves text only"),
        "functions": ([], "use `tools`"),
        "function_call": ("none", "use `tool_choice`"),
        "web_search_options": (None, "the gateway does not search"),
        "moderation": (None, "the gateway does not moderate"),
        "verbosity": ("medium", "no backend can honour it"),
    }

    messages: ChatMessages
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: _ResponseFormat | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoiceParameter = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    unfinished_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    max_reasoning_tokens: ReasoningLimit | None = None
    trim_history: bool = False
    exact_turns: bool = True
    return_token_ids: bool = False
    return_token_strs: bool = False

    def to_job(self, size: int) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs: true`")
        if self.unfinished_ids and not self.continue_final_message:
            raise invalid("unfinished_ids", "needs `continue_final_message: true`")
        schema = self.response_format.answer_schema() if self.response_format else None
        tools, tool_choice = choose_tools(read_tools(self.tools), self.tool_choice, self.parallel_tool_calls)
        notices = set[Notice]()
        messages = read_messages(self.messages, notices)
        job = Job(
            model=self.model,
            input=conversation_of(
                messages,
                tools,
                self.chat_template_kwargs,
                self.add_generation_prompt,
                self.continue_final_message,
            ),
            size=size,
            settings=self.settings,
            sampling=self.sampling(self.top_logprobs if self.logprobs else None, schema, self.return_token_ids),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            choices_per_prompt=self.n,
            stop_strings=self.stop_strings,
            stop_loops=self.stop_loops,
            streamed=self.stream,
            tool_choice=tool_choice,
            unfinished_ids=self.unfinished_ids,
            reasoning_effort=self.reasoning_effort,
            max_reasoning_tokens=self.max_reasoning_tokens,
            trim_history=self.trim_history,
            exact_turns=self.exact_turns,
            tokenizes=self.return_token_strs,
            notices=tuple(notices),
        )
        return self.extend(job)

    def new_reply(self, record: RequestRecord) -> Reply:
        return _ChatReply(record, self)


class _ChatReply(ChoicesReply):
    def __init__(self, record: RequestRecord, request: ChatRequest) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(record, "chatcmpl-", kind, request.model, request.include_usage)
        self._choices = range(request.n)
        self._with_ids = request.return_token_ids
        self._with_tokens = request.return_token_ids or request.return_token_strs
        self._has_begun = False
        # For each choice and field, a chunk as the bytes around that field's text.
        self._frames: dict[tuple[int, object], list[bytes]] = {}

    def whole(self, updates: list[Update], usage: Usage) -> Json:
        return super().whole(updates, usage) | self._prompt_tokens(updates[0])

    def whole_choice(self, update: Update) -> Json:
        fields = _fields_of(update.parts)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in fields else "", "refusal": None} | fields
        choice = {"index": update.choice, "message": message, "logprobs": _logprobs(update)}
        return choice | ending(update) | self._tokens(update)

    def events(self, update: Update) -> bytes:
        index, parts = update.choice, update.parts
        if not self._has_begun:
            self._has_begun = True
            return self._open_choices(update) + self.events(update)
        is_only_text = len(parts) == 1 and not (update.logprobs or update.finish or self._with_tokens)
        if is_only_text and not isinstance(part := parts[0], CallStart) and part.text:  # nearly every token
            field = index, part.index if isinstance(part, CallArguments) else type(part)
            return one_line(part.text).join(self._frames.get(field) or self._new_frame(field, part))
        events = b""
        if parts or update.logprobs or self._with_ids or update.tokenized:
            events = self.chunk(_choice(index, _fields_of(parts), _logprobs(update)) | self._tokens(update))
        if update.finish:
            events += self.chunk({"index": index, "delta": {}, "logprobs": None} | ending(update))
        return events

    def _new_frame(self, field: tuple[int, object], part: Text | Reasoning | CallArguments) -> list[bytes]:
        fields = _fields_of([replace(part, text="?")])
        self._frames[field] = frame = self.chunk(_choice(field[0], fields)).rsplit(b'"?"', len(fields))
        return frame

    def _open_choices(self, first: Update) -> bytes:
        """All at once, since the SDK fails on a choice that begins before a lower one."""
        opening, *others = (_choice(index, {"role": "assistant", "content": ""}) for index in self._choices)
        return self.chunk(opening, **self._prompt_tokens(first)) + b"".join(map(self.chunk, others))

    def _tokens(self, update: Update) -> Json:
        fields = token_fields(update) if self._with_ids else {}
        return fields | {"tokenized": update.tokenized} if update.tokenized else fields

    def _prompt_tokens(self, first: Update) -> Json:
        fields: Json = {"prompt_token_ids": first.prompt_ids} if self._with_ids else {}
        return fields | {"tokenized_prompt": first.tokenized_prompt} if first.tokenized_prompt else fields


def _choice(index: int, delta: Json, logprobs: Json | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _fields_of(parts: list[Part]) -> Json:
    """With one entry for each call: older clients merge two of the same index wrongly."""
    text: list[str] = []
    reasoning: list[str] = []
    starts: dict[int, CallStart] = {}
    arguments: dict[int, list[str]] = {}
    for part in parts:
        match part:
            case Text():
                text.append(part.text)
            case Reasoning():
                reasoning.append(part.text)
            case CallStart():
                starts[part.index], arguments[part.index] = part, []
            case CallArguments():
                arguments.setdefault(part.index, []).append(part.text)
    calls = [_call(index, starts.get(index), "".join(pieces)) for index, pieces in arguments.items()]
    thought = "".join(reasoning)  # DeepSeek's clients know one name for it, and vLLM's the other
    fields = {"content": "".join(text), "reasoning_content": thought, "reasoning": thought, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _call(index: int, start: CallStart | None, text: str) -> Json:
    if start is None:
        return {"index": index, "function": {"arguments": text}}
    return {"index": index, "id": start.id, "type": "function", "function": {"name": start.name, "arguments": text}}


def _logprobs(update: Update) -> Json | None:
    if update.logprobs is None:
        return None
    return {"content": [logprob_body(token) for token in update.logprobs], "refusal": None}
