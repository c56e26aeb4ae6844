"""Drops a conversation's oldest turns until it leaves room to answer."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from gateway.prompt.budget import Window
from gateway.prompt.limit import PromptTooLongError
from gateway.types.conversation import Conversation, Message, is_instruction
from gateway.types.prompt import Prompt

_DEFAULT_ROOM = 1024


def trimmed_prompt(
    conversation: Conversation, make: Callable[[Conversation], Prompt], window: Window, limit: int | None
) -> Prompt:
    # Clients send huge limits as a ceiling, which must not cost them their whole history.
    room = min(limit, window.context_length // 2) if limit else min(_DEFAULT_ROOM, window.context_length // 4)

    def from_turn(start: int) -> Prompt:
        kept = [m for at, m in enumerate(conversation.messages) if at >= start or is_instruction(m)]
        return make(replace(conversation, messages=kept))

    def if_it_fits(start: int) -> Prompt | None:
        try:
            prompt = from_turn(start)
        except PromptTooLongError:
            return None
        fits = prompt.length <= window.max_prompt_tokens and window.room_after(prompt.length) >= room
        return prompt if fits else None

    starts = _later_turns(conversation.messages)
    if not starts:
        return make(conversation)
    if whole := if_it_fits(0):
        return whole
    first_that_fits = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: if_it_fits(start) is not None)
    prompt = from_turn(starts[first_that_fits])
    return prompt.with_notice("history_trimmed")


def _later_turns(messages: list[Message]) -> list[int]:
    """Where a user speaks, not first, and not between a call and its result."""
    answered_at = {m["tool_call_id"]: at for at, m in enumerate(messages) if "tool_call_id" in m}
    reused = len(answered_at) < sum("tool_call_id" in message for message in messages)
    starts, busy_until, begun = [], -1, False
    for at, message in enumerate(messages):
        before_result = at + 1 < len(messages) and messages[at + 1]["role"] == "tool"
        if message["role"] == "user" and begun and at > busy_until and not before_result:
            starts.append(at)
        begun |= not is_instruction(message)
        if not reused:  # some clients call every call "call_0", and then ids say nothing
            calls = message.get("tool_calls", ())
            busy_until = max([busy_until, *(answered_at.get(call["id"], -1) for call in calls)])
    return starts
