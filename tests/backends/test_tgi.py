"""Each of TGI's quirks, as a client of the gateway sees it: not at all."""

import openai
import pytest

from tests.support.engines import text_of
from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model, stream_events
from tests.support.replies import error_of
from tests.support.scripted import Script
from tests.support.tgi_server import TgiServer

both_ways = pytest.mark.parametrize("stream", [False, True])
KEY = "for-tgi-only"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    # The shard stops at <|endoftext|> only, as it does when the end of turn is not the model's EOS.
    with (
        TgiServer(eos="<|endoftext|>", api_key=KEY, context=4096, max_input_tokens=3000) as tgi,
        Gateway(tmp_path_factory.mktemp("tgi"), one_model(tgi.backend(api_key=KEY))) as gateway,
    ):
        yield tgi, gateway


@pytest.fixture
def tgi(running):
    running[0].script = Script()
    return running[0]


@pytest.fixture
def gateway(running):
    return running[1]


def outcome(gateway, stream, **parameters):
    """The text, the last choice and the usage. Unstreamed and with a small limit, TGI is asked on /generate."""
    if not stream:
        reply = gateway.chat(**parameters)
        return reply.choices[0].message.content, reply.choices[0], reply.usage
    *chunks, last = gateway.chat(**parameters, stream=True, stream_options={"include_usage": True})
    return text_of(chunks), chunks[-1].choices[0], last.usage


def object_of(value, **keywords):
    schema = {"type": "object", "properties": {"a": value}, "required": ["a"], **keywords}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"temperature": 0, "top_p": 0.5, "seed": 3}, {"do_sample": False}),
        ({"temperature": 1, "top_p": 1}, {"do_sample": True}),
        ({"top_p": 0.999999999, "top_k": 0, "repetition_penalty": 1, "frequency_penalty": 0}, {"do_sample": True}),
        ({"temperature": 0.5, "top_p": 0.9}, {"do_sample": True, "temperature": 0.5, "top_p": 0.9}),
    ],
)
def test_neutral_values_are_left_out_and_the_limit_never_is(tgi, gateway, given, sent):
    gateway.chat(extra_body=given)
    always = {"details": True, "stop": ["<|im_end|>"], "max_new_tokens": 1024}
    assert tgi.requests[-1]["parameters"] == always | sent


@both_ways
def test_an_end_of_turn_that_tgi_does_not_know_stops_it(tgi, gateway, stream):
    before = tgi.tokens_made
    text, choice, usage = outcome(gateway, stream, max_tokens=50)
    assert (text, choice.finish_reason, usage.completion_tokens) == ("Hello.", "stop", 3)
    assert tgi.tokens_made - before == 3


@both_ways
def test_an_eos_on_the_last_allowed_token_is_no_cut(tgi, gateway, stream):
    text, choice, _ = outcome(gateway, stream, max_tokens=3)
    assert (text, choice.finish_reason) == ("Hello.", "stop")


@both_ways
@pytest.mark.parametrize(("stop", "expected"), [("three", "one two "), ("hr", "one two t"), ("o th", "one tw")])
def test_stops_that_tgi_keeps_or_misses_are_trimmed(tgi, gateway, stream, stop, expected):
    tgi.say("one two three four")
    text, choice, usage = outcome(gateway, stream, stop=["A", "B", "C", stop])  # with the end of turn, one too many
    assert (text, choice.finish_reason, usage.completion_tokens) == (expected, "stop", 3)


@both_ways
def test_a_cut_inside_a_character_keeps_the_text_before_it(tgi, gateway, stream):
    tgi.say("one two篇")
    assert outcome(gateway, stream, max_tokens=3)[0] == "one two"  # TGI's own generated_text is empty


@both_ways
def test_a_limit_beyond_one_round_is_not_overshot(tgi, gateway, stream):
    tgi.say(" word", ends=False)
    before = tgi.tokens_made
    text, choice, usage = outcome(gateway, stream, max_tokens=1500)
    assert (text, usage.completion_tokens) == (" word" * 1500, 1500)
    assert choice.truncation == {"cause": "request_limit", "cut": "text", "limit": 1500, "looping": True}
    assert tgi.tokens_made - before == 1500


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """After a prompt of 200 tokens and one round, this TGI has no room for a second whole round."""
    with (
        TgiServer(context=2048) as tgi,
        Gateway(tmp_path_factory.mktemp("tight"), one_model(tgi.backend(), routing={"max_resumes": 0})) as gateway,
    ):
        yield tgi, gateway


