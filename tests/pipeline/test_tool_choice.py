"""`tool_choice` keeps the model from tools without taking them out of its prompt."""

import pytest

from tests.formats.families import CALLS, find, source
from tests.pipeline.scripts import HERMES, JSON, NOTE, PLUMS, STRICT, THOUGHT, TICK, behave, generations
from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model, user
from tests.support.replies import in_both_modes, notices_of, tool
from tests.support.scripted import Script, ScriptedEngine

MODEL = "Qwen3-0.6B"
BURN = tool("burn", text={"type": "string"})
TOOLS = [BURN, NOTE, TICK]
FORBIDDEN = HERMES.replace("note", "burn")


def allowing(*tools, mode="auto"):
    named = [{"type": "function", "function": {"name": each["function"]["name"]}} for each in tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}


@pytest.mark.parametrize(
    ("model", "opener"), [("Qwen3-Coder", "<tool_call>"), (MODEL, "<tool_call>"), ("keyed", "<|do|>")]
)
def test_none_keeps_the_prompt_and_forbids_the_token_that_opens_a_call(gateway, engines, model, opener):
    (engine := engines[model]).say("No.")
    body = {"model": model, "messages": user("Hi"), "tools": TOOLS}
    for choice in ("auto", allowing(NOTE), "none"):
        assert gateway.post(tool_choice=choice, logit_bias={"5": 1}, **body).status_code == 200
    auto, allowed, none = engine.requests
    assert auto["prompt"] == allowed["prompt"] == none["prompt"]
    assert auto["logit_bias"] == allowed["logit_bias"] == {"5": 1}
    assert none["logit_bias"] == {"5": 1, str(engine.tokenizer.token_to_id(opener)): -100}
    counted = gateway.post("/tokenize", tool_choice="none", **body)
    assert counted.json()["tokens"] == none["prompt"]


def test_none_keeps_the_tools_through_messages_and_responses(gateway, engines):
    (engine := engines[MODEL]).say(HERMES)
    function = NOTE["function"]
    anthropic = {"tools": [{"name": "note", "input_schema": function["parameters"]}], "tool_choice": {"type": "none"}}
    bodies = {
        "/v1/messages": {"messages": user("Hi"), "max_tokens": 99, **anthropic},
        "/v1/responses": {"input": "Hi", "tools": [{"type": "function"} | function], "tool_choice": "none"},
    }
    for path, body in bodies.items():
        reply = gateway.http.post(path, json={"model": MODEL, **body}).json()
        assert [each["type"] for each in reply.get("content") or reply["output"]] in (["text"], ["message"])
        assert '"note"' in engine.last_prompt and engine.requests[-1]["logit_bias"]


def test_tools_are_hidden_where_a_call_opens_as_an_answer_does(gateway, engines):
    engines["gpt-oss"].say("<|channel|>final<|message|>No.")
    gateway.post(model="gpt-oss", tools=TOOLS, tool_choice="none")
    assert "burn" not in engines["gpt-oss"].last_prompt and not engines["gpt-oss"].requests[-1].get("logit_bias")


def test_a_call_that_may_open_with_text_has_no_token_to_forbid():
    assert find(source(CALLS["json"]))[1].syntax.call_openers == {"<|plan|>"}
    assert not find(source(CALLS["object"].replace("<|do|>", "<do>")))[1].syntax.call_openers


@pytest.mark.full
@pytest.mark.parametrize("has_metrics", [True, False])
def test_tools_are_hidden_from_a_vllm_that_decodes_speculatively(tmp_path, has_metrics):
    folder = str(model_folder(tmp_path, "qwen3", MODEL))
    refusal = b"The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
    with ScriptedEngine(folder) as engine:
        engine.metrics_page = "vllm:spec_decode_num_drafts_total 0\n" * has_metrics
        engine.script = lambda body: Script(status=400, raw=[refusal]) if body.get("logit_bias") else Script()
        with Gateway(tmp_path / "gateway", one_model(engine.backend(), model=folder)) as gateway:
            statuses = [gateway.post(tools=TOOLS, tool_choice="none").status_code for _ in range(2)]
    assert statuses == [200 if has_metrics else 400, 200] and "burn" not in engine.last_prompt


def test_an_allowed_call_is_the_models_own(gateway, engines):
    engines[MODEL].say(THOUGHT + HERMES.replace("3", '"many"'))
    response = gateway.post(model=MODEL, tools=TOOLS, tool_choice=allowing(NOTE, TICK))
    assert "many" in response.json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert (notices_of(response), len(engines[MODEL].requests)) == ("", 1)


@pytest.mark.parametrize("before", ["", THOUGHT, f"{THOUGHT}Well.\n"])
@pytest.mark.parametrize("allowed", [[NOTE], [TICK, NOTE]])
def test_a_forbidden_call_is_taken_back_and_an_allowed_one_written(gateway, engines, before, allowed):
    behave(engine := engines[MODEL], {"assistant\n": before + FORBIDDEN})
    body = {"model": MODEL, "tools": TOOLS, "tool_choice": allowing(*allowed)}
    reply = in_both_modes(gateway, **body)
    assert (reply["calls"], reply["finish"]) == ([["note", PLUMS]], "tool_calls")
    assert reply["text"] == ("Well." if "Well" in before else "")
    assert generations(engine)[-1] == (before + HERMES.replace(": {", ":{"), False)
    assert notices_of(gateway.post(**body)) == "call_regenerated"


def test_a_forbidden_call_after_an_allowed_one_ends_the_reply(gateway, engines):
    (engine := engines["keyed"]).say(f'<|do|>[{{"note": {PLUMS}}}, {{"burn": {{}}}}]<|done|>')
    body = {"model": "keyed", "tools": [BURN, STRICT], "tool_choice": allowing(NOTE)}
    assert in_both_modes(gateway, **body)["calls"] == [["note", PLUMS]]
    response = gateway.post(return_token_ids=True, **body)
    written = engine.tokenizer.decode(response.json()["choices"][0]["token_ids"], skip_special_tokens=False)
    assert (written, notices_of(response)) == (f'<|do|>[{{"note": {PLUMS}}}]<|done|>', "call_regenerated")


def test_a_forbidden_call_gives_way_to_the_answer_that_has_a_schema(gateway, engines):
    behave(engines[MODEL], {"assistant\n": THOUGHT + FORBIDDEN})
    reply = in_both_modes(gateway, model=MODEL, tools=TOOLS, tool_choice=allowing(NOTE), **JSON)
    assert (reply["calls"], reply["text"]) == ([], '{"n": 3}')


def test_a_required_call_is_of_an_allowed_tool_while_all_are_shown(gateway, engines):
    behave(engine := engines[MODEL], {"assistant\n": THOUGHT + FORBIDDEN})
    reply = in_both_modes(gateway, model=MODEL, tools=TOOLS, tool_choice=allowing(NOTE, TICK, mode="required"))
    assert reply["calls"] == [["note", PLUMS]] and "burn" in engine.last_prompt.partition("assistant\n")[0]
