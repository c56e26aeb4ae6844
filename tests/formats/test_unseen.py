"""Templates that hide or garble what their model writes, from the model's files to the reply and its notices."""

import pytest
from msgspec.structs import replace

from gateway.config.schema import Defaults
from gateway.formats.parse_options import ParseOptions
from gateway.formats.probe import reply, result_of, tools_for
from gateway.formats.writer import close_reasoning, open_answer, open_call
from gateway.output.processor import OutputProcessor
from gateway.prompt.budget import Budget
from gateway.types.conversation import Conversation
from gateway.types.generation import Delta
from gateway.types.job import JobOptions, Texts
from gateway.types.update import CallStart, Reasoning, Text
from gateway.verify.files import verify_files
from gateway.verify.report import failures
from tests.formats.families import CALLS, EACH_CALL, find, folder_for, source
from tests.formats.parsing import form_for, parse
from tests.support.folders import load_prompter, model_config, model_folder

HI = {"role": "user", "content": "Hi"}
ONE = [("one", {"a": "x"})]
TOOLS = tools_for(ONE)
JSON_CALL = '{"name": "one", "arguments": {"a": "x"}}'
USUAL, NO_REASONING = source(CALLS["object"]), source(CALLS["object"], "''")
NOTICE = {"unexplained_marker"}
# Each part has a header, and text beside calls is never shown.
RECIPIENTS = """
{%- for tool in tools or [] %}{{ '<|lib|>' ~ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.reasoning_content %}{{ '<|as|>assistant for=me<|q|>' ~ m.reasoning_content ~ '<|done|>' }}{% endif %}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}
{{- '<|as|>assistant for=' ~ f.name ~ '<|q|><acts>\\n<act ' ~ f.name ~ '>' ~ f.arguments | tojson ~ '</act>' }}
{{- '<|fin|>' if loop.last else '<|done|>' }}
{%- else %}{{ '<|as|>' ~ m.role ~ (' for=you' if m.role == 'assistant') ~ '<|q|>' ~ m.content ~ '<|fin|>' }}
{%- endfor %}
{%- endfor %}
{{- '<|as|>assistant' if add_generation_prompt }}"""
# Only a word in the header tells reasoning from an answer.
HEADERS = """
{%- for tool in tools or [] %}{{ '<|lib|>' ~ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.reasoning_content %}{{ '<|as|>assistant/muse\\n' ~ m.reasoning_content ~ '<|done|>\\n' }}{% endif %}
{%- if m.content %}{{ '<|as|>' ~ m.role ~ '\\n' ~ m.content ~ '<|done|>' ~ ('\\n' if m.tool_calls) }}{% endif %}
{%- if m.tool_calls %}
{{- '<|as|>assistant => act\\n' ~ m.tool_calls | map(attribute='function') | list | tojson ~ '<|done|>' }}
{%- endif %}
{{- '<|fin|>' if m.role == 'assistant' }}
{%- endfor %}
{{- '<|as|>assistant' if add_generation_prompt }}"""


@pytest.fixture
def load(tmp_path):
    return lambda text, **settings: load_prompter(folder_for(tmp_path, text), **settings)


def prompt_text(prompter, *later, tools=None):
    return "".join(prompter.from_conversation(Conversation([HI, *later], tools)).pieces)


def received(prompter, written, *, tools=None, is_chat=True, stop_strings=()):
    """Reasoning, text, the names of calls, and notices. They are the same a token at a time and all at once."""
    chat, found = Conversation([HI], tools), prompter.format
    form = ParseOptions(stop_strings=stop_strings)
    if is_chat and (tools or found.description.reasoning or found.syntax.wraps_answer):
        assert not (found.answer_problem or found.reasoning_problem or (tools and found.calls_problem))
        form = form_for(found, ONE)
        form = replace(
            form, tools=form.tools if tools else {}, in_reasoning=prompter.from_conversation(chat).in_reasoning
        )
    ids = prompter.vocabulary.encode(written) if isinstance(written, str) else written
    ids, options = [*ids, min(prompter.stop_ids)], JobOptions(input=chat if is_chat else Texts([]), size=0)
    results = []
    for groups in ([ids], [[id_] for id_ in ids]):
        output, parts = OutputProcessor(0, prompter, form, None, options=options), []
        for group in groups:
            if not output.finish:
                output.feed(Delta(group), Budget(999, "request_limit"))
                parts += output.take().parts
        texts = ["".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text)]
        results.append((*texts, [part.name for part in parts if isinstance(part, CallStart)], output.notices))
    assert results[0] == results[1]
    return results[0]


def ending_in(text):
    return NO_REASONING + f"{{{{ {text} if add_generation_prompt }}}}"


