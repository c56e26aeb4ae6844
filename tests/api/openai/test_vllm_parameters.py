"""The gateway's own part in vLLM's parameters. The contract suite has the engines' part."""

import pytest

from tests.support.process import stream_events
from tests.support.replies import error_of, in_both_modes, tool
from tests.support.scripted import Script


def test_a_stop_token_ends_the_reply_though_the_engine_goes_on(gateway, engine):
    engine.say("one two three")
    stop = {"stop_token_ids": engine.encode(" two")}
    reply = in_both_modes(gateway, **stop)
    assert (reply["text"], reply["finish"], reply["usage"]["completion_tokens"]) == ("one", "stop", 2)
    assert in_both_modes(gateway, **stop, include_stop_str_in_output=True)["text"] == "one two"
    assert set(engine.requests[-1]["stop_token_ids"]) == {engine.end_id, *stop["stop_token_ids"]}


def test_the_stop_string_is_kept_on_request_but_not_the_end_of_turn(gateway, engine):
    engine.say("one two three")
    assert in_both_modes(gateway, stop="e tw", include_stop_str_in_output=True)["text"] == "one tw"
    assert in_both_modes(gateway, include_stop_str_in_output=True)["text"] == "one two three"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_stop_reason_is_the_stop_that_the_request_named(gateway, engine, path, stream):
    engine.say("one two three")
    (two,) = engine.encode(" two")
    prompt = {"prompt": "Count"} if path == "/v1/completions" else {}
    named = [({"stop": ["x", "tw"]}, "tw"), ({"stop_token_ids": [two]}, two), ({"stop": "x"}, None)]
    for fields, reason in [*named, ({"max_tokens": 1}, None)]:
        response = gateway.post(path, stream=stream, **prompt, **fields)
        assert (stream_events(response)[-2] if stream else response.json())["choices"][0]["stop_reason"] == reason


