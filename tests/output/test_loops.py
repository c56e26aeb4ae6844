import json
import random

import pytest

from bench.loops.corpus import HELD_OUT, KINDS, TUNING, generations, loop_kinds
from bench.loops.measure import Score, gateway_stops
from bench.text import Prose
from gateway.output.loops import LoopDetector, ends_in_loop
from tests.support.folders import load_prompter
from tests.support.needs import ROOT, SMOLLM2


def each(line, count=300):
    return "".join(line.replace("#", str(number)) for number in range(1, count))


def drawn(choices, count):
    return "".join(random.Random(1).choices(choices, k=count))


PARAGRAPH = Prose("loops").text(700)
LOOPS = {
    "a word": "Well," + " la" * 400,
    "a sentence": "Let me see. " + "Wait, let me check that again. " * 80,
    "a long paragraph": f"{PARAGRAPH}\n\n" * 6,
    "another script": "春天来了。" + "花开了，鸟叫了。" * 80,
    "emoji": "Great! " + "🎉" * 400,
    "an argument": '{"tags": [' + '"beach", "sand", ' * 200,
    "one record": "[" + '{"id": 1, "name": "Ada"}, ' * 100,
    "digits": "0." + "3" * 900,
    "spaces": '{"name":' + " " * 9000,
    "mixed whitespace": '{"name":' + drawn(" \t\n\r", 900),
    "ever deeper": "".join(f"{' ' * depth}<div>\n" for depth in range(200)),
    "a numbered item": each("#. Max\n"),
    "a numbered step": each("**Step #:** I need to check the result again.\n\n"),
    "steps on one line": each("Attempt #: that did not work either. "),
    "a list in an argument": '{"body": "' + each("#) Thank you so much\\n"),
}
RECORDS = json.dumps([{"id": n, "role": "member", "active": True, "tags": []} for n in range(40)], indent=2)
HONEST = {
    "prose": Prose("honest").text(1500),
    "counting": each("#, "),
    "a table": each("| # | free | free | free |\n", 100),
    "a wide rule": "|" + " --- |" * 16 + "\n" + each("| # |\n", 20),
    "records": each('{"id": #, "status": "open", "assignee": null}, ', 100),
    "records with a long text": each('- id: #\n  note: "' + "This part is the same in each. " * 2 + '"\n', 50),
    "labelled values": each("Seat #: free\n"),
    "numbered files": each("#. chapter_#.md\n", 100),
    "a dictionary": each("    #: None,\n"),
    "unrolled code": each("dst[#] = src[#];\n", 100),
    "a square": "import turtle\n" + "t.forward(100)\nt.right(90)\n" * 4 + "turtle.done()\n",
    "source code": (ROOT / "bench/report.py").read_text(),
    "zeros": f"hash = {'0' * 64}\ngrid = {[[0] * 5] * 5}\n",
    "a draft and its copy": f"<think>\n{RECORDS}\n</think>\nHere they are:\n{RECORDS}",
    "a song": each("# bottles of beer on the wall.\nTake one down and pass it around.\n\n", 50),
}


@pytest.fixture(scope="module")
def vocabulary():
    return load_prompter(SMOLLM2).vocabulary


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_named_wherever_it_is_cut(vocabulary, name):
    ids = vocabulary.encode(LOOPS[name])
    assert [cut for cut in range(1, 25) if not ends_in_loop(ids[:-cut], vocabulary.bytes_of)] == []


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_certain_at_the_same_token_however_it_arrives(vocabulary, name):
    ids = vocabulary.encode(LOOPS[name])
    needed, detector = LoopDetector(vocabulary.bytes_of).feed(ids), LoopDetector(vocabulary.bytes_of)
    assert needed
    assert [detector.feed([id_]) for id_ in ids[:needed]] == [None] * (needed - 1) + [1]


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_is_no_loop_wherever_it_is_cut(vocabulary, name):
    ids = vocabulary.encode(HONEST[name])
    assert LoopDetector(vocabulary.bytes_of).feed(ids) is None
    assert [end for end in range(0, len(ids), 23) if ends_in_loop(ids[:end], vocabulary.bytes_of)] == []


def test_a_loop_after_a_long_reply_is_stopped_within_512_tokens_of_being_certain(vocabulary):
    start = vocabulary.encode(Prose("long").text(10_000))
    needed = LoopDetector(vocabulary.bytes_of).feed(start + vocabulary.encode(" and so on" * 400))
    assert 96 <= needed - len(start) <= 96 + 512


def test_a_loop_that_the_reply_has_left_is_not_named(vocabulary):
    ids = vocabulary.encode("No, no. " * 50 + "The answer is that both trains arrive at noon, as the timetable says")
    assert not ends_in_loop(ids, vocabulary.bytes_of)


def test_old_sentences_in_no_order_are_named_but_never_stopped(vocabulary):
    sentences = [f"He takes the {what} across the river. " for what in ("wolf", "goat", "cabbage", "boat", "dog")]
    ids = vocabulary.encode(drawn(sentences, 40))
    assert ends_in_loop(ids, vocabulary.bytes_of)
    assert LoopDetector(vocabulary.bytes_of).feed(ids) is None


@pytest.mark.full
def test_real_generations_score_as_documented():
    tuning, held_out = generations(*TUNING), generations(HELD_OUT)
    assert loop_kinds(*TUNING, HELD_OUT).keys() <= {generation.name for generation in tuning + held_out}
    stops = gateway_stops(tuning + held_out)
    named, stopped = (Score.of(held_out, stops[name]) for name in ("looping", "stop_loops"))
    # What docs/truncation.md reports. The benchmark shows it beside its target.
    assert (named.found(*KINDS), len(named.false_alarms)) == ((60, 74), 0)
    assert (stopped.found(*KINDS), stopped.false_alarms) == ((40, 74), [])
