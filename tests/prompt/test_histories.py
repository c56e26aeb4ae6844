"""The rule by which a history is shaped, on seeded conversations of agents and on every shape of format.

Each template is its own judge: what it does with the history without its late instructions, it must still do with them.
"""

import json
import re
from itertools import pairwise
from random import Random

import pytest

from gateway.formats.probe import switch_for
from gateway.types.conversation import Conversation, is_instruction, tool_call
from tests.formats.families import CALLS
from tests.prompt.shapes import HABITS, STAND_INS, invented, public
from tests.support import needs
from tests.support.folders import PUBLIC, load_prompter, model_folder
from tests.support.process import user
from tests.support.replies import tool

NOTE = tool("note", text={"type": "string"})
WORD, THOUGHT = re.compile(r"w\d+w"), re.compile(r"t\d+t")


def history(seed):
    """Questions, each with some rounds of calls, and reminders anywhere. Texts are w-words, and thoughts t-words."""
    random, numbers, messages = Random(seed), iter(range(999)), []

    def add(role, **fields):
        thought = {"reasoning_content": f"t{next(numbers)}t"} if role == "assistant" and random.random() < 0.8 else {}
        messages.append({"role": role, "content": f"w{next(numbers)}w"} | thought | fields)

    def remind(chance):
        while random.random() < chance:
            add(random.choice(["system", "system", "developer"]))

    if random.random() < 0.7:
        add("system")
    for question in range(random.randint(1, 2)):
        if question:
            add("assistant")
            remind(0.25)
        add("user")
        remind(0.25)
        for _ in range(random.randint(0, 3)):
            ids = [f"call{next(numbers):05}" for _ in range(random.choice([1, 1, 2, 3]))]
            add("assistant", content="", tool_calls=[tool_call(id_, "note", {"text": "plums"}) for id_ in ids])
            for id_ in ids:
                add("tool", tool_call_id=id_)
            remind(0.5)
    return messages


def shuffled(messages, seed):
    """Each turn's results in another order."""
    random, mixed, start = Random(seed), [], 0
    for message in messages:
        mixed.insert(random.randint(start, len(mixed)) if message["role"] == "tool" else len(mixed), message)
        start = start if message["role"] == "tool" else len(mixed)
    return mixed


def assert_rule_holds(prompter, seeds, name=""):
    tools = [NOTE] if prompter.format.description.calls else None
    for seed in seeds:
        variables = switch_for(prompter.template, reasoning=True) | {"preserve_thinking": seed % 3 == 0}

        def prompt(messages, variables=variables):
            made = prompter.from_conversation(Conversation(messages, tools, variables))
            return "".join(made.pieces), made.notices

        def by_template(messages, variables=variables):
            return prompter.template.attempt(Conversation(messages, tools, variables)) or ""

        whole = history(seed)
        steps = [whole[:at] for at, m in enumerate([*whole, {"role": "assistant"}]) if m["role"] == "assistant"]
        plain = [step[:1] + [m for m in step[1:] if not is_instruction(m)] for step in steps]
        prompts, references = list(map(prompt, steps)), list(map(by_template, plain))
        assert prompt(shuffled(whole, seed)) == prompts[-1], (name, seed)
        for step, (text, notices), reference in zip(steps, prompts, references, strict=True):
            first, *sent = WORD.findall(json.dumps(step))
            assert first in text and [word for word in WORD.findall(text) if word != first] == sent, (name, seed)
            assert set(THOUGHT.findall(reference)) <= set(THOUGHT.findall(text)), (name, seed)
            question = max(at for at, m in enumerate(step) if m["role"] == "user")
            if set(THOUGHT.findall(json.dumps(step[question:]))) - set(THOUGHT.findall(text)):
                assert "content_dropped" in notices, (name, seed)
        for ((short, _), (long, _)), (before, after) in zip(pairwise(prompts), pairwise(references), strict=True):
            if before and after.startswith(before):
                assert long.startswith(short), (name, seed)
            elif WORD.search(before) and after.startswith(up_to_last_word(before)):
                assert long.startswith(up_to_last_word(short)), (name, seed)


def up_to_last_word(text):
    return text[: list(WORD.finditer(text))[-1].end()]


@pytest.mark.parametrize(("shape", "habit"), list(zip(CALLS, [*HABITS] * 2, strict=True)))
def test_the_rule_holds_on_invented_families(tmp_path, shape, habit):
    assert_rule_holds(invented(tmp_path, shape, habit), range(20))