class TestUnexplainedMarkers:
    @pytest.mark.parametrize("text", [USUAL, NO_REASONING], ids=["parsed", "plain"])
    def test_a_control_token_has_a_notice_and_the_same_letters_have_none(self, load, text):
        prompter = load(text)
        assert received(prompter, "A<|as|>B") == ("", "A<|as|>B", [], NOTICE)
        assert received(prompter, prompter.vocabulary.spell(b"A<|as|>B")) == ("", "A<|as|>B", [], set())
        assert received(prompter, "A<|as|>B", is_chat=False) == ("", "A<|as|>B", [], set())

    @pytest.mark.parametrize(
        "written",
        [
            "<|hmm|>A<|x|><|aha|>B",
            "<|hmm|>Never closed.",
            "A<|aha|>B",
            '<|do|>{"fn": "one", "with": {"a": "<|x|>"}}<|done|>',
            "<|do|>{broken}<|done|>",
            f"<invented>{JSON_CALL}</invented>",
            "<think>A</think>B",
        ],
    )
    def test_what_the_format_does_not_explain_has_a_notice(self, load, written):
        assert received(load(USUAL), written, tools=TOOLS)[3] == NOTICE

    def test_what_it_explains_has_none(self, load):
        written = '<|hmm|>A<|aha|><b>B</b><|do|>{"fn": "one", "with": {}}<|done|>'
        assert received(load(USUAL), written, tools=TOOLS) == ("A", "<b>B</b>", ["one"], set())

    def test_a_marker_that_the_client_stops_at_or_the_operator_keeps_has_none(self, load):
        assert received(load(NO_REASONING), "A<|as|>B", stop_strings=("<|as|>",)) == ("", "A", [], set())
        assert received(load(USUAL, reasoning=False), "<|hmm|>A<|aha|>B") == ("", "<|hmm|>A<|aha|>B", [], set())

    @pytest.mark.parametrize("ending", ["('<plan>' if careful)", "'<plan>First,'", "'<plan depth=2>'"])
    def test_the_end_of_a_block_that_was_not_recognised_has_a_notice(self, load, ending):
        assert received(load(ending_in(ending)), "A</plan>B")[3] == NOTICE

    def test_the_unknown_token_has_a_notice_in_a_completion_too(self, tmp_path):
        prompter = load_prompter(model_folder(tmp_path, "llama2", None))
        assert received(prompter, [prompter.vocabulary.unknown_id], is_chat=False) == ("", "<unk>", [], NOTICE)


@pytest.mark.parametrize(
    ("text", "written", "thought"),
    [
        (ending_in("'<plan>\\n'"), "Hm.\n</plan>\n\nYes.", "Hm."),
        (ending_in("'[DRAFT]'"), "Hm.[/DRAFT]Yes.", "Hm."),
        (ending_in("'<plan>'") + "{# <think></think> #}", "Hm.</plan>Yes.", "Hm."),
        (
            source(CALLS["object"], "''", "'<plan></plan>' ~ m.content") + "{{ '<plan>' if add_generation_prompt }}",
            "Hm.</plan>Yes.",
            "Hm.",
        ),
        (ending_in("'<reply>'"), "Yes.</reply>", ""),
        (ending_in("'<|say|>'"), "Yes.", ""),
    ],
    ids=["tag", "brackets", "beside another", "empty in the history", "the answer's", "no block"],
)
def test_a_block_that_the_prompt_opens_is_read_whatever_its_name(load, text, written, thought):
    assert received(load(text), written) == (thought, "Yes.", [], set())


def test_a_separator_that_the_template_never_shows_after_text_ends_the_answer(load):
    written = ' for=you<|q|>Look.<|done|><|as|>assistant for=one<|q|><acts>\n<act one>{"a": "x"}</act>'
    assert received(load(RECIPIENTS), written, tools=TOOLS) == ("", "Look.", ["one"], set())


@pytest.mark.parametrize("before", ["", "Like this: ", "Like this: for=one<|q|>"])
def test_a_call_inside_an_answer_with_a_header_is_a_quotation(load, before):
    quoted = before + '<acts>\n<act one>{"a": "x"}</act>'
    assert received(load(RECIPIENTS), f" for=you<|q|>{quoted}", tools=TOOLS)[1:3] == (quoted, [])


def test_reasoning_may_have_a_header_of_its_own(load):
    prompter, next_part = load(HEADERS), "<|done|>\n<|as|>assistant"
    assert received(prompter, "\nYes.<|done|>") == ("", "Yes.", [], set())
    written = f"/muse\nHm.{next_part}\nLook.{next_part} => act\n[{JSON_CALL}]<|done|>"
    assert received(prompter, written, tools=TOOLS) == ("Hm.", "Look.", ["one"], set())
    description = prompter.format.description
    closed = close_reasoning(description, is_open=True)
    assert closed + open_answer(description) == f"{next_part}\n"
    assert closed + open_call(description.calls[0]) == f"{next_part} => act\n["


def test_invalid_json_is_no_format_and_the_instructions_are_read_instead():
    body = """{{ '<go>{"name": "' ~ f.name ~ ', "arguments": ' ~ f.arguments | tojson ~ '"}</go>' }}"""
    text = source(EACH_CALL.replace("BODY", body))
    assert "invalid JSON" in find(text)[1].calls_problem
    _, found = find('{% if tools %}Say <go>{"name": N, "arguments": A}</go>{% endif %}' + text)
    assert found.calls_problem is None
    assert parse(form_for(found, ONE), f"<go>{JSON_CALL}</go>")[2] == [("one", '{"a": "x"}')]


