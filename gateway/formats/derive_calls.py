"""Derives from a chat template how its model writes tool calls."""

import ast
import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gateway.config.reply_format import Block, CallFormat
from gateway.formats.derive import without_empty_block
from gateway.formats.probe import ANSWER, CALL, CALL_IDS, KEY, NAME, OTHER_NAME, VALUE, Probe, reply, shared_length
from gateway.formats.values import json_type
from gateway.formats.writer import Call, write_calls, write_head

_ONE, _OTHER = CALL, (OTHER_NAME, {KEY: VALUE})
_WORDS = {NAME: "{name}", OTHER_NAME: "{name}", KEY: "{key}"} | dict.fromkeys(CALL_IDS, "{id}")
_WORD = re.compile("|".join(_WORDS))
_SMALL_NUMBER = re.compile(r"(?<![A-Za-z\d])\d(?![A-Za-z\d])")
_NOTATION = re.compile(rf"\{{\s*{KEY}\s*:\s*(\S+?){VALUE}\1\s*\}}")
_PYTHON = re.compile(rf"""(?<=\()\s*{KEY}\s*=\s*(['"]?){VALUE}\1\s*(?=\))""")
_SAMPLES = (7777, 77.77, True, [VALUE], {VALUE: VALUE}, None)
_MARKUP = f"{VALUE} < &\n{VALUE}"
Span = tuple[int, int]


def until_end(text: str, ends: Collection[str]) -> str:
    """A rendered turn, as far as its model would write it."""
    last_word = max((match.end() for match in _WORD.finditer(text)), default=max(text.rfind(ANSWER), 0))
    return text[: min((at for end in ends if (at := text.find(end, last_word)) >= 0), default=None)]


def derive_end_of_calls(probe: Probe, ends: Collection[str]) -> str | None:
    """Some templates end a turn with calls by a token of its own, which the model's files may fail to name."""
    turn = probe.turn(reply(calls=[_ONE, _OTHER]), ()) or probe.turn(reply(calls=[_ONE]), ())
    last = "".join(probe.units(turn)[-1:]).strip()
    is_unended = VALUE in turn and until_end(turn, ends) == turn
    return last if is_unended and last in probe.tokens and turn.count(last) == 1 else None


def derive_calls(probe: Probe, reasoning: Block | None, ends: Collection[str]) -> CallFormat | None:
    """None if the template shows no call, or shows it in no known shape."""
    switch = next((each for each in probe.switches if VALUE in probe.render([reply(calls=[_ONE])], each)), None)
    if switch is None:
        return None

    def turn(calls: Sequence[Call], text: str = "") -> str:
        return until_end(without_empty_block(probe.turn(reply(text, calls=calls), switch), reasoning), ends)

    with suppress(ValueError):  # what was found is no valid description
        fields, bodies = _shape(probe, turn)
        text = turn([_ONE, _OTHER])
        if len(spans := bodies(text)) != 2:  # the template takes one call in a turn
            spans = bodies(text := turn([_ONE]))
        if not spans:
            return None
        form = CallFormat(**fields, **_around(probe, text, spans))
        if ANSWER in (text := turn([_ONE], ANSWER)) and (spans := bodies(text := text.partition(ANSWER)[2])):
            lead, head = probe.units(_blanked(text[: spans[0][0]]).lstrip()), probe.units(str(form.head))
            after_text = "".join(lead[: len(lead) - len(head)])
            if after_text.strip() != str(form.open).strip():
                form = replace(form, open=(str(form.open), after_text))
        return form
    return None


def is_broken_object(form: CallFormat) -> bool:
    """Whether a head opens an object that neither JSON nor Python reads. That is the template's bug, not a format."""
    opening = re.search(r"""\{\s*["']""", write_head(form, NAME))
    if form.shape != "json" or opening is None:
        return False
    text = write_calls(replace(form, open="", close=""), [_ONE])[opening.start() :]
    with suppress(ValueError, SyntaxError):
        ast.literal_eval(re.sub(r"\b(?:true|false|null)\b", "0", text[: text.rindex("}") + 1]))
        return False
    return True


