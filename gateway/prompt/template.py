"""A model's chat template, and what trial renderings show of its habits."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import count, product
from typing import Any

from gateway.formats.known import correction_for
from gateway.formats.thought_fields import own_thought_fields
from gateway.model.files import ModelFiles
from gateway.model.vocabulary import Vocabulary
from gateway.prompt.image_marks import as_parts, has_marks
from gateway.prompt.jinja import Unquoted, compile_template
from gateway.prompt.limit import NO_LIMIT, PromptLimit, PromptTooLongError, TextMeter
from gateway.types.conversation import Conversation, Message, tool_call
from gateway.types.deadline import Deadline, TooSlowError, current_deadline
from gateway.types.errors import ApiError, invalid

_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "namespace", "range"}
).union(_SPECIAL_TOKENS, ("_guard", "_json_meter", "_deadline"))
_USER = {"role": "user", "content": "Hi"}
_EXCHANGE = Conversation([_USER, {"role": "assistant", "content": "Hello"}, _USER])
_EMPTY_PARTS = [{"type": "text", "text": ""}]
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Tells the time.",
        "parameters": {"type": "object", "properties": {"zone": {"type": "string", "description": "A zone."}}},
    },
}
_PROBE_CALL = tool_call("call_of_some_length", "probe_tool", {"zone": "probe_zone"})
TOOL_ROUND = Conversation(
    [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
        {"role": "tool", "content": "Noon", "tool_call_id": _PROBE_CALL["id"]},
    ],
    [_PROBE_TOOL],
)


def template_sources(files: ModelFiles, vocabulary: Vocabulary, wants_chatml: bool) -> dict[str, str]:
    """The model's own templates, else ChatML if it was asked for or its markers are tokens, else none."""
    if files.templates:
        return {"default": next(iter(files.templates.values()))} | files.templates
    if wants_chatml or {"<|im_start|>", "<|im_end|>"} <= set(vocabulary.added.values()):
        bos = "".join(map(vocabulary.piece, vocabulary.special_prefix))
        return {"default": (f"{{{{ {bos!r} }}}}" if bos and bos != "<|im_start|>" else "") + _CHATML}
    return {}


