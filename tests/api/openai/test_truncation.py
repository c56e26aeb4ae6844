import openai
import pydantic
import pytest

from tests.support.process import user
from tests.support.replies import error_of, in_both_modes, tool

PROMPT_TOKENS = 31  # of "Hi"


@pytest.mark.parametrize(
    ("body", "cause", "limit", "clamped"),
    [
        ({"max_tokens": 3}, "request_limit", 3, False),
        ({"max_tokens": 9, "max_completion_tokens": 3}, "request_limit", 3, False),
        ({}, "context_window", 2048 - PROMPT_TOKENS, False),
        ({"max_tokens": 32_000}, "context_window", 2048 - PROMPT_TOKENS, True),
        ({"model": "capped/é"}, "configured_limit", 5, False),
        ({"model": "capped/é", "max_tokens": 6}, "configured_limit", 5, True),
    ],
)
def test_every_cut_names_its_cause_and_is_counted(gateway, engine, body, cause, limit, clamped):
    engine.say(" la", ends=False)
    labels = {"model": body.get("model", "chat"), "cause": cause, "cut": "text"}
    before = gateway.metric("gateway_truncations_total", **labels)
    reply = in_both_modes(gateway, **body)
    expected = {"cause": cause, "cut": "text", "limit": limit} | ({"looping": True} if limit > 100 else {})
    expected |= {"setting": "models.capped/é.max_output_tokens"} if "model" in body else {}
    assert (reply["finish"], reply["truncation"]) == ("length", expected)
    assert reply["usage"]["completion_tokens"] == engine.requests[-1]["max_tokens"] == limit
    assert gateway.metric("gateway_truncations_total", **labels) == before + 2
    assert (gateway.post(**body).headers.get("x-gateway-notice") == "max_tokens_clamped") == clamped


def test_an_end_token_on_the_last_allowed_place_is_no_cut(gateway, engine):
    engine.say("One two")
    assert in_both_modes(gateway, max_tokens=3)["finish"] == "stop"


def test_a_prompt_that_does_not_fit_is_refused_with_both_counts(gateway, engine):
    messages = [*user("code is 7319"), {"role": "assistant", "content": "word " * 3000}, *user("Which code?")]
    count = gateway.post("/tokenize", messages=messages).json()["count"]
    error = error_of(gateway.post(messages=messages))
    assert error["code"] == "context_length_exceeded"
    assert "2048" in error["message"] and str(count) in error["message"]
    assert not engine.requests


def test_cut_json_is_reported_and_never_closed(gateway, engine):
    class Fruits(pydantic.BaseModel):
        names: list[str]

    engine.say('{"names": ["apple", "pear", "plum"]}')
    with pytest.raises(openai.LengthFinishReasonError) as caught:
        gateway.client.chat.completions.parse(model="chat", messages=user("Hi"), response_format=Fruits, max_tokens=6)
    completion = caught.value.completion
    assert completion.choices[0].truncation == {"cause": "request_limit", "cut": "json", "limit": 6}
    assert '{"names": ["apple", "pear", "plum"]}'.startswith(completion.choices[0].message.content)
    assert completion.usage.completion_tokens == 6


def test_a_cut_answer_goes_on_in_the_same_turn(gateway, engine):
    engine.say(" three")
    messages = [*user("Count."), {"role": "assistant", "content": "one two"}]
    assert in_both_modes(gateway, messages=messages, continue_final_message=True)["text"] == " three"
    assert engine.last_prompt.endswith("<|im_start|>assistant\none two")
    assert error_of(gateway.post(continue_final_message=True))["param"] == "continue_final_message"
    with_grammar = gateway.post(messages=messages, continue_final_message=True, response_format={"type": "json_object"})
    assert error_of(with_grammar)["param"] == "continue_final_message"


def test_trimming_drops_whole_old_turns_and_says_so(gateway, engine):
    messages = [{"role": "system", "content": "Be brief."}]
    for turn in range(12):
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "look", "arguments": f'{{"call": {turn}}}'}}
        messages += [*user(f"question {turn}"), {"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": f"c{turn}", "content": f"result {turn}." + " word" * 200}]
    response = gateway.post(messages=messages, tools=[tool("look")], trim_history=True, max_tokens=500)
    assert response.headers["x-gateway-notice"] == "history_trimmed"
    prompt = engine.last_prompt
    kept = [turn for turn in range(12) if f"question {turn}<" in prompt]
    assert "Be brief." in prompt and kept == list(range(kept[0], 12)) and 0 < kept[0] < 11
    assert [turn for turn in range(12) if f"result {turn}." in prompt] == kept
    assert [turn for turn in range(12) if f'"call": {turn}}}' in prompt] == kept
    assert engine.requests[-1]["max_tokens"] == 500
    assert "x-gateway-notice" not in gateway.post(trim_history=True).headers
