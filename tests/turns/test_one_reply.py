"""A reply that takes several generations does not drift from itself."""

import pytest

from tests.support.process import stream_events
from tests.support.scripted import Script
from tests.turns.talk import TOOLS, Talk, oddly_split

SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
THOUGHT = "<think>\nThe files are here.\n</think>\n\n"
CASES = {
    "a schema after reasoning": ({"response_format": SCHEMA}, [THOUGHT + "Prose", '{"a":1}']),
    "a cap": ({"max_reasoning_tokens": 6}, [THOUGHT, "Yes."]),
    "a forced call": ({"tools": TOOLS[1:], "tool_choice": "required"}, [THOUGHT + "Prose", '{"path":"a"}', ""]),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_its_ids_are_what_the_model_saw_and_each_sampled_one_has_a_logprob(qwen, case, stream):
    parameters, texts = CASES[case]
    replies = [oddly_split(qwen.engine, text) for text in texts]
    rest = iter(replies)
    qwen.engine.script = lambda _: Script(next(rest))
    talk = Talk(qwen.gateway, f"{case} {stream}", stream=stream)
    talk.ask(logprobs=True, **parameters)
    assert talk.seen == qwen.engine.requests[-1]["prompt"] + replies[-1] + [qwen.engine.end_id]
    assert talk.ids[:6] == replies[0][:6]

    choices = [chunk["choices"][0] for chunk in stream_events(talk.response)[:-1]] if stream else [talk.choice]
    logprobs = [value for choice in choices for value in choice.get("token_logprobs", ())]
    inserted = {at for choice in choices for run in choice.get("inserted_tokens", ()) for at in range(*run)}
    assert logprobs == [None if at in inserted else -0.5 for at in range(len(talk.ids))]
    assert bool(inserted) == (case != "a schema after reasoning")


def test_a_forced_call_extends_into_the_next_turn(qwen):
    parameters, texts = CASES["a forced call"]
    rest = (oddly_split(qwen.engine, text) for text in [*texts, "Done."])
    qwen.engine.script = lambda _: Script(next(rest))
    talk = Talk(qwen.gateway, "Forced", tools=parameters["tools"])
    talk.ask(**parameters)
    talk.answer().ask()
    assert (talk.extends, talk.turns) == (True, "1/1")


@pytest.mark.parametrize(("path", "logprobs"), [("/v1/chat/completions", True), ("/v1/completions", 0)])
def test_a_plain_reply_has_one_logprob_for_each_id(qwen, path, logprobs):
    qwen.engine.say(THOUGHT + "Yes.")
    prompt = {} if logprobs else {"prompt": "Hi"}
    choice = qwen.gateway.post(path, logprobs=logprobs, return_token_ids=True, **prompt).json()["choices"][0]
    assert (choice["token_logprobs"], choice["inserted_tokens"]) == ([-0.5] * len(choice["token_ids"]), [])
