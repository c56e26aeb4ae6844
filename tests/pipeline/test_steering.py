"""Replies of several generations, together with the other things that a request may ask."""

import json

import pytest

from gateway.prompt.load import load_tokenizer
from gateway.types.prompt import Prompt
from tests.pipeline.scripts import HERMES, JSON, NOTE, PLUMS, THOUGHT, TICK, behave
from tests.support.folders import model_config, model_folder
from tests.support.process import user
from tests.support.replies import in_both_modes

MODEL = "Qwen3-0.6B"


def test_each_choice_is_steered_and_the_prompt_counts_once(gateway, engines):
    behave(engines[MODEL], {"assistant\n": f"{THOUGHT}Three."})
    one, three = (gateway.post(model=MODEL, n=n, **JSON).json() for n in (1, 3))
    assert [choice["message"] for choice in three["choices"]] == [one["choices"][0]["message"]] * 3
    assert three["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert three["usage"]["completion_tokens"] == 3 * one["usage"]["completion_tokens"]


def test_a_stop_string_holds_for_the_answer_alone(gateway, engines):
    behave(engines[MODEL], {"assistant\n": THOUGHT, "</think>\n\n": "Three, Count me out."})
    budget = len(engines[MODEL].encode("<think>\nCount them"))
    reply = in_both_modes(gateway, model=MODEL, max_reasoning_tokens=budget, stop=["Count"])
    assert (reply["reasoning"], reply["text"], reply["finish"]) == ("Count them", "Three, ", "stop")


def test_calls_on_both_sides_of_a_budget_keep_their_own_numbers(gateway, engines):
    behave(engines[MODEL], {"assistant\n": f"{HERMES}\n<think>\n" + " Hello" * 50, "</think>\n\n": HERMES})
    reply = in_both_modes(gateway, model=MODEL, tools=[NOTE], max_reasoning_tokens=5)
    assert (reply["calls"], reply["finish"]) == ([["note", PLUMS]] * 2, "tool_calls")


def test_one_budget_covers_reasoning_before_and_after_a_forced_call(gateway, engines):
    behave(engines[MODEL], {"assistant\n": THOUGHT + HERMES, "</tool_call>": "<think>\n" + " Hello" * 50})
    reply = in_both_modes(gateway, model=MODEL, tools=[NOTE, TICK], tool_choice="required", max_reasoning_tokens=20)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 20


def test_a_budget_holds_for_reasoning_that_the_client_began(gateway, engines):
    behave(engines["Qwen3.5"], {"So far": " Hello" * 50, "</think>\n\n": "Three."})
    messages = [*user("Hi"), {"role": "assistant", "content": "", "reasoning_content": "So far"}]
    body = {"messages": messages, "continue_final_message": True, "max_reasoning_tokens": 2}
    reply = in_both_modes(gateway, model="Qwen3.5", **body)
    assert (reply["reasoning"], reply["text"]) == (" Hello Hello", "Three.")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_messages_give_reasoning_and_then_the_forced_call(gateway, engines, stream):
    behave(engines[MODEL], {"assistant\n": f"{THOUGHT}No."})
    function, body = NOTE["function"], {"model": MODEL, "stream": stream}
    response = gateway.http.post(
        "/v1/responses",
        json=body | {"input": "Hi", "tools": [{"type": "function"} | function], "tool_choice": "required"},
    )
    last = json.loads(response.text.rpartition("data: ")[2])
    reasoning, call = last.get("response", last)["output"]
    assert (reasoning["content"][0]["text"], call["arguments"]) == ("Count them.", PLUMS)

    tools = [{"name": "note", "input_schema": function["parameters"]}]
    body |= {"messages": user("Hi"), "max_tokens": 200, "tools": tools, "tool_choice": {"type": "any"}}
    response = gateway.http.post("/v1/messages", json=body)
    if stream:
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]
        arguments = json.loads("".join(each.get("delta", {}).get("partial_json", "") for each in events))
    else:
        arguments = response.json()["content"][-1]["input"]
    assert arguments == json.loads(PLUMS)


def test_sentencepiece_adds_no_space_to_what_the_gateway_writes(tmp_path):
    prompter = load_tokenizer(model_config(model_folder(tmp_path, "llama2", MODEL)), serving=False)
    for text in ("", "a", " {", "  b", "\n"):
        assert prompter.vocabulary.decode(prompter.continued(Prompt([1]), [], [text]).ids[1:]) == text
