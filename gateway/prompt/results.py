"""Puts tool results in the order of their calls. Most templates show no ids, so a result answers by its place."""

from collections import Counter, defaultdict, deque
from itertools import count

from gateway.types.conversation import Message, is_instruction

_NO_RESULT = "[This call has no result.]"


def in_call_order(messages: list[Message]) -> tuple[list[Message], bool]:
    """Also gives whether a note had to hold the place of a missing result, or a message had to make way."""
    if _is_in_order(messages):
        return messages, False
    ordered: list[Message] = []
    messages, is_changed = _with_results_in_their_turns(messages)
    start = 0
    for at in range(1, len(messages) + 1):
        if at == len(messages) or (messages[at]["role"] == "assistant" and messages[at - 1]["role"] != "assistant"):
            turn = _sorted(messages[start:at])
            mended = _with_gaps_filled(_with_results_together(turn))
            is_changed, start = is_changed or mended != turn, at
            ordered += mended
    return ordered, is_changed


def answer_own_calls(messages: list[Message]) -> bool:
    """Whether each result is for a call of the assistant's last message before it."""
    ids: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            ids = _call_ids([message])
        elif message["role"] == "tool" and message.get("tool_call_id") not in ids:
            return False
    return True


def _is_in_order(messages: list[Message]) -> bool:
    """Whether each call's result follows it at once, as nearly always."""
    awaited: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            if not awaited or awaited.pop() != message.get("tool_call_id"):
                return False
        elif awaited:
            return False
        elif "tool_calls" in message:
            awaited = [call["id"] for call in reversed(message["tool_calls"])]
    return True


def _with_results_in_their_turns(messages: list[Message]) -> tuple[list[Message], bool]:
    """A result that comes after a later message of the assistant's goes back to the one that called for it."""
    uses, turns, is_changed = Counter(_call_ids(messages)), [list[Message]()], False
    waiting: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "assistant":
            turns.append([])
            waiting |= {id_: turns[-1] for id_ in _call_ids([message]) if uses[id_] == 1}
        own = waiting.pop(message.get("tool_call_id", ""), turns[-1])
        if own is turns[-1]:
            own.append(message)
        else:
            own.insert(1, message)  # the results of a turn are sorted later
            is_changed = True
    return [message for turn in turns for message in turn], is_changed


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
    # If no result has a call's id, the client has garbled them all, and their places are all there is to go by.
    has_ids = any(number < len(ids) or _is_unasked(message) for number, message in numbered)
    for message in turn:
        if message["role"] == "tool" and has_ids:
            number = next(numbers)
            filled += [{"role": "tool", "content": _NO_RESULT, "tool_call_id": id_} for id_ in ids[expected:number]]
            expected = number + 1
        filled.append(message)
    return filled


def _is_unasked(result: Message) -> bool:
    """It names its tool in place of a call."""
    return "name" in result and not result.get("tool_call_id")
