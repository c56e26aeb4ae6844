"""However a reply is split into tokens and deltas, and wherever it is cut, it reads the same."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gateway.formats.known import NAMED, THINK
from gateway.formats.parse_options import ParseOptions
from gateway.formats.syntax import Syntax
from gateway.output.processor import OutputProcessor
from gateway.output.stops import StopMatcher
from gateway.prompt.budget import Budget
from gateway.types.generation import Delta
from gateway.types.update import CallArguments, CallStart, Reasoning, Text
from tests.support.folders import load_prompter
from tests.support.needs import SMOLLM2

TOOLS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}}
CALL = '{"name": "f", "arguments": {"s": "a}\\"篇", "n": [1]}}'
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "f[ARGS]"),
    *("<function=f>", "</function>", "<parameter=s>", "<parameter=n>", "</parameter>", '{"tool_calls": ['),
    *(CALL, f"<tool_call>\n{CALL}\n</tool_call>", f"[TOOL_CALLS][{CALL}]", '{"name": "f"', '"arguments": '),
    *("<tool_call><function=f><parameter=s>\n", "\n</parameter></function></tool_call>"),
    *(" ", "\n", "word", "12", "篇", "🪿", "<", "##", "#END", "{", "}", "[", "]", ",", ";", '"', "\\"),
]


@cache
def syntax_of(tool_format):
    return Syntax(replace(NAMED[tool_format or "hermes"], reasoning=THINK), ())


def reply_form(tool_format=None, tools=TOOLS, **form):
    is_plain = not (tool_format or form.get("may_reason") or form.get("in_reasoning"))
    return ParseOptions(syntax=None if is_plain else syntax_of(tool_format), tools=tools if tool_format else {}, **form)


forms = st.builds(
    reply_form,
    may_reason=st.booleans(),
    in_reasoning=st.sampled_from([False, False, True]),
    new_turn=st.booleans(),
    is_json=st.booleans(),
    tools=st.just(TOOLS),
    tool_format=st.sampled_from([None, *NAMED]),
    parallel_calls=st.booleans(),
    stop_strings=st.sampled_from([(), ("##END",), ("d1", "\n\n")]),
)


@pytest.fixture(scope="module")
def prompter():
    return load_prompter(SMOLLM2)


def written(prompter, form, groups, is_cut):
    """Feeds groups of ids, and sums up what a client would have."""
    count = sum(map(len, groups))
    budget, writer, parts = (
        Budget(count if is_cut else count + 1, "request_limit"),
        OutputProcessor(0, prompter, form, None),
        [],
    )
    for ids in groups if is_cut else [*groups, [min(prompter.stop_ids)]]:
        if not writer.finish:
            writer.feed(Delta(ids), budget)
            parts += writer.take().parts
    calls = [part for part in parts if isinstance(part, CallStart)]
    assert [call.index for call in calls] == list(range(len(calls)))
    arguments = [part for part in parts if isinstance(part, CallArguments)]
    return {
        "text": "".join(part.text for part in parts if isinstance(part, Text)),
        "reasoning": "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "calls": [(call.name, "".join(a.text for a in arguments if a.index == call.index)) for call in calls],
        "finish": writer.finish.reason,
        "cut": writer.finish.truncation and writer.finish.truncation.cut,
    }


def pieces_of(sequence, cuts):
    edges = [0, *sorted({cut % len(sequence) for cut in cuts} - {0}), len(sequence)]
    return [sequence[start:end] for start, end in pairwise(edges)]


@settings(max_examples=500)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=10),
    form=forms,
    cut_at=st.none() | st.integers(1, 150),
    cuts=st.lists(st.integers(0, 500), max_size=30),
)
def test_the_split_never_changes_the_reply(prompter, fragments, form, cut_at, cuts):
    data, spell = "".join(fragments).encode()[:cut_at], prompter.vocabulary.spell
    whole = written(prompter, form, [spell(data)], cut_at is not None)
    ids = [id_ for piece in pieces_of(data, cuts) for id_ in spell(piece)]
    assert written(prompter, form, pieces_of(ids, cuts), cut_at is not None) == whole
    assert written(prompter, form, [spell(bytes([byte])) for byte in data], cut_at is not None) == whole
    if form.is_plain and not form.stop_strings:
        assert whole["text"] == data.decode(errors="replace")


def read(prompter, text, **form):
    return written(prompter, reply_form(**form), [prompter.vocabulary.encode(text)], False)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "Use <tool_call> like this."),
        ("hermes", "<tool_call>{'name': 'f'}</tool_call>"),
        ("hermes", "It ends in <tool_call>"),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("hermes", '<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>'),
        ("hermes", 'Write <tool_call>{"name": "example", ...}</tool_call> to call.'),
        ("llama3", '{"name": "f", "description": "Saves a file"}'),
        ("llama3", "<b>bold</b>"),
        ("mistral", "[TOOL_CALLS] none"),
        ("qwen3-coder", "<tool_call>no</tool_call>"),
    ],
)
def test_what_only_looks_like_a_call_reaches_the_client_as_text(prompter, tool_format, text):
    reply = read(prompter, text, tool_format=tool_format)
    assert (reply["text"], reply["calls"], reply["finish"]) == (text, [], "stop")


@pytest.mark.parametrize(
    "call",
    [
        '{"arguments": {"n": 1}, "name": "f"}',
        '{"name": "f", "arguments": "{\\"n\\": 1}"}',
        '{"name":"f","parameters":{"n":1}}',
    ],
)
def test_the_habits_of_other_models_are_read(prompter, call):
    ((name, arguments),) = read(prompter, f"<tool_call>{call}</tool_call>", tool_format="hermes")["calls"]
    assert (name, json.loads(arguments)) == ("f", {"n": 1})


def test_what_follows_a_calls_arguments_is_not_lost(prompter):
    reply = read(prompter, '<tool_call>{"name": "f", "arguments": {}, "why": "x"}</tool_call>', tool_format="hermes")
    assert (reply["calls"], reply["text"]) == ([("f", "{}")], ', "why": "x"}</tool_call>')


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/zip"}, "10115"),
        ({"enum": ["10115"]}, "10115"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "10115"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, 10115),
        ({"$ref": "#/properties/a"}, 10115),
    ],
)
def test_a_bare_value_gets_a_type_that_its_schema_allows(prompter, schema, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}}}}
    ids = prompter.vocabulary.encode("<tool_call><function=f><parameter=a>10115</parameter></function></tool_call>")
    ((_, arguments),) = written(prompter, reply_form(tools=tools, tool_format="qwen3-coder"), [ids], False)["calls"]
    assert json.loads(arguments) == {"a": value}


@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=3), st.lists(st.text("ab", max_size=3)))
def test_stops_fed_in_pieces_end_where_a_plain_search_does(stops, pieces):
    matcher, text = StopMatcher(stops), "".join(pieces)
    released = "".join(matcher.feed(piece) for piece in pieces if not matcher.matched) + matcher.flush()
    _, start = min(((text.find(s) + len(s), text.find(s)) for s in stops if s in text), default=(0, len(text)))
    assert released == text[:start]


def test_an_answer_keeps_its_indentation_after_reasoning(prompter):
    assert read(prompter, "<think>a</think>\n\n    b()", may_reason=True)["text"] == "    b()"


def test_stop_strings_apply_to_the_answer_alone(prompter):
    reply = read(prompter, "<think>a STOP b</think>c STOP d", may_reason=True, stop_strings=("STOP",))
    assert (reply["reasoning"], reply["text"]) == ("a STOP b", "c ")


def test_an_engine_is_held_to_the_budget_and_its_own_limit_is_named(prompter):
    over, short = (OutputProcessor(0, prompter, ParseOptions(), None) for _ in range(2))
    over.feed(Delta([500] * 9, finish="stop"), Budget(4, "request_limit"))
    short.feed(Delta([500] * 3, finish="length"), Budget(4, "request_limit"))
    assert (over.take().ids, over.finish.truncation.cause) == ([500] * 4, "request_limit")
    assert (short.finish.truncation.cause, short.finish.truncation.limit) == ("backend_limit", 3)


@pytest.mark.parametrize("tokens_per_delta", [1, 7, 1000])
def test_a_rejected_call_ends_the_count_however_tokens_are_grouped(prompter, tokens_per_delta):
    encode = prompter.vocabulary.encode
    call = encode('<tool_call>{"name": "f", "arguments": {"n": "x"}')
    ids = call + encode("}</tool_call> And then some more.")
    output = OutputProcessor(0, prompter, reply_form("hermes", checked_tools=frozenset("f")), None)
    for start in range(0, len(ids), tokens_per_delta):
        output.feed(Delta(ids[start : start + tokens_per_delta]), Budget(1000, "request_limit"))
        if held := output.held_call:
            output.settle(held, is_valid=False)
            break
    assert (output.tokens, output.take().ids) == (len(call), call)