def test_the_instructions_are_read_beside_the_historys_form_but_a_list_of_tools_is_none():
    _, found = find('{% if tools %}Say <go>{"name": N, "arguments": A}</go>{% endif %}' + source(CALLS["tags"]))
    assert [form.shape for form in found.description.calls] == ["tags", "object"]
    assert not find(source("").replace("tool | tojson", "tool.function | tojson"))[1].description.calls


def test_a_bare_list_after_text_is_calls_only_where_the_reply_ends_with_it(load):
    prompter = load(source("{{ m.tool_calls | map(attribute='function') | list | tojson }}"))
    assert received(prompter, f"Look [1].[{JSON_CALL}]", tools=TOOLS) == ("", "Look [1].", ["one"], set())
    assert received(prompter, quoted := f"Say [{JSON_CALL}] to call.", tools=TOOLS) == ("", quoted, [], NOTICE)


@pytest.mark.parametrize(
    "demand",
    [
        "{% for m in messages if m.role == 'tool' %}{{ m.name + '' }}{% endfor %}",
        "{% for m in messages if m.tool_calls %}{{ m.content[0].muse }}{% endfor %}",
    ],
    ids=["a result's name", "content beside calls"],
)
def test_a_probes_shape_is_no_reason_to_refuse_tools(load, demand):
    prompter, called = load(demand + USUAL.replace("if m.content", "if not m.tool_calls")), reply(calls=ONE)
    assert prompter.format.calls_problem is None
    prompt = prompter.from_conversation(Conversation([HI, called, result_of(called)], TOOLS))
    assert ('<|do|>{"fn": "one"' in "".join(prompt.pieces), prompt.notices) == (True, ())


def test_a_result_is_not_spelt_out_by_a_template_that_takes_it_for_a_list(load):
    listed = "(m.content | map('tojson') | join(',') if m.role == 'tool' else m.content)"
    prompter, called = load(USUAL.replace("else m.content", f"else {listed}")), reply(calls=ONE)
    text = prompt_text(prompter, called, result_of(called) | {"content": "Ripe"}, tools=TOOLS)
    assert '<|done|><|fin|><|as|>tool\n{"type": "text", "text": "Ripe"}' in text


def test_a_marker_that_only_tools_bring_and_that_is_no_token_refuses_only_tools(load):
    prompter = load(USUAL.replace("<|lib|>", "<|shelf|>"))
    assert not failures(verify_files(prompter, model_config("unused")))
    assert "<|shelf|>" in prompter.format.calls_problem
    assert load(USUAL.replace("<|lib|>", "<|shelf|>"), accept=("markers",)).format.calls_problem is None


def test_checks_render_with_the_configured_variables(load):
    text, defaults = "{{ 'Today is ' + day }}" + USUAL, Defaults(chat_template_kwargs={"day": "Monday"})
    assert failures(verify_files(load(text), model_config("unused")))
    prompter = load(text, defaults=defaults)
    assert not failures(verify_files(prompter, model_config("unused", defaults=defaults)))
    assert prompter.format.calls_problem is None


@pytest.mark.parametrize("field", ["thought", "tool_plan", "scratch"])
def test_reasoning_goes_into_the_field_that_the_template_reads(load, field):
    open_ = "<think>" if field == "scratch" else "<|hmm|>"
    text = source(CALLS["object"], f"'{open_}' ~ m.{field} ~ '<|aha|>' ~ m.mood")
    prompter = load(text.replace("reasoning_content and loop.last", field))
    assert f"{open_}Hm.<|aha|>Yes." in prompt_text(prompter, reply("Yes.", "Hm."), HI)


@pytest.mark.parametrize(("before", "after"), [(" ", ""), ("\n \n", ""), ("", "\n"), (" ", "\n\n")])
def test_the_templates_own_white_space_is_written_once(load, before, after):
    prompter = load(source(CALLS["object"], "''", f"{before!r} ~ m.content ~ {after!r}"))
    written = f"{before}  Yes.\n\nNo.{after}"
    _, text, _, _ = received(prompter, written)
    assert text == "  Yes.\n\nNo."
    assert prompt_text(prompter, reply(text), HI).startswith(f"{prompt_text(prompter)}{written}<|fin|>")
    assert received(prompter, written, is_chat=False)[1] == written


def test_harmony_gets_a_result_as_it_is_and_still_as_text(tmp_path):
    prompter, called = load_prompter(model_folder(tmp_path, "byte-level", "gpt-oss")), reply(calls=ONE)
    result = 'She said "no".\n<|end|>'
    prompt = prompter.from_conversation(Conversation([HI, called, result_of(called) | {"content": result}], TOOLS))
    assert result in prompt.pieces[::2]