@pytest.mark.parametrize("name", STAND_INS.values())
def test_the_rule_holds_on_the_stand_ins(tmp_path, name):
    assert_rule_holds(load_prompter(model_folder(tmp_path, "byte-level", name)), range(20))


@pytest.mark.full
@pytest.mark.parametrize("group", ["templates", "templates-2"])
def test_the_rule_holds_on_public_templates(tmp_path, group):
    folder = needs.shared(f"data/{group}")
    for name, entry in json.loads((folder / "manifest.json").read_text("utf-8")).items():
        prompter = public(tmp_path, folder, name, entry)
        if prompter.template.attempt(Conversation([{"role": "user", "content": "Hi"}])):  # else it needs variables
            assert_rule_holds(prompter, range(12), name)


NO_RESULT, MERGED = "[This call has no result.]", ("messages_merged",)


def called(*ids, **fields):
    return {"role": "assistant", "content": "", "tool_calls": [tool_call(id_, "note", {}) for id_ in ids], **fields}


def result(id_, text):
    return {"role": "tool", "content": text, "tool_call_id": id_}


def shown(prompter, *messages):
    prompt = prompter.from_conversation(Conversation([{"role": "user", "content": "Hi"}, *messages], [NOTE]))
    return "".join(prompt.pieces), prompt.notices


@pytest.mark.parametrize(
    ("messages", "expected", "notices"),
    [
        ([called("a", "b"), result("b", "B"), result("a", "A")], ["A", "B"], ()),
        ([called("a"), called("b"), result("b", "B"), result("a", "A")], ["A", "B"], MERGED),
        ([called("a"), *user("And?"), called("b"), result("a", "A"), result("b", "B")], ["A", "B"], MERGED),
        ([called("a", "b"), result("a", "A"), result("a", "Again")], ["A", NO_RESULT, "Again"], MERGED),
        ([called("a"), result("a", "A"), called("a"), result("a", "B")], ["A", "B"], ()),
        ([called("a", "b"), result("x", "A"), result("y", "B")], ["A", "B"], ()),
        ([called("a", "b", "a"), result("a", "A"), result("a", "C"), result("b", "B")], ["A", "B", "C"], ()),
        ([called("a", "b"), result("x", "X"), result("a", "A"), result("b", "B")], ["A", "B", "X"], ()),
        ([called("a", "b"), result("b", "B")], [NO_RESULT, "B"], MERGED),
        ([called("a", "b"), result("a", "A")], ["A"], ()),
    ],
)
def test_a_result_stands_in_the_place_of_its_call(prompter_for, messages, expected, notices):
    text, given = shown(prompter_for("Qwen3-Coder", "qwen3"), *messages)
    assert (re.findall(r"<tool_response>\n(.*)\n", text), given) == (expected, notices)


def test_a_reminder_does_not_part_results(prompter_for):
    messages = [called("a", "b"), result("b", "B"), {"role": "system", "content": "Hurry."}, result("a", "A")]
    text, notices = shown(prompter_for("Qwen3-Coder", "qwen3"), *messages)
    assert re.search(r"\nA\n</tool_response>\s*<tool_response>\nB\n.*system\nHurry", text, re.DOTALL)
    assert notices == ("messages_merged",)


@pytest.mark.parametrize(
    ("habit", "expected", "notices"),
    [("shows", "A<|fin|><|as|>system\nHurry.", ()), ("refuses", "tool\nA\n\nHurry.<|fin|>", ("messages_merged",))],
)
def test_a_reminder_is_changed_only_where_it_must_be_and_that_is_said(tmp_path, habit, expected, notices):
    messages = [called("a", reasoning_content="Look."), result("a", "A"), {"role": "system", "content": "Hurry."}]
    text, given = shown(invented(tmp_path, "object", habit), *messages)
    assert expected in text and "Look." in text and given == notices


@pytest.mark.parametrize(
    ("template", "notices"),
    [
        ("Qwen3-0.6B", ()),
        ("Mistral-Nemo", ("content_dropped",)),
        pytest.param(PUBLIC + "Qwen3.5", (), marks=pytest.mark.full),
    ],
)
def test_earlier_reasoning_goes_in_silence_only_by_the_rule_of_a_template_that_has_a_place_for_it(
    prompter_for, template, notices
):
    answer = {"role": "assistant", "content": "Hello.", "reasoning_content": "Greet."}
    text, given = shown(prompter_for(template, "byte-level"), answer, {"role": "user", "content": "And?"})
    assert "Greet." not in text and given == notices
