"""Habits of public templates that a plain comparison misreads, each in an invented family."""

import json

import pytest
from msgspec.structs import replace

from gateway.formats.probe import reply
from gateway.types.conversation import Conversation
from tests.formats.families import CALLS, EACH_CALL, find, source
from tests.formats.parsing import family, form_for, parse

NO_REASONING = source(CALLS["object"], "''")
ONE = [("one", {"a": "x"})]
JSON_CALL = '{"name": "one", "arguments": {"a": "x"}}'
READ = [("one", '{"a": "x"}')]


def proven(text, **settings):
    template, found = find(text, **settings)
    assert (found.answer_problem, found.reasoning_problem, found.calls_problem) == (None, None, None)
    return template, found


def read(found, text, calls=ONE, in_reasoning=False):
    """Whole, and a character at a time."""
    form = replace(form_for(found, calls), in_reasoning=in_reasoning)
    assert parse(form, text) == parse(form, text, range(len(text)))
    return parse(form, text)[:3]


def at_prompts_end(text):
    return f"{{% if add_generation_prompt %}}{text}{{% endif %}}"


@pytest.mark.parametrize(
    ("text", "written", "in_reasoning"),
    [
        (NO_REASONING + at_prompts_end("<thought>"), "Hm.</thought>Yes.", True),
        (NO_REASONING + "{% set kept = 'x'.split('</thought>')[-1] %}", "<thought>Hm.</thought>Yes.", False),
        ("{{ 'Be thorough.' if enable_thinking }}" + NO_REASONING, "<think>Hm.</think>Yes.", False),
        (
            NO_REASONING + at_prompts_end("{{ '<|hmm|>muse\\n<|aha|>' if enable_thinking is false }}"),
            "<|hmm|>muse\nHm.<|aha|>Yes.",
            False,
        ),
        (
            NO_REASONING + at_prompts_end("{{ '<think_a_bit>' if reasoning_effort == 'low' else '<think>' }}"),
            "Hm.</think_a_bit>Yes.",
            True,
        ),
        (
            "Reason, then give [BEGIN FINAL RESPONSE] ... [END FINAL RESPONSE]." + NO_REASONING,
            "Hm.\n[BEGIN FINAL RESPONSE]\nYes.[END FINAL RESPONSE]",
            True,
        ),
        (source(CALLS["object"], "m.reasoning_content ~ '\\n[NOW I SPEAK]\\n'"), "Hm.\n[NOW I SPEAK]\nYes.", True),
        (
            NO_REASONING + "{# The history loses <think></think> and <answer></answer>. #}",
            "<think>Hm.</think>\n<answer>\nYes.</answer>",
            False,
        ),
        (
            source(CALLS["object"], "' for=me<|q|>' ~ m.reasoning_content ~ '<|aha|>'", "' for=you<|q|>' ~ m.content"),
            " for=me<|q|>Hm.<|aha|> for=you<|q|>Yes.",
            False,
        ),
    ],
    ids=[
        "only the opening",
        "only the end",
        "only a switch",
        "a word after the marker",
        "a block for each effort",
        "told to mark only the answer",
        "shown with no opening",
        "an unwritten wrapper",
        "parts that begin alike",
    ],
)
def test_reasoning_and_answer_are_parted(text, written, in_reasoning):
    _, found = proven(text)
    assert found.expects_reasoning
    assert read(found, written, in_reasoning=in_reasoning) == ("Hm.", "Yes.", [])


def test_an_answers_wrapper_is_no_part_of_the_end_of_reasoning():
    answer = "('' if m.reasoning_content else '<think></think>') ~ '<|say|>' ~ m.content ~ '<|said|>'"
    _, found = proven(source(CALLS["object"], "'<think>' ~ m.reasoning_content ~ '</think>'", answer))
    assert read(found, "<think>Hm.</think>Yes.") == read(found, "<think>Hm.</think><|say|>Yes.") == ("Hm.", "Yes.", [])


def test_an_answer_that_only_some_prompts_open_is_read_in_the_others():
    text = source(CALLS["object"], "''", "'<|say|>' ~ m.content ~ '<|said|>'")
    _, found = proven(text + at_prompts_end("{{ '<|say|>' if not tools }}"))
    assert (found.description.answer.open, found.description.answer.close) == ("<|say|>", "<|said|>")


def test_a_turns_header_that_opens_reasoning_is_never_taken_from_a_clients_text():
    assert proven(NO_REASONING + "{# <think></think> #}")[1].reads_reasoning_in_content
    assert not proven(source(CALLS["object"], "m.reasoning_content ~ '[NOW I SPEAK]'"))[1].reads_reasoning_in_content


def test_a_mark_that_a_clients_system_message_replaces_is_not_waited_for():
    told = "{{ 'Reason, then give <answer></answer>.' if messages[0].role != 'system' }}"
    assert proven(told + NO_REASONING)[1].description.reasoning is None


