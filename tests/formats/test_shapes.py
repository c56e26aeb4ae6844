"""For each shape, any arguments survive the template and the parser, however the text is split."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.formats.probe import reply
from gateway.formats.writer import write_calls
from gateway.types.conversation import Conversation
from tests.formats.families import CALLS, TOKENS
from tests.formats.parsing import family, form_for, parse

PIECES = [*" \n\t\"'\\{}[](),:=<>/`#", "a", "12", "true", "篇", "🪿", "</set>", "<li>", "```", "\r\n"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
keys = st.sampled_from(["a", "b", "name", "fn", "with", "_x1", "größe"])
scalars = texts | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)


def containers(inner):
    """A list's items are all of one type, which a schema can then state."""
    lists = st.builds(lambda item, count: [item] * count, inner, st.integers(1, 2))
    return lists | st.dictionaries(keys, inner, max_size=3)


arguments = st.dictionaries(keys, st.recursive(scalars, containers, max_leaves=5), max_size=3)
cuts = st.lists(st.integers(0, 300), max_size=40)


@pytest.mark.parametrize("shape", CALLS)
def test_the_format_is_derived_and_proven(shape):
    _, found = family(shape)
    assert (found.calls_problem, found.reasoning_problem, found.end_of_turn) == (None, None, "<|fin|>")
    assert found.description.calls[0].shape == {"keyed": "object", "notation": "json"}.get(shape, shape.split()[-1])


@pytest.mark.parametrize("shape", CALLS)
@settings(max_examples=60)
@given(first=arguments, second=arguments, cuts=cuts)
def test_any_arguments_survive_rendering_and_parsing(shape, first, second, cuts):
    template, found = family(shape)
    calls = [("one", first), ("ns.two-2", second)]
    messages = [{"role": "user", "content": "Hi"}, reply("Look.", "Hm.", calls)]
    rendered = template.attempt(Conversation(messages, None, None, False))
    written = rendered.rpartition("<|as|>assistant\n")[2].removesuffix("<|fin|>")
    for text in (written, "<|hmm|>Hm.<|aha|>Look." + write_calls(found.description.calls[0], calls)):
        thought, answer, read, _ = parse(form_for(found, calls), text, cuts)
        assert (thought, answer) == ("Hm.", "Look.")
        assert repr([(name, json.loads(value)) for name, value in read]) == repr(calls)


@pytest.mark.parametrize("shape", CALLS)
@settings(max_examples=120)
@given(data=st.data(), cuts=cuts, was_cut=st.booleans())
def test_any_split_of_any_text_gives_the_same_result_as_the_whole(shape, data, cuts, was_cut):
    _, found = family(shape)
    calls = [("one", {"a": "x y", "b": [1]})]
    call = write_calls(found.description.calls[0], calls)
    parts = st.builds(lambda start, length: call[start : start + length], st.integers(0, 60), st.integers(1, 60))
    text = "".join(data.draw(st.lists(st.sampled_from([*PIECES, *TOKENS[3:10], call, call]) | parts, max_size=8)))
    form = form_for(found, calls)
    whole = parse(form, text, (), was_cut)
    assert parse(form, text, cuts, was_cut) == whole
    assert parse(form, text, range(len(text)), was_cut) == whole


@pytest.mark.parametrize("shape", CALLS)
def test_a_draft_or_a_quotation_is_no_call_in_any_shape(shape):
    _, found = family(shape)
    calls = [("one", {"a": "x"})]
    form, call, read = form_for(found, calls), write_calls(found.description.calls[0], calls), [("one", '{"a": "x"}')]
    assert parse(form, f"<|hmm|>Hm.{call}")[:3] == parse(form, f"<|hmm|>Hm.{call}<|aha|>")[:3] == ("Hm.", "", read)
    assert parse(form, f"<|hmm|>Hm.{call} No.<|aha|>{call}")[:3] == (f"Hm.{call} No.", "", read)
    quoted = f"Like this:\n```\n{call}\n```\nShall I?"
    assert parse(form, quoted)[:3] == ("", quoted, [])
    assert parse(form, f"```\nls\n```\n{call}")[:3] == ("", "```\nls\n```", read)
