"""A cut reply that is sent back to be continued gives the uncut reply."""

import pytest

from tests.support.scripted import Script
from tests.turns.talk import Talk, oddly_split

REPLIES = ["Dear 🦜,\n\nIt is  so.\n", "<think>\nHm, 東.\n\n</think>\n\nYes.", " \nA", "<think>\n\n</think>\n\nNo."]


def _writing(engine, prompt, ids):
    """A model that goes on with `ids` only from its very own tokens."""

    def script(body):
        done = body["prompt"][len(prompt) :]
        return Script(ids[len(done) :] if body["prompt"] == prompt + ids[: len(done)] else "Another reply.")

    engine.script = script


def _uncut(qwen, text, opening):
    ids = oddly_split(qwen.engine, text)
    qwen.engine.say(ids)
    whole = Talk(qwen.gateway, opening)
    message = whole.ask()
    _writing(qwen.engine, whole.prompt, ids)
    return message, whole.seen, len(ids)


@pytest.mark.parametrize("text", REPLIES)
def test_wherever_the_cut_fell(qwen, text):
    uncut, seen, length = _uncut(qwen, text, text)
    for cut in range(1, length + 1):
        talk = Talk(qwen.gateway, text, stream=bool(cut % 2))
        talk.ask(max_tokens=cut)
        talk.go_on()
        assert (talk.messages[-1], talk.seen) == (uncut, seen), cut


@pytest.mark.parametrize("text", REPLIES)
def test_one_token_at_a_time_and_then_in_a_history(qwen, text):
    uncut, seen, _ = _uncut(qwen, text, f"Slowly {text}")
    talk = Talk(qwen.gateway, f"Slowly {text}", cache_salt="apart from the uncut reply")
    talk.ask(max_tokens=1)
    while talk.choice["finish_reason"] == "length":
        talk.go_on(max_tokens=1)
    assert (talk.messages[-1], talk.seen) == (uncut, seen)
    talk.answer().ask()
    assert talk.extends or talk.turns == "0/1; reasoning_stripped"


def test_an_edited_beginning_is_the_clients_own(qwen):
    qwen.engine.say(oddly_split(qwen.engine, "Dear Sam, hello"))
    talk = Talk(qwen.gateway, "Edit it")
    talk.ask(max_tokens=8)["content"] = "Dear Kim"
    talk.go_on()
    assert qwen.engine.last_prompt.endswith("Dear Kim")
    assert talk.prompt[-len(ids := qwen.engine.encode("Dear Kim")) :] == ids
