"""Where a model's format comes from, and what happens when none can be proven."""

import json

import pytest

from gateway.config.reply_format import Block, CallFormat, ReplyFormat
from tests.formats.families import CALLS, TOKENS, UNREADABLE, find, source
from tests.formats.parsing import form_for, parse
from tests.support import needs


def test_parts_with_headers_are_told_apart_and_do_not_end_the_turn():
    reasoning = "'<|x|>muse<|q|>' ~ m.reasoning_content ~ '<|said|>'"
    _, found = find(source(CALLS["object"], reasoning, "'<|x|>tell<|q|>' ~ m.content ~ '<|said|>'"))
    assert found.description.reasoning == Block(open="<|x|>muse<|q|>", close="<|said|>")
    assert found.description.answer == Block(open="<|x|>tell<|q|>", close="<|said|>")
    assert (found.end_of_turn, found.answer_problem, found.reasoning_problem) == ("<|fin|>", None, None)


@pytest.mark.parametrize(
    ("prompt", "block"),
    [
        ("{{ '<|hmm|><|aha|>' if add_generation_prompt and enable_thinking is false }}", ("<|hmm|>", "<|aha|>")),
        ("{# Reason inside <reasoning></reasoning>. #}", ("<reasoning>", "</reasoning>")),
        (
            "{% set a, b = '<|begin_of_thought|>', '<|end_of_thought|>' %}",
            ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ),
    ],
)
def test_reasoning_is_found_where_the_history_drops_it(prompt, block):
    _, found = find(source(CALLS["object"], "''") + prompt)
    assert (found.description.reasoning, found.expects_reasoning) == (Block(open=block[0], close=block[1]), True)


def test_markers_in_the_tokenizer_alone_are_read_but_not_expected():
    _, found = find(source(CALLS["object"], "''"), tokens=[*TOKENS, "<think>", "</think>"])
    assert (found.description.reasoning.open, found.expects_reasoning) == ("<think>", False)


@pytest.mark.parametrize("calls", [UNREADABLE, CALLS["tags"].replace("v if v is string", "v | upper if v is string")])
def test_calls_that_do_not_read_back_are_not_proven_unless_configured(calls):
    assert find(source(calls))[1].calls_problem
    assert find(source(calls), tool_format="hermes")[1].calls_problem is None


def test_the_operators_description_wins():
    calls = (CallFormat(shape="json", head="<|do|>{name}!"),)
    described = ReplyFormat(reasoning=Block(open="Hm:", close="So:"), calls=calls)
    _, found = find(source(CALLS["object"]), reply_format=described)
    assert parse(form_for(found, []), 'Hm: a So:<|do|>f!{"n": 1}')[:3] == ("a", "", [("f", '{"n": 1}')])


@pytest.mark.parametrize(
    ("field", "written"),
    [
        ({"open": "<|do|>", "content": "json"}, '<|do|>{"name": "f", "arguments": {"k": "v"}}'),
        (
            {
                "open_pattern": r"<\|do\|>call:(?P<name>\w+)",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
            },
            "<|do|>call:f{k:<|q|>v<|q|>}",
        ),
        (
            {
                "open_pattern": r"<\|do\|>\s*<fn=(?P<name>[^>]+)>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            },
            "<|do|>\n<fn=f>\n<p=k>\nv\n</p>\n",
        ),
    ],
)
def test_the_publishers_response_template_tells_what_the_chat_template_hides(field, written):
    fields = {"thinking": {"open": "<|hmm|>", "close": "<|aha|>"}, "tool_calls": field | {"close": "<|done|>"}}
    _, found = find(source("", "''"), published={"fields": fields | {"content": {"close": "<|fin|>"}}})
    assert found.calls_problem is None
    assert parse(form_for(found, []), f"<|hmm|>a<|aha|>b{written}<|done|>")[:3] == ("a", "b", [("f", '{"k": "v"}')])


@pytest.mark.parametrize("published", [[], {"fields": 1}, {"fields": {"tool_calls": {"open_pattern": "(a|b)+"}}}])
def test_a_response_template_that_markers_cannot_say_is_passed_over(published):
    text = source(CALLS["object"])
    assert find(text, published=published)[1].description == find(text)[1].description


@pytest.mark.full
def test_every_public_template_is_proven():
    folder = needs.shared("data/templates")
    for name, entry in json.loads((folder / "manifest.json").read_text("utf-8")).items():
        named = {"eos_token": entry.get("eos", entry["ends"][0]), "bos_token": entry.get("bos")}
        tokens = [*filter(None, named.values()), *entry["ends"], *entry["special"], *entry.get("added", ())]
        _, found = find((folder / f"{name}.jinja").read_text("utf-8"), tokens=tokens, ends=entry["ends"], named=named)
        assert (found.answer_problem, found.reasoning_problem) == (None, None), name
        assert found.calls_problem is None or entry.get("tools") == "none", name
        assert {found.end_of_turn, found.end_of_calls} <= {None, *entry["ends"]}, name


def test_a_correction_adds_the_forms_that_a_template_hides():
    _, found = find(source(CALLS["object"]) + "{# <|python_start|> #}")
    _, text, calls, _ = parse(form_for(found, [("f", {}), ("g", {})]), "[f(to='a)'),g(from=[true, None])]")
    assert (text, calls) == ("", [("f", '{"to": "a)"}'), ("g", '{"from": [true, null]}')])
