"""Reshapes a conversation that OpenAI accepts and the model's template does not, so that nothing of it is lost."""

import copy
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from typing import TypeVar

from msgspec.structs import replace

from gateway.formats.history import with_calls_as_text, with_results_as_text
from gateway.grammar.schemas import subschemas
from gateway.types.conversation import Conversation, Message, is_instruction
from gateway.types.errors import ApiError
from gateway.types.notice import Notice, Notices

T = TypeVar("T")
Step = Callable[[Conversation], Conversation]
_NO_WORDS = "..."


def first_accepted(conversation: Conversation, render: Callable[[Conversation], T]) -> tuple[T, Notices]:
    """What `render` gives for the least changed conversation for which it does not raise, and the notices."""
    try:
        return render(conversation), ()
    except ApiError as error:
        refusal = error
    steps: list[Step] = []
    changed = conversation
    for step in _STEPS:
        before, changed = changed, step(changed)
        if changed != before:
            steps.append(step)
            if found := _attempt(changed, render):
                break
    else:
        raise refusal
    for step in steps[:-1]:  # the last one may be enough by itself
        fewer = [each for each in steps if each is not step]
        if simpler := _attempt(_applied(fewer, conversation), render):
            found, steps = simpler, fewer
    notices: set[Notice] = {"tools_completed" if step is _complete_tools else "messages_merged" for step in steps}
    return found[0], tuple(sorted(notices))


def _attempt(conversation: Conversation, render: Callable[[Conversation], T]) -> tuple[T] | None:
    try:
        return (render(conversation),)
    except ApiError:
        return None


def _applied(steps: Sequence[Step], conversation: Conversation) -> Conversation:
    return reduce(lambda changed, step: step(changed), steps, conversation)


def _on_messages(change: Callable[[list[Message]], list[Message]]) -> Step:
    return lambda conversation: replace(conversation, messages=change(conversation.messages))


def _complete_tools(conversation: Conversation) -> Conversation:
    """Templates take it for granted that each tool and each parameter has a description and one type."""
    tools = copy.deepcopy(conversation.tools)
    for function in (tool["function"] for tool in tools or ()):
        function.setdefault("description", "")
        parameters = function.setdefault("parameters", {})
        parameters.update({"type": "object", "properties": {}} | parameters)
        for schema in list(subschemas(parameters))[1:]:
            about, types = str(schema.get("description", "")), schema.get("type")
            if isinstance(types, list) or types == "null":
                listed = list(map(str, types)) if isinstance(types, list) else [types]
                schema["type"] = next((kind for kind in listed if kind != "null"), "string")
                about = f"{about} Type: {' or '.join(listed)}.".lstrip()
            schema["description"] = about
    return replace(conversation, tools=tools)


@_on_messages
def _wrap_broken_arguments(messages: list[Message]) -> list[Message]:
    def wrapped(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        value = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        return call | {"function": call["function"] | {"arguments": value}}

    return [m | {"tool_calls": list(map(wrapped, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


@_on_messages
def _name_results(messages: list[Message]) -> list[Message]:
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", ""))
        named.append({"name": name} | message if name else message)
    return named


@_on_messages
def _join_text_to_reasoning(messages: list[Message]) -> list[Message]:
    def joined(message: Message) -> Message:
        return message | {
            "reasoning_content": joined_texts(message["reasoning_content"], message["content"]),
            "content": "",
        }

    return [joined(m) if "tool_calls" in m and "reasoning_content" in m else m for m in messages]


@_on_messages
def _one_call_to_a_turn(messages: list[Message]) -> list[Message]:
    """Each later call of a turn gets a turn of its own, just before its result."""
    split: list[Message] = []
    waiting: list[Message] = []  # calls that have not been placed

    def place(count: int) -> None:
        split.extend({"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting[:count])
        del waiting[:count]

    for message in messages:
        if message["role"] != "tool":
            place(len(waiting))
            waiting += message.get("tool_calls", ())[1:]
        elif split and split[-1]["role"] == "tool":
            place(1)
        split.append(message | {"tool_calls": message["tool_calls"][:1]} if "tool_calls" in message else message)
    place(len(waiting))
    return split


@_on_messages
def _one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start become one. A later one keeps its place, as the user's."""
    count = next((at for at, message in enumerate(messages) if not is_instruction(message)), len(messages))
    first = [{"role": "system", "content": joined_texts(*(m["content"] for m in messages[:count]))}] if count else []
    return first + [message | {"role": "user"} if is_instruction(message) else message for message in messages[count:]]


@_on_messages
def _no_system_message(messages: list[Message]) -> list[Message]:
    if not is_instruction(messages[0]):
        return messages
    return _merged([messages[0] | {"role": "user"}, *messages[1:2]]) + messages[2:]


def _merged(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for _, group in groupby(enumerate(messages), key=lambda pair: _run_of(messages, pair[0])):
        run = [message for _, message in group]
        texts = {field: joined_texts(*(m.get(field, "") for m in run)) for field in ("content", "reasoning_content")}
        merged.append(run[-1] | {field: text for field, text in texts.items() if text})
    return merged


def _run_of(messages: list[Message], at: int) -> object:
    """Equal for neighbours that may become one message. Calls stay where they are."""
    message = messages[at]
    return at if message["role"] == "tool" or "tool_calls" in message else message["role"]


@_on_messages
def _take_turns(messages: list[Message]) -> list[Message]:
    """An empty turn goes wherever the user or the assistant should have spoken. Calls and results count as neither."""
    turns: list[Message] = []
    speaker = "assistant"
    for message in _merged(messages):  # as a shorter history's were, which needed no empty turn
        role = message["role"]
        is_call = role == "tool" or "tool_calls" in message
        if not is_instruction(message) and speaker == ("assistant" if is_call else role):
            turns.append({"role": (speaker := "user" if speaker == "assistant" else "assistant"), "content": ""})
        turns.append(message)
        speaker = speaker if is_call or is_instruction(message) else role
    return [*turns, {"role": "user", "content": ""}] if all(map(is_instruction, turns)) else turns


@_on_messages
def _fill_empty_turns(messages: list[Message]) -> list[Message]:
    return [m if m["content"] or "tool_calls" in m else m | {"content": _NO_WORDS} for m in messages]


def _tools_as_text(conversation: Conversation) -> Conversation:
    return with_results_as_text(with_calls_as_text(conversation))


def joined_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


# From the smallest change to the largest. Each is tried on top of those before it.
_STEPS: tuple[Step, ...] = (
    _complete_tools,
    _wrap_broken_arguments,
    _name_results,
    _join_text_to_reasoning,
    _one_call_to_a_turn,
    _one_system_message,
    _on_messages(_merged),
    _take_turns,
    _no_system_message,
    _fill_empty_turns,
    _tools_as_text,
    _on_messages(_merged),
)