@both_ways
@pytest.mark.parametrize(("limit", "cause"), [(1500, "request_limit"), (None, "context_window")])
def test_a_reply_that_tgi_ends_between_rounds_goes_on(tight, stream, limit, cause):
    tgi, gateway = tight
    tgi.say(" word", ends=False)
    text, choice, usage = outcome(gateway, stream, text=" word" * 170, max_tokens=limit)
    budget = limit or 2048 - 200
    assert (text, usage.prompt_tokens, usage.completion_tokens) == (" word" * budget, 200, budget)
    assert choice.truncation == {"cause": cause, "cut": "text", "limit": budget, "looping": True}
    first, second = tgi.requests[-2:]
    assert second["inputs"] == first["inputs"] + " word" * 1024
    assert second["parameters"]["max_new_tokens"] == budget - 1024
    assert gateway.metric("gateway_failovers_total") == gateway.metric("gateway_token_mismatches_total") == 0
    assert not gateway.events("backend_failed")


def test_a_failure_after_going_on_starts_an_unstreamed_reply_again(tight, start_gateway):
    tgi, _ = tight
    gateway = start_gateway(one_model(tgi.backend()))
    scripts = iter([Script(" word", ends=False), Script(status=424), Script("Hello.")])
    tgi.script = lambda _: next(scripts)
    text, _, usage = outcome(gateway, False, text=" word" * 170)
    assert (text, usage.prompt_tokens, tgi.requests[-1]) == ("Hello.", 200, tgi.requests[-3])


def test_the_choices_copies_of_a_prompt_are_bounded_by_its_text(start_gateway):
    with TgiServer(context=2**15) as tgi:
        gateway = start_gateway(one_model(tgi.backend()))
        longest = max(tgi.tokenizer.get_vocab().items(), key=lambda item: len(item[0]))[1]
        assert error_of(gateway.post("/v1/completions", prompt=[longest] * 20_000, n=128))["param"] == "n"


@pytest.mark.parametrize(
    ("sampling", "is_processed"),
    [
        ({}, False),
        ({"temperature": 0, "top_p": 0.5}, False),
        ({"temperature": 0.7, "logprobs": False}, False),
        ({"temperature": 0.7}, True),
        ({"top_p": 0.5}, True),
        ({"top_k": 5}, True),
        ({"temperature": 0, "repetition_penalty": 1.1}, True),
        ({"response_format": object_of({"type": "integer"})}, True),
    ],
)
def test_logprobs_that_are_not_the_models_own_get_a_notice(tgi, gateway, sampling, is_processed):
    response = gateway.post(**{"logprobs": True} | sampling)
    assert response.status_code == 200
    assert ("logprobs_processed" in response.headers.get("x-gateway-notice", "")) == is_processed


def test_a_reply_that_outgrows_max_input_tokens_ends_a_whole_round_beyond_it(tgi, gateway):
    tgi.say(" word", ends=False)
    reply = gateway.chat(" word" * 2500)
    assert reply.choices[0].truncation["cause"] == "backend_limit"
    assert reply.usage.total_tokens == 3000 + 1024


@both_ways
def test_a_grammar_stops_before_it_would_start_again(tgi, gateway, stream):
    tgi.say('{"a":"' + " word" * 1500 + '"}')
    rounds = len(tgi.shard_inputs)
    _, choice, usage = outcome(gateway, stream, response_format=object_of({"type": "string"}), max_tokens=2000)
    assert choice.truncation == {"cause": "backend_limit", "cut": "json", "limit": 1024, "looping": True}
    assert (usage.completion_tokens, len(tgi.shard_inputs) - rounds) == (1024, 1)


def test_a_prompt_beyond_max_input_tokens_never_reaches_tgi(tgi, gateway):
    before = len(tgi.requests)
    with pytest.raises(openai.BadRequestError, match="3000") as refusal:
        gateway.chat(" word" * 3000)
    assert (refusal.value.code, len(tgi.requests)) == ("context_length_exceeded", before)


@both_ways
@pytest.mark.parametrize(("theirs", "ours"), [(422, 400), (424, 502), (500, 502)])
def test_an_error_before_the_first_token_gets_its_status(tgi, gateway, stream, theirs, ours):
    tgi.script = Script(status=theirs)
    assert gateway.post(stream=stream, max_tokens=9).status_code == ours
    tgi.script = Script()
    assert gateway.chat().choices[0].message.content == "Hello."


@pytest.mark.parametrize("fault", ["error", "close", "die"])
def test_a_stream_that_breaks_ends_in_an_error_event(tgi, gateway, fault):
    tgi.say('{"a":"one two three"}', fault=fault, fault_after=4)
    events = stream_events(gateway.post(stream=True, response_format=object_of({"type": "string"})))
    *chunks, last = (event for event in events if event != "[DONE]")
    assert "backend failed" in last["error"]["message"]
    assert chunks and not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_more_alternatives_than_tgi_gives_are_refused(gateway):
    with pytest.raises(openai.BadRequestError, match="at most 5"):
        gateway.chat(logprobs=True, top_logprobs=6)


def send_every_kind_of_request(tgi, gateway):
    before = len(tgi.requests)
    gateway.chat(temperature=0, max_tokens=5)
    gateway.chat(temperature=0.7, top_p=0.9, seed=7, stop="x", extra_body={"top_k": 5, "repetition_penalty": 1.1})
    gateway.chat(logprobs=True, top_logprobs=2)
    gateway.chat(logprobs=True)
    gateway.chat(response_format=object_of({"type": "string"}))
    assert len(tgi.requests) == before + 5
    return tgi.requests[before:]


