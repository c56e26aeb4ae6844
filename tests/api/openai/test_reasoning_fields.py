"""The names under which clients get reasoning, bound it, hide it and send it back."""

import pytest

from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model, stream_events, user
from tests.support.replies import in_both_modes, notices_of, tool
from tests.support.scripted import Script, ScriptedEngine

THOUGHT = 'Is it "?" or süß?'
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
RESPONSES, TOOLS = "/v1/responses", [tool("look")]
ASKED = {"include": ["reasoning.encrypted_content"]}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = str(model_folder(tmp_path_factory.mktemp("qwen"), "qwen3", "Qwen3-0.6B"))
    with (
        ScriptedEngine(folder) as engine,
        Gateway(tmp_path_factory.mktemp("gateway"), one_model(engine.backend(), model=folder)) as gateway,
    ):
        yield gateway, engine


@pytest.fixture
def gateway(pair):
    return pair[0]


@pytest.fixture
def engine(pair):
    pair[1].say(f"<think>\n{THOUGHT}\n</think>\n\nRipe.")
    return pair[1]


def after(message):
    return [*user("Hi"), message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "3"}]


def test_reasoning_has_both_names(gateway, engine):
    engine.script.delay = 0.005  # so that tokens come singly
    deltas = [chunk["choices"][0]["delta"] for chunk in stream_events(gateway.post(stream=True))[:-1]]
    message = gateway.post().json()["choices"][0]["message"]
    assert all(each.get("reasoning") == each.get("reasoning_content") for each in (*deltas, message))
    assert "".join(delta.get("reasoning", "") for delta in deltas) == message["reasoning"] == THOUGHT
    assert not notices_of(gateway.post(messages=[*user("Hi"), message], continue_final_message=True)).count("ignored")


def test_thinking_token_budget_is_max_reasoning_tokens(gateway, engine):
    def think_on(body):
        is_closed = "</think>" in engine.tokenizer.decode(body["prompt"], skip_special_tokens=False)
        return Script("Done. Truly." if is_closed else "<think>\n" + "hm " * 30 + "\n</think>\n\nLate.")

    engine.script = think_on
    capped = in_both_modes(gateway, thinking_token_budget=5)
    assert capped == in_both_modes(gateway, max_reasoning_tokens=5) and capped["text"] == "Done. Truly."
    assert in_both_modes(gateway, thinking_token_budget=-1)["text"] == "Late."
    assert "parameter_ignored" in notices_of(gateway.post(thinking_token_budget=5, max_reasoning_tokens=6))
    assert gateway.post(thinking_token_budget=5, stop=" Tru").json()["choices"][0]["stop_reason"] == " Tru"


def test_hidden_reasoning_is_counted_and_the_model_still_has_it(gateway, engine):
    shown, hidden = in_both_modes(gateway), in_both_modes(gateway, include_reasoning=False)
    assert hidden == shown | {"reasoning": ""}
    for stream in (False, True):
        body = gateway.post(RESPONSES, input="Hi", include_reasoning=False, store=False, stream=stream).text
        assert "Ripe." in body and '"reasoning_text"' not in body and "encrypted_content" not in body

    engine.say(f"<think>\n{THOUGHT}\n</think>\n\n{CALL}")
    message = gateway.post(tools=TOOLS, include_reasoning=False).json()["choices"][0]["message"]
    assert gateway.post(tools=TOOLS, messages=after(message)).headers["x-gateway-turns"] == "1/1"
    assert THOUGHT in engine.last_prompt


@pytest.mark.parametrize(("stray", "turns"), [("", "1/1"), ("<|im_start|>", "0/1")])
def test_a_turn_is_kept_unless_a_token_of_it_was_skipped(gateway, engine, stray, turns):
    engine.say(f"<think>\n{THOUGHT}\n</think>\n\nSo{stray}{len(stray)}\n{CALL}")
    message = gateway.post(tools=TOOLS, skip_special_tokens=True).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"].strip()) == (THOUGHT, f"So{len(stray)}")
    assert gateway.post(tools=TOOLS, messages=after(message)).headers["x-gateway-turns"].startswith(turns)
    assert f"So{len(stray)}" in engine.last_prompt


@pytest.mark.parametrize("fields", [{"store": False}, ASKED])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("exact_turns", [False, True])
def test_encrypted_content_carries_the_thought(gateway, engine, fields, stream, exact_turns):
    engine.say(f"<think>\n{THOUGHT}\n</think>\n\n{CALL}")
    fields = fields | {"tools": TOOLS, "exact_turns": exact_turns}
    response = gateway.post(RESPONSES, input="Hi", stream=stream, **fields)
    if stream:
        thought, call = (e["item"] for e in stream_events(response) if e["type"] == "response.output_item.done")
    else:
        thought, call = response.json()["output"]
    carried = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "3"}
    for item in (thought, carried):
        response = gateway.post(RESPONSES, input=[*user("Hi"), item, call, result], **fields)
        assert THOUGHT in engine.last_prompt and not notices_of(response)
        assert (response.headers["x-gateway-turns"] == "1/1") == exact_turns


def test_a_stored_response_has_no_encrypted_content_unasked(gateway, engine):
    assert "encrypted_content" not in gateway.post(RESPONSES, input="Hi").json()["output"][0]


@pytest.mark.parametrize("foreign", ["gAAAAABo", "text1./w==", "text1.é"])
def test_another_servers_encrypted_content_is_left_out_with_a_notice(gateway, engine, foreign):
    item = {"type": "reasoning", "summary": [], "encrypted_content": foreign}
    items = [*user("Hi"), item, {"role": "assistant", "content": "So."}, *user("Go on")]
    assert notices_of(gateway.post(RESPONSES, input=items)) == "content_dropped"
