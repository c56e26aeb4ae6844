"""Proves a format: what the template itself writes for a reply must parse back to that reply."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

from gateway.config.reply_format import written
from gateway.formats.derive import without_empty_block
from gateway.formats.derive_calls import until_end
from gateway.formats.parse_options import ParseOptions
from gateway.formats.parser import ReplyParser
from gateway.formats.probe import ANSWER, NAME, OTHER_NAME, THOUGHT, Probe, reply, tools_for
from gateway.formats.syntax import Syntax
from gateway.formats.writer import Call
from gateway.types.update import CallArguments, CallStart, Reasoning, Text

_TEXT, _THOUGHT = f"Some words and {ANSWER}", f"First this and then {THOUGHT}"
_AWKWARD = {
    "text": 'A "quote", it\'s 5 °C\n  東京 \\ <b> {x}',
    "digits": "0042",
    "ratio": -1.5,
    "flag": False,
    "list": ["a b", "c"],
    "inner": {"count": 2, "on": True},
}
_CALLS: tuple[list[Call], ...] = ([(NAME, _AWKWARD)], [(NAME, {}), (OTHER_NAME, {"count": 3})])


def answer_problem(probe: Probe, syntax: Syntax, ends: Collection[str]) -> str | None:
    return _first_problem(probe, syntax, ends, _TEXT, "", [])


def reasoning_problem(probe: Probe, syntax: Syntax, ends: Collection[str]) -> str | None:
    return _first_problem(probe, syntax, ends, _TEXT, _THOUGHT, [])


def calls_problem(probe: Probe, syntax: Syntax, ends: Collection[str]) -> str | None:
    cases = [("", "", calls) for calls in _CALLS] + [(_TEXT, "", _CALLS[0]), ("", _THOUGHT, _CALLS[0])]
    cases.append((_TEXT, "", []))
    return next(filter(None, (_first_problem(probe, syntax, ends, *case, tools=True) for case in cases)), None)


def _first_problem(
    probe: Probe,
    syntax: Syntax,
    ends: Collection[str],
    text: str,
    thought: str,
    calls: Sequence[Call],
    *,
    tools: bool = False,
) -> str | None:
    """A template need not show every part of a reply. What it shows must come back, and nothing else."""
    block = syntax.description.reasoning
    for switch in probe.switches:
        turn = until_end(probe.turn(reply(text, thought, calls), switch, tools=tools), ends)
        shown = [call for call in calls if call[0] in turn]
        if (calls and not shown) or (thought and THOUGHT not in turn) or (text and ANSWER not in turn):
            continue
        if early_end := next((end for end in sorted(ends) if end in turn), None):
            if text and calls:  # the template gives them a turn each, so its model writes only one of them
                continue
            return f"the template writes {turn!r}, and the model would be stopped at {early_end}"
        is_open = block is not None and probe.header(switch, tools).rstrip().endswith(written(block.open).strip())
        if block and not thought and written(block.close).strip() not in turn:
            # The history has dropped the block's end, which the model does write.
            is_open, turn = False, without_empty_block(turn, block)
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools_for(calls) if tools}
        form = ParseOptions(syntax=syntax, may_reason=bool(block), in_reasoning=is_open, tools=schemas)
        got_text, got_thought, got_calls = _parsed(form, turn)
        if calls and not thought:  # some templates show the text beside a call as reasoning
            got_text, got_thought = got_text or got_thought, ""
        # A template may put plain words after a text.
        is_same = all(
            got.startswith(said) and not probe.marker.search(got) and bool(got) == bool(said)
            for got, said in ((got_text, text), (got_thought, thought))
        )
        if not is_same or json.dumps(got_calls, sort_keys=True) != json.dumps(shown, sort_keys=True):
            return f"the template writes {turn!r}, which reads as {[got_thought, got_text, got_calls]!r}"
    return None


def _parsed(form: ParseOptions, turn: str) -> tuple[str, str, list[list[object]]]:
    assert form.syntax is not None
    parts = ReplyParser(form).finish(form.syntax.alphabet.encode(turn), was_cut=False)
    calls: list[list[object]] = []
    for start in (part for part in parts if isinstance(part, CallStart)):
        pieces = [part.text for part in parts if isinstance(part, CallArguments) and part.index == start.index]
        calls.append([start.name, "".join(pieces)])
        with suppress(ValueError):
            calls[-1][1] = json.loads("".join(pieces))
    text, thought = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Text, Reasoning))
    return text.strip(), thought.strip(), calls