def test_requests_follow_tgis_spec(tgi, gateway, check_tgi_spec):
    for body in send_every_kind_of_request(tgi, gateway):
        check_tgi_spec("GenerateRequest", body)


@pytest.mark.full
def test_the_official_clients_types_parse_every_request(tgi, gateway, tgi_client):
    bodies = send_every_kind_of_request(tgi, gateway)
    assert tgi_client("parse", *([body] for body in bodies)) == bodies


def test_a_schema_that_tgi_cannot_express_goes_elsewhere_or_is_refused(tgi, gateway, start_engine, start_gateway):
    bounded = object_of({"type": "integer", "minimum": 5})
    with pytest.raises(openai.BadRequestError, match="`minimum`") as refusal:
        gateway.chat(response_format=bounded)
    assert refusal.value.param == "response_format"

    mixed = start_gateway(one_model(tgi.backend(api_key=KEY), start_engine().backend(tier=1)))
    mixed.wait_for_states("ready", "ready")
    formats = (object_of({"type": "integer"}), bounded, {"type": "json_object"})
    served_by = [mixed.post(response_format=each).headers["x-gateway-backend"] for each in formats]
    assert served_by == ["tgi", "vllm-http", "vllm-http"]


def test_a_wrong_api_key_is_named(tgi, start_gateway):
    gateway = start_gateway(one_model(tgi.backend(api_key="another")), ready=False)
    assert "`api_key`" in gateway.wait_for_event("replica_down")["problem"]


def test_an_end_of_turn_that_the_model_spells_out_is_reported_as_a_cut(tgi, gateway):
    tgi.say([id_ for piece in ("Type <|", "im_end", "|>", " to end.") for id_ in tgi.encode(piece)])
    (choice,) = gateway.chat().choices
    assert (choice.message.content, choice.truncation["cause"]) == ("Type <|im_end|>", "backend_limit")


def test_the_bos_that_tgi_adds_is_not_doubled(cleanup, start_gateway, tmp_path):
    folder = model_folder(tmp_path, "llama2", "Mistral-Nemo")
    tgi = cleanup.enter_context(TgiServer(folder, end="</s>"))
    gateway = start_gateway(one_model(tgi.backend(), model=str(folder)))
    usage = gateway.chat().usage
    ours = gateway.post("/tokenize", messages=[{"role": "user", "content": "Hi"}]).json()["tokens"]
    assert tgi.shard_inputs[-1] == ours
    assert (ours[0], ours.count(1), usage.prompt_tokens) == (1, 1, len(ours))
    without_bos = gateway.post("/v1/completions", prompt="Hi", add_special_tokens=False)
    assert without_bos.json()["error"]["code"] == "not_expressible_as_text"
    assert "</s>" not in tgi.requests[-1]["parameters"]["stop"]


def test_tgis_own_parameters_pass_through_its_own_route(tgi, gateway):
    own = {"typical_p": 0.5, "frequency_penalty": 0.5, "watermark": True, "top_n_tokens": 2}
    body = {"inputs": "one two", "parameters": own | {"decoder_input_details": True}}
    reply = gateway.http.post("/generate", json=body).json()
    assert own.items() <= tgi.requests[-1]["parameters"].items()
    assert [(each["text"], each["logprob"]) for each in reply["details"]["prefill"]] == [("one", None), (" two", -0.5)]


def test_a_prompt_that_tgi_will_not_score_is_refused(tgi, gateway, monkeypatch):
    request = {"prompt": "one two", "echo": True}
    assert error_of(gateway.post("/v1/completions", **request, logprobs=1))["param"] == "echo"
    monkeypatch.setattr(tgi, "prefill", False)
    assert "--enable-prefill-logprobs" in error_of(gateway.post("/v1/completions", **request, logprobs=0))["message"]


@pytest.mark.parametrize("pattern", ["^a$", "(?i)a", "a+?", r"\p{L}", "a{33}", "a" * 1001], ids=lambda text: text[:9])
def test_a_pattern_that_could_fail_or_stall_a_whole_batch_is_kept_away(gateway, pattern):
    error = error_of(gateway.post(guided_regex=pattern))
    assert error["param"] == "guided_regex" and "tgi" in error["message"]


@pytest.mark.parametrize(
    ("value", "notice"),
    [
        ({"type": ["string", "null"]}, "schema_narrowed"),
        ({"type": ["string", "null"], "enum": ["x", None]}, None),
        ({"type": ["integer", "null"]}, None),
    ],
)
def test_a_list_of_types_is_served_and_the_limit_of_a_string_is_told(tgi, gateway, value, notice):
    tgi.say('{"a": null}')
    reply = gateway.post(response_format=object_of(value))
    assert (reply.status_code, reply.headers.get("x-gateway-notice")) == (200, notice)