def test_special_tokens_are_skipped_only_on_request(gateway, engine):
    engine.say("a<|im_start|>b")
    assert in_both_modes(gateway)["text"] == "a<|im_start|>b"
    reply = in_both_modes(gateway, skip_special_tokens=True)
    assert (reply["text"], reply["usage"]["completion_tokens"]) == ("ab", 4)
    (choice,) = gateway.post("/v1/completions", prompt="A", skip_special_tokens=True, logprobs=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("ab", [0, 1])
    response = gateway.post("/v1/responses", input="A", skip_special_tokens=True)
    assert response.json()["output"][0]["content"][0]["text"] == "ab"


@pytest.mark.parametrize("field", [{"thinking_token_budget": 5}, {"include_reasoning": False}])
def test_a_completion_has_no_reasoning_to_bound_or_hide(gateway, field):
    assert error_of(gateway.post("/v1/completions", prompt="A", **field))["param"] in field


def test_ignore_eos_writes_to_the_limit(gateway, engine):
    engine.say("a<|im_end|>b", ends=False)
    reply = in_both_modes(gateway, ignore_eos=True, max_tokens=4)
    assert (reply["text"], reply["finish"]) == ("a<|im_end|>ba", "length")
    assert (engine.requests[-1]["ignore_eos"], engine.requests[-1]["stop_token_ids"]) == (True, [])


@pytest.mark.parametrize(("least", "expected"), [(0, "a"), (1, "a"), (2, "a, b"), (4, "a, b, c")])
def test_a_stop_string_counts_only_after_min_tokens(gateway, engine, least, expected):
    engine.say("a, b, c, d")
    assert in_both_modes(gateway, stop=",", min_tokens=least)["text"] == expected


def test_min_tokens_is_lowered_to_the_budget_and_by_what_was_written(gateway, engine):
    gateway.post(model="capped/é", min_tokens=50)
    assert engine.requests[-1]["min_tokens"] == 5
    scripts = iter([Script("one two three", fault="error", fault_after=2), Script(" three")])
    engine.script = lambda _: next(scripts)
    body = {"prompt": "Count:", "min_tokens": 3, "echo": True, "logprobs": 0, "stream": True}
    *chunks, _ = stream_events(gateway.post("/v1/completions", **body))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Count:one two three"
    assert [(each["min_tokens"], "echo" in each) for each in engine.requests[-2:]] == [(3, True), (1, False)]


def test_echo_scores_the_prompt_and_the_end_token(gateway, engine):
    """lm-eval takes all logprobs but the last, so it would lose a token of the prompt if the end had none."""
    engine.say([])
    body = {"prompt": [engine.encode("one two")], "echo": True, "logprobs": 1, "max_tokens": 1}
    (choice,) = gateway.post("/v1/completions", **body).json()["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["tokens"]) == ("one two", ["one", " two", "<|im_end|>"])
    assert (logprobs["token_logprobs"], logprobs["text_offset"]) == ([None, -0.5, -0.5], [0, 3, 7])
    assert logprobs["top_logprobs"][:2] == [None, {" two": -0.5}]


def test_echo_alone_and_with_no_new_token(gateway, engine):
    (choice,) = gateway.post("/v1/completions", prompt="one two", echo=True).json()["choices"]
    assert (choice["text"], choice["logprobs"], "echo" in engine.requests[-1]) == ("one twoHello.", None, False)
    (choice,) = gateway.post("/v1/completions", prompt="one two", echo=True, logprobs=0, max_tokens=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("one two", ["one", " two"])


def test_a_chat_returns_its_ids(gateway, engine):
    ids = [*engine.encode("Hello."), engine.end_id]
    reply = gateway.post(return_token_ids=True).json()
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (engine.requests[-1]["prompt"], ids)
    *chunks, _ = stream_events(gateway.post(return_token_ids=True, stream=True))
    assert chunks[0]["prompt_token_ids"] == reply["prompt_token_ids"]
    assert [id_ for chunk in chunks for id_ in chunk["choices"][0].get("token_ids", ())] == ids


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"guided_choice": ["a.b", "c (d)"]}, {"regex": r"(a\.b|c \(d\))"}),
        ({"structured_outputs": {"regex": r"\d+", "json": None}}, {"regex": r"\d+"}),
        ({"guided_grammar": 'root ::= "a"'}, {"grammar": 'root ::= "a"'}),
    ],
)
def test_a_constraint_reaches_the_engine(gateway, engine, fields, sent):
    assert gateway.post(**fields).status_code == 200
    assert engine.requests[-1]["structured_outputs"] == sent


def test_a_schema_may_be_given_as_text_and_on_completions(gateway, engine):
    engine.say('{"a": 1', ends=False)
    reply = gateway.post("/v1/completions", prompt="a", guided_json='{"type": "object"}', max_tokens=3).json()
    assert '"json_schema":{"type":"object"}' in engine.requests[-1]["structured_outputs"]["structural_tag"]
    assert reply["choices"][0]["truncation"]["cut"] == "json"


def test_the_engine_gets_a_digest_of_any_salt(gateway, engine):
    for salt in ("a/b@c", "a/b@c", "other"):
        gateway.post(cache_salt=salt)
    first, again, other = (each["cache_salt"] for each in engine.requests)
    assert first == again != other and first.isalnum()


@pytest.mark.parametrize(
    ("fields", "parameter"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"guided_regex": "(?<=a)b"}, "guided_regex"),
        ({"guided_grammar": "root ::= nothing"}, "guided_grammar"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "[1]"}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_regex": "a", "tools": [tool("tick")]}, "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ],
    ids=str,
)
def test_a_refusal_names_the_field(gateway, engine, fields, parameter):
    assert error_of(gateway.post(**fields))["param"] == parameter
    assert not engine.requests


def test_health_and_tokenizer_info(gateway):
    assert gateway.http.get("/health").status_code == 200
    info = gateway.http.get("/tokenizer_info", params={"model": "chat"}).json()
    assert info["eos_token"] == "<|im_end|>" and "add_generation_prompt" in info["chat_template"]
    assert error_of(gateway.http.get("/tokenizer_info"))["param"] == "model"
