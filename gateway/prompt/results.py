"""Puts tool results in the order of their calls. Most templates show no ids, so a result answers by its place."""

from collections import defaultdict, deque
from itertools import count

from gateway.types.conversation import Message, is_instruction

_NO_RESULT = "[This call has no result.]"


def in_call_order(messages: list[Message]) -> tuple[list[Message], bool]:
    """Also gives whether a note had to hold the place of a missing result, or an instruction had to make way."""
    if not any(message["role"] == "tool" for message in messages):
        return messages, False
    ordered: list[Message] = []
    is_changed, start = False, 0
    for at in range(1, len(messages) + 1):
        if at == len(messages) or (messages[at]["role"] == "assistant" and messages[at - 1]["role"] != "assistant"):
            turn = _sorted(messages[start:at])
            mended = _with_gaps_filled(_with_results_together(turn))
            is_changed, start = is_changed or mended != turn, at
            ordered += mended
    return ordered, is_changed


def _call_ids(turn: list[Message]) -> list[str]:
    return [call["id"] for message in turn for call in message.get("tool_calls", ())]


def _numbered_results(turn: list[Message]) -> list[tuple[int, Message]]:
    """Each with the number of its call. Some clients give all calls one id, and then results answer them in turn."""
    numbers: defaultdict[str, deque[int]] = defaultdict(deque)
    for number, id_ in enumerate(ids := _call_ids(turn)):
        numbers[id_].append(number)
    spare, results = count(len(ids)), [message for message in turn if message["role"] == "tool"]
    return [(own.popleft() if (own := numbers[m.get("tool_call_id", "")]) else next(spare), m) for m in results]


def _sorted(turn: list[Message]) -> list[Message]:
    results = (message for _, message in sorted(_numbered_results(turn), key=lambda pair: pair[0]))
    return [next(results) if message["role"] == "tool" else message for message in turn]


def _with_results_together(turn: list[Message]) -> list[Message]:
    """An instruction between a call and its result goes after the last result."""
    end = max((at for at, message in enumerate(turn) if message["role"] == "tool"), default=0) + 1
    return sorted(turn[:end], key=is_instruction) + turn[end:] if turn[0]["role"] == "assistant" else turn


def _with_gaps_filled(turn: list[Message]) -> list[Message]:
    ids, numbered = _call_ids(turn), _numbered_results(turn)
    numbers, filled, expected = iter(number for number, _ in numbered), list[Message](), 0
    for message in turn:
        if message["role"] == "tool" and (number := next(numbers)) < len(ids):
            filled += [{"role": "tool", "content": _NO_RESULT, "tool_call_id": id_} for id_ in ids[expected:number]]
            expected = number + 1
        filled.append(message)
    return filled