def _shape(probe: Probe, turn: Callable[..., str]) -> tuple[dict[str, Any], Callable[[str], list[Span]]]:
    """The description of a call's body, and a function that finds the bodies in a turn."""

    def finder(pattern: re.Pattern[str]) -> Callable[[str], list[Span]]:
        return lambda text: [match.span() for match in pattern.finditer(text)]

    text = turn([_ONE])
    if calls := _objects(text, _keys_of_call):
        name_key, arguments_key = calls[0][1]
        fields = {"shape": "object", "name_key": name_key, "arguments_key": arguments_key}
        return fields, lambda text: [span for span, _ in _objects(text, _keys_of_call)]
    if _objects(text, _ONE[1].__eq__):
        return {"shape": "json"}, lambda text: [span for span, _ in _objects(text, _ONE[1].__eq__)]
    if match := _NOTATION.search(text):
        return {"shape": "json", "quote": match[1]}, finder(_NOTATION)
    if _PYTHON.search(text):
        return {"shape": "python"}, finder(_PYTHON)
    argument = _added(probe, turn([(NAME, {})]), text)
    key, _, value_end = _blanked(argument, numbers=False).partition(VALUE)
    fields = {"shape": "tags", "key": key, "value_end": value_end} | _value_habits(probe, turn, argument, key)
    # Some templates wrap a value that has markup in it, as XML does with CDATA.
    wrapped = _blanked(_added(probe, turn([(NAME, {})]), turn([(NAME, {KEY: _MARKUP})])), numbers=False)
    other_key, found, other_end = wrapped.partition(_MARKUP)
    if found and other_key.strip() != key.strip():
        fields |= {"key": (fields["key"], other_key), "value_end": (value_end, other_end)}
    return fields, finder(re.compile(re.escape(argument.rstrip()) + r"\s*"))


def _objects(text: str, describe: Callable[[Any], Any]) -> list[tuple[Span, Any]]:
    """The JSON objects in a text of which `describe` has something to say."""
    found = []
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            if about := describe(value):
                found.append(((brace.start(), end), about))
    return found


def _keys_of_call(value: dict[str, Any]) -> tuple[str, str] | None:
    arguments = next((key for key, each in value.items() if each in (_ONE[1], json.dumps(_ONE[1]))), None)
    if arguments in (NAME, OTHER_NAME):
        return "", "arguments"
    name = next((key for key, each in value.items() if each in (NAME, OTHER_NAME)), None)
    return (name, arguments) if name and arguments else None


def _added(probe: Probe, without: str, with_: str) -> str:
    """What one argument adds to a call."""
    less, more = probe.units(without), probe.units(with_)
    start = shared_length(less, more)
    end = start + len(more) - len(less)
    # Where each tag begins with the same token, the comparison has run past that token.
    if 0 < start < end and more[start - 1] == more[end - 1] and more[end - 1] in probe.tokens:
        start, end = (start, end) if more[start] in probe.tokens else (start - 1, end - 1)
    return "".join(more[start:end])


def _value_habits(probe: Probe, turn: Callable[..., str], argument: str, key: str) -> dict[str, Any]:
    """Whether a tag states its value's type, and whether lists nest as tags."""
    empty, as_text = turn([(NAME, {})]), probe.units(argument.partition(VALUE)[0])
    tags = {json_type(sample): _added(probe, empty, turn([(NAME, {KEY: sample})])) for sample in _SAMPLES}
    habits: dict[str, Any] = {}
    if (at := shared_length(as_text, probe.units(tags["integer"]))) < len(as_text):
        words = {kind: "".join(probe.units(tag)[at : at + 1]).strip() for kind, tag in tags.items()}
        habits["types"] = {"string": as_text[at].strip()} | words
        habits["key"] = _blanked("".join([*as_text[:at], "{type}", *as_text[at + 1 :]]), numbers=False)
    before, _, after = map(re.escape, key.partition("{key}"))
    if item := re.match(rf"{before}{KEY}{after}\s*{before}(\w+)", tags["array"]):
        habits["item"] = item[1]
    return habits


def _around(probe: Probe, text: str, spans: list[Span]) -> dict[str, Any]:
    """What stands around one body or two. What comes before both is the head, and what comes after both the tail."""
    gaps = [text[: spans[0][0]], text[spans[0][1] : spans[-1][0]], text[spans[-1][1] :]]
    numbers = [int(number) for gap in gaps for number in _SMALL_NUMBER.findall(gap)]
    before, between, after = (probe.units(_blanked(gap)) for gap in gaps)
    if len(spans) == 1:
        return {"head": "".join(before), "tail": "".join(after).rstrip(), "first_index": min(numbers, default=0)}
    tail = shared_length(between, after)
    if tail > 1 and between[tail - 1] == between[0] and between[0] in probe.tokens:  # each tag begins with it
        tail -= 1
    head = shared_length(before[::-1], between[tail:][::-1])
    ending = "".join(between[:tail])
    return {
        "open": "".join(before[: len(before) - head]),
        "head": "".join(before[len(before) - head :]),
        "tail": ending.rstrip(),
        "separator": ending[len(ending.rstrip()) :] + "".join(between[tail : len(between) - head]),
        "close": ("".join(after[:tail])[len(ending.rstrip()) :] + "".join(after[tail:])).rstrip(),
        "first_index": min(numbers, default=0),
    }


def _blanked(text: str, *, numbers: bool = True) -> str:
    text = _WORD.sub(lambda match: _WORDS[match[0]], text)
    return _SMALL_NUMBER.sub("{index}", text) if numbers else text