class ChatTemplate:
    def __init__(
        self,
        sources: dict[str, str],
        files: ModelFiles,
        call_id: str | None = None,
        defaults: dict[str, Any] | None = None,
    ) -> None:
        self._defaults = defaults or {}
        tool_source = sources.get("tool_use", sources["default"])
        self.source = sources["default"] + tool_source
        self._plain, self.variables = compile_template(sources["default"])
        self._for_tools, more = compile_template(tool_source) if "tool_use" in sources else (self._plain, ())
        self.variables = self.variables.union(more)
        self._tokens = {name: text for name in _SPECIAL_TOKENS if (text := files.special_token(name))}
        self._knows_developer = "developer" in self.source
        self.supply: list[Callable[[Conversation], Conversation]] = []  # writes what the template does not

        # Each habit starts as transformers has it, and changes if the template cannot render that.
        self.call_id = call_id or correction_for(self.source).format.call_id
        self._no_tools: list[Any] | None = None
        self._no_content: object = None
        self._names_results = self.results_as_parts = False
        self._raw_results = correction_for(self.source).raw_results
        self._thought_fields = ["reasoning", "thinking"]  # beside `reasoning_content`
        self._arguments_as_text = False
        self._text_as_parts = False
        self._needs_reasoning = False  # in every earlier reply, even if it is empty
        if self.attempt(Conversation([_USER])) is None:
            self._no_tools = []
        if files.has_vision and not self._shows_text():  # some of their templates read only lists of parts
            self._text_as_parts = True
            self._text_as_parts = self._shows_text()
        if self.attempt(_EXCHANGE) is None:
            self._needs_reasoning = True
            self._needs_reasoning = self.attempt(_EXCHANGE) is not None
        ids, either = (self.call_id, self.call_id or "{short_id}"), (False, True)
        for habits in product(either, ids, either, (None, "", _EMPTY_PARTS)):
            self._names_results, self.call_id, self._arguments_as_text, self._no_content = habits
            text = self.attempt(TOOL_ROUND) or ""
            if "probe_zone" in text and not any(
                each in text for each in ("None", "{'zone': 'probe_zone'}", "'text': ''")
            ):
                break
        else:
            self.call_id, self._arguments_as_text, self._no_content = call_id, False, ""
            self._names_results = False
            if self.attempt(TOOL_ROUND) is None:
                self._names_results = True
                self._names_results = self.attempt(TOOL_ROUND) is not None
        if "Noon" not in (self.attempt(TOOL_ROUND) or "Noon"):  # it may take a string for a list, letter by letter
            self.results_as_parts = True
            self.results_as_parts = "Noon" in (self.attempt(TOOL_ROUND) or "")
        self._thought_fields += own_thought_fields(self)

    def render(self, conversation: Conversation, guard: str, limit: PromptLimit = NO_LIMIT) -> str:
        for supply in self.supply:
            conversation = supply(conversation)
        tools = conversation.tools
        variables = {
            "documents": None,
            **self._defaults,
            **(conversation.template_kwargs or {}),
            **self._tokens,
            "messages": self._adapted(conversation.messages, guard),
            "tools": tools or self._no_tools,
            "add_generation_prompt": conversation.add_generation_prompt,
            "_guard": guard,
            "_deadline": current_deadline.get() or Deadline(),
            "_json_meter": TextMeter(limit),  # a template may collect JSON in a variable before it writes any
        }
        try:
            return TextMeter(limit).join((self._for_tools if tools else self._plain).generate(variables))
        except (PromptTooLongError, TooSlowError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and fails as one on input that it did not expect
            problem = str(error).replace(guard, "")[:300]
            raise invalid("messages", "the model's chat template refuses this request", quote=problem) from None

    def attempt(self, conversation: Conversation) -> str | None:
        """Renders a conversation of the gateway's own, which needs no guard."""
        try:
            return self.render(conversation, "\0")
        except ApiError:
            return None

    def _shows_text(self) -> bool:
        return "Zqprobe" in (self.attempt(Conversation([{"role": "user", "content": "Zqprobe"}])) or "")

    def _adapted(self, messages: list[Message], guard: str) -> list[Message]:
        adapted, ids, names, numbers = [], dict[str, str](), dict[str, str](), count()
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            if message["role"] == "assistant" and self._needs_reasoning:
                message = {"reasoning_content": ""} | message
            if "reasoning_content" in message:
                message = message | dict.fromkeys(self._thought_fields, message["reasoning_content"])
            if "tool_calls" in message:
                calls = [self._adapted_call(call, next(numbers)) for call in message["tool_calls"]]
                ids |= {old["id"]: new["id"] for old, new in zip(message["tool_calls"], calls, strict=True)}
                if self._names_results:
                    names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
                message = message | {"content": message["content"] or self._no_content, "tool_calls": calls}
            elif (id_ := message.get("tool_call_id")) is not None:
                message = message | {"tool_call_id": ids.get(id_) or self._own_id(id_, "", 0)}
                if id_ in names:
                    message = {"name": names[id_]} | message
                if self._raw_results:
                    message["content"] = Unquoted(message["content"])
            needs_parts = self._text_as_parts or (self.results_as_parts and message["role"] == "tool")
            if isinstance(text := message["content"], str) and (needs_parts or has_marks(text, guard)):
                message = message | {"content": as_parts(text, guard)}
            adapted.append(message)
        return adapted

    def _adapted_call(self, call: Message, number: int) -> Message:
        function = call["function"]
        if self._arguments_as_text and isinstance(function["arguments"], dict):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"id": self._own_id(call["id"], function["name"], number), "function": function}

    def _own_id(self, id_: str, name: str, number: int) -> str:
        if self.call_id is None:
            return id_
        is_short = len(id_) == 9 and id_.isascii() and id_.isalnum()  # some templates refuse any other
        short_id = id_ if is_short else hashlib.sha256(id_.encode()).hexdigest()[:9]
        fields = {"{id}": id_, "{short_id}": short_id, "{name}": name, "{index}": str(number)}
        return re.sub(r"\{\w+\}", lambda field: fields.get(field[0], field[0]), self.call_id)