def test_reasoning_that_cannot_be_told_from_the_answer_refuses_every_chat():
    text = source(CALLS["object"], "m.reasoning_content ~ ' So: '")
    assert find(text)[1].answer_problem
    assert find(text, reasoning=False)[1].answer_problem is None


def test_a_last_turn_that_is_rendered_as_a_prefill_does_not_fail_the_proof():
    prefilled = source(CALLS["object"], "''", "('<think>' if loop.last) ~ m.content") + at_prompts_end("<think>")
    assert read(proven(prefilled)[1], "Hm.</think>Yes.", in_reasoning=True) == ("Hm.", "Yes.", [])


def test_an_answer_may_open_in_another_way_where_there_are_tools():
    _, found = proven(source(CALLS["object"], answer="('Bot: ' if tools and not m.tool_calls) ~ m.content"))
    assert read(found, "Bot: Yes.") == read(found, "Yes.") == ("", "Yes.", [])


def test_the_end_of_turn_is_found_where_the_last_turn_is_left_open():
    text = source(CALLS["object"]).replace("'<|fin|>'", "'<|fin|>' if m.role == 'assistant' and not loop.last")
    assert proven(text, ends=["</s>"])[1].end_of_turn == "<|fin|>"


def test_a_call_that_comes_after_the_end_of_turn_is_not_proven():
    _, found = find(source("<|fin|><|as|>caller\n" + CALLS["object"]))
    assert "would be stopped at <|fin|>" in found.calls_problem


def test_a_template_that_needs_reasoning_in_every_turn_gets_an_empty_one():
    demand = "{% for m in messages if m.role == 'assistant' %}{{ m.reasoning_content.strip() and '' }}{% endfor %}"
    template, _ = proven(demand + source(CALLS["object"]))
    assert "Yes." in template.attempt(Conversation([{"role": "user", "content": "Hi"}, reply("Yes.")]))


@pytest.mark.parametrize(
    ("example", "shown", "written"),
    [
        ('Say run[{"name": N, "arguments": A}]', "", f"run[{JSON_CALL}]"),
        ('Say <go>[{"name": N, "arguments": A}]</go>', "", f"<go>[{JSON_CALL}]</go>"),
        ('Say <go>\n{"name": N, "arguments": A}\n</go>', "", f"<go>\n{JSON_CALL}\n</go>"),
        ('Say run[{"name": N, "arguments": A}]', EACH_CALL.replace("BODY", "{{ f | tojson }}"), f"run[{JSON_CALL}]"),
        ("Say <tool_call>{'arguments': A, 'name': N}</tool_call>", "", f"<tool_call>{JSON_CALL}</tool_call>"),
    ],
)
def test_the_form_that_the_prompt_asks_for_is_read(example, shown, written):
    text = source(shown, "''").replace("if m.content", "if m.content and not m.tool_calls")
    _, found = find(f"{{% if tools %}}{example}{{% endif %}}{text}")
    assert (found.calls_problem, read(found, written)) == (None, ("", "", READ))


def test_a_correction_of_another_shape_is_read_but_not_written():
    _, found = proven(source(CALLS["tags"]) + "{# ipython<|end_header_id|> parameters #}")
    assert [form.shape for form in found.description.calls] == ["tags", "object"]


@pytest.mark.parametrize(
    "calls",
    [
        CALLS["python"].replace("v | tojson", """("'" ~ v ~ "'" if v is string else v | tojson)"""),
        CALLS["python"].replace("v | tojson", "v"),
        CALLS["tags"].replace(
            "v if v is string", "'<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v if v is string"
        ),
    ],
    ids=["unescaped", "unquoted", "wrapped"],
)
def test_strings_come_back_however_the_template_writes_them(calls):
    template, found = proven(source(calls))
    arguments = {"a": 'It\'s "so", <b>\n\\d (1)', "b": "12", "c": [1]}
    messages = [{"role": "user", "content": "Hi"}, reply(calls=[("one", arguments)])]
    written = template.attempt(Conversation(messages, None, None, False)).rpartition("assistant\n")[2]
    _, text, [(_, got)] = read(found, written.removesuffix("<|fin|>"), [("one", arguments)])
    assert (text, json.loads(got)) == ("", arguments)


@pytest.mark.parametrize("shape", CALLS)
def test_an_unfinished_draft_does_not_swallow_the_real_call(shape):
    template, found = family(shape)
    messages = [{"role": "user", "content": "Hi"}, reply(calls=[("one", {"a": "plums"})])]
    call = template.attempt(Conversation(messages, None, None, False)).rpartition("assistant\n")[2]
    call, draft = call.removesuffix("<|fin|>"), call.partition("plums")[0]
    assert read(found, f"<|hmm|>{draft}No.<|aha|>{call}") == (f"{draft}No.", "", [("one", '{"a": "plums"}')])


@pytest.mark.parametrize("ending", ["", ', "id": "7"}'])
def test_an_object_may_end_with_an_id_or_without_its_brace(ending):
    assert read(family("object")[1], f'<|do|>{{"fn": "one", "with": {{"a": "x"}}{ending}<|done|>') == ("", "", READ)
