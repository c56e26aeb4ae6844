"""A hosted model, on a scripted host. test_hosted_engines.py has real ones."""

import json
from unittest.mock import ANY

import anthropic
import openai
import pytest

from gateway.server.config_file import config_from
from gateway.types.errors import SetupError
from tests.support.process import Gateway, one_model, run_command, stream_events, user, wait_until
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_host import KEY, ScriptedHost, call, delta, usage
from tests.support.vision import as_url, picture

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "A", "schema": SCHEMA}}
CALLS = (call(0, "one", name="look"), call(0, arguments='{"a"'), call(0, arguments=": 1}"))


@pytest.fixture(scope="module")
def _all(tmp_path_factory):
    with ScriptedEngine(context=256) as engine, ScriptedHost() as host:
        config = one_model(engine.backend(), routing={"max_attempts": 1})
        config["models"] += [
            host.model(images={"hosts": ["cdn.example.com"]}),
            host.model("capped", max_output_tokens=2, defaults={"temperature": 1}),
            host.model("impatient", routing={"token_timeout_seconds": 0.3}),
            host.model("vectors", task="embed"),
            host.model("tuned", defaults={"include_reasoning": False, "tool_choice": "required"}),
        ]
        config["aliases"] = [
            {"name": "prod", "to": "chat", "fallbacks": ["hosted"]},
            {"name": "short", "to": "vectors", "defaults": {"dimensions": 2}},
        ]
        config["keys"] = [
            {"name": "all", "key": "callers-key", "admin": True},
            {"name": "local", "key": "local-key", "models": ["prod"]},
            {"name": "small", "key": "small-key", "tokens_per_minute": 600},
            {"name": "large", "key": "large-key", "tokens_per_minute": 10**6},
        ]
        with Gateway(tmp_path_factory.mktemp("hosted"), config, key="callers-key") as gateway:
            yield gateway, engine, host


@pytest.fixture
def host(_all):
    _all[2].reset()
    return _all[2]


@pytest.fixture
def gateway(_all, host):
    _all[1].script = Script()
    return _all[0]


def choice_of(response, stream):
    """Its last chunk, in a stream."""
    return (stream_events(response)[-2] if stream else response.json())["choices"][0]


def test_a_reply_is_marked_billed_and_logged_and_the_callers_key_stays_here(gateway, host):
    before = gateway.metric("gateway_key_tokens_total", key="all", model="hosted")
    response = gateway.post(model="hosted", user="ada", top_p=0.5)
    reply = response.json()
    assert reply["choices"][0]["message"]["content"] == "Hello." and reply["usage"]["total_tokens"] == 12
    assert reply["notices"] == ["unverified"] and response.headers["x-gateway-notice"] == "unverified"
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert host.requests == [{"model": "theirs", "messages": user("Hi"), "top_p": 0.5, **streamed}]
    assert host.headers[0]["authorization"] == f"Bearer {KEY}" and "callers-key" not in str(host.headers)
    line = gateway.line_of(response)
    assert (line["backend"], line["url"], line["completion_tokens"]) == ("upstream", host.url, 3)
    assert gateway.metric("gateway_key_tokens_total", key="all", model="hosted") == before + 12
    assert KEY not in gateway.log_path.read_text() + gateway.http.get("/admin/status").text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 9}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/", {"inputs": "Hi", "parameters": {"adapter_id": "hosted", "details": True}}),
    ],
)
def test_every_protocol_is_served(gateway, host, path, body, stream):
    if path in ("/v1/completions", "/"):
        host.chunks = [{"choices": [{"text": "Hello.", "finish_reason": "stop"}]}, usage(9, 3)]
    response = gateway.post(path, model=None if path == "/" else "hosted", stream=stream, **body)
    documents = [each for each in stream_events(response) if each != "[DONE]"] if stream else [response.json()]
    assert "lo." in json.dumps(documents) and '"notices": ["unverified"]' in json.dumps(documents[-1])


def test_a_conversation_with_calls_and_images_goes_out_in_openais_words(gateway, host):
    host.chunks = [delta(reasoning="Hm."), *CALLS, call(1, "two", name="look", arguments="{}"), delta("stop")]
    image = {"type": "image", "source": {"type": "url", "url": "https://cdn.example.com/a.png"}}
    messages = [
        *user([{"type": "text", "text": "See"}, image]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {"é": 1}}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": "Red"}]),
    ]
    client = anthropic.Anthropic(base_url=gateway.url, api_key="callers-key", max_retries=0)
    tools, choice = [{"name": "look", "input_schema": SCHEMA}], {"type": "any", "disable_parallel_tool_use": True}
    with client.messages.stream(model="hosted", max_tokens=99, messages=messages, tools=tools, tool_choice=choice) as s:
        reply = s.get_final_message()
    assert [getattr(block, "input", block.type) for block in reply.content] == ["thinking", {"a": 1}, {}]
    assert reply.stop_reason == "tool_use"
    (sent,) = host.requests
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": image["source"]["url"]}}]
    called = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"é":1}'}}
    assert sent["messages"] == [
        *user(parts),
        {"role": "assistant", "content": None, "tool_calls": [called]},
        {"role": "tool", "content": "Red", "tool_call_id": "a"},
    ]
    assert (sent["tool_choice"], sent["parallel_tool_calls"], sent["max_completion_tokens"]) == ("required", False, 99)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "chunks", "reason", "truncation"),
    [
        ({"max_tokens": 2}, [delta("length", content="A b")], "length", {"cause": "request_limit", "cut": "text"}),
        ({}, [delta("length", content='{"a": [')], "length", {"cause": "backend_limit", "cut": "json"}),
        ({}, [delta("length", reasoning_content="Hm")], "length", {"cut": "reasoning"}),
        ({}, [delta("length", content="I am sorry. " * 60)], "length", {"looping": True}),
        ({"model": "capped"}, [delta("length", content="A")], "length", {"setting": "models.capped.max_output_tokens"}),
        ({"max_tokens": 2, "tools": [TOOL]}, [*CALLS[:2], delta("tool_calls")], "length", {"cut": "tool_call"}),
        ({"stop": "\n", "response_format": FORMAT}, [delta("stop", content="{")], "stop", {"cause": "stop_string"}),
    ],
)
def test_a_cut_is_explained_and_counted(gateway, host, stream, asked, chunks, reason, truncation):
    host.chunks, before = [*chunks, usage(9, 2)], gateway.metric("gateway_truncations_total", backend="upstream")
    choice = choice_of(gateway.post(**{"model": "hosted", "stream": stream} | asked), stream)
    assert choice["finish_reason"] == reason and truncation.items() <= choice["truncation"].items()
    assert gateway.metric("gateway_truncations_total", backend="upstream") == before + 1


def test_a_call_of_an_unknown_tool_is_counted(gateway, host):
    labels = {"backend": "upstream", "kind": "unknown_tool"}
    host.chunks = [call(0, "one", name="burn"), *CALLS[1:], delta("tool_calls")]
    before = gateway.metric("gateway_invalid_calls_total", **labels)
    assert gateway.post(model="hosted", tools=[TOOL]).status_code == 200
    assert gateway.metric("gateway_invalid_calls_total", **labels) == before + 1


def test_an_answer_that_breaks_its_schema_has_a_notice(gateway, host):
    for text, notices in (('{"a": 1}', []), ('{"a": "1"}', ["schema_broken"])):
        host.chunks = [delta("stop", content=text)]
        assert gateway.post(model="hosted", response_format=FORMAT).json()["notices"] == [*notices, "unverified"]


def test_only_settings_that_somebody_gave_are_sent(gateway, host):
    assert gateway.post(model="capped", top_k=5, n=2).status_code == 502  # it wrote only one choice
    assert host.requests[0].items() >= {"temperature": 1, "n": 2, "max_completion_tokens": 2}.items()
    assert {"top_k", "top_p"}.isdisjoint(host.requests[0])
    assert gateway.post(model="hosted", top_k=5).json()["notices"] == ["parameter_ignored", "unverified"]


@pytest.mark.parametrize(
    "asked",
    [
        {"guided_regex": "a"},
        {"return_token_ids": True},
        {"add_generation_prompt": False},
        {"fail_on_notice": ["unverified"]},
        {"messages": user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}])},
    ],
)
def test_what_cannot_be_asked_for_is_refused_before_anything_is_sent(gateway, host, asked):
    response = gateway.post(model="hosted", **asked)
    assert response.json()["error"]["param"].startswith(next(iter(asked))) and not host.requests


def test_its_tokens_cannot_be_counted(gateway):
    assert gateway.post("/tokenize", model="hosted", prompt="Hi").json()["error"]["code"] == "hosted_model"
    assert gateway.post("/v1/embeddings", model="hosted", input="Hi").json()["error"]["code"] == "wrong_route"
    assert gateway.client.models.retrieve("vectors").task == "embed"


def test_it_is_a_fallback_only_for_a_key_that_may_use_it(gateway, host):
    too_long = "word " * 300
    with pytest.raises(openai.BadRequestError, match="context"):
        gateway.client_for("local-key").chat.completions.create(model="prod", messages=user(too_long))
    assert gateway.post(model="prod", messages=user(too_long), logit_bias={"5": 1}).status_code == 400  # our ids
    assert "notices" not in gateway.post(model="prod").json() and not host.requests
    assert gateway.post(model="prod", messages=user(too_long)).json()["notices"] == ["model_fallback", "unverified"]


@pytest.mark.parametrize(
    ("status", "body", "ours", "code"),
    [
        (400, {"error": {"message": "Bad SECRET"}}, 400, "backend_rejected"),
        (400, {"error": {"code": "context_length_exceeded"}}, 400, "context_length_exceeded"),
        (401, {"error": {"message": "Bad key SECRET"}}, 502, "backend_failed"),
        (404, {}, 502, "backend_failed"),
        (429, {}, 429, "rate_limit_exceeded"),
        (200, {"choices": []}, 502, "backend_failed"),
    ],
)
def test_a_refusal_is_translated(gateway, host, status, body, ours, code):
    host.status, host.body = status, body
    response = gateway.post(model="hosted", stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (ours, code)
    assert ("SECRET" in response.text) == (code == "backend_rejected")
    assert gateway.line_of(response) and "SECRET" not in gateway.log_path.read_text()


@pytest.mark.parametrize(
    "ending",
    [
        ["die"],
        [],
        [{"error": {"message": "Oh"}}],
        [delta("abort")],
        [delta("content_filter")],
        [delta(index=7)],
        ["hang"],
    ],
)
def test_a_reply_with_no_proper_end_is_an_error(gateway, host, ending):
    host.chunks = [delta(content="Hel"), *ending]
    assert gateway.post(model="impatient").status_code in (400, 502, 503, 504)
    events = stream_events(gateway.post(model="impatient", stream=True))
    assert events[-1] == {"error": ANY} and '"finish_reason": "' not in json.dumps(events)


def test_a_client_that_leaves_ends_the_call_and_pays_an_estimate(gateway, host):
    host.chunks = [delta(content="Hel"), "hang"]
    body = {"model": "hosted", "messages": user("word " * 400), "stream": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(response.iter_lines())
    line = gateway.line_of(response)
    assert (line["status"], line["completion_tokens"]) == (499, 1) and 400 < line["prompt_tokens"] < 600
    wait_until(lambda: not host.running)


def test_a_keys_limit_holds(gateway, host):
    host.chunks, client = [delta("stop", content="A"), usage(9, 5000)], gateway.client_for("small-key")
    client.chat.completions.create(model="hosted", messages=user("Hi"))
    with pytest.raises(openai.RateLimitError):
        client.chat.completions.create(model="hosted", messages=user("Hi"))
    assert [each["max_completion_tokens"] for each in host.requests] == [600]


@pytest.mark.parametrize(("asked", "notices"), [({}, []), ({"max_tokens": 32000}, ["max_tokens_clamped"])])
def test_a_limit_that_is_too_high_for_the_host_is_lowered(gateway, host, asked, notices):
    host.most_tokens, host.chunks = 8192, [delta("length", content="A"), usage(9, 4096)]
    reply = gateway.client_for("large-key").chat.completions.create(model="hosted", messages=user("Hi"), **asked)
    assert [each["max_completion_tokens"] for each in host.requests][1:] == [16384, 4096]
    assert reply.choices[0].truncation == {"cause": "backend_limit", "cut": "text", "limit": 4096}
    assert reply.notices == [*notices, "unverified"]


def test_a_configured_limit_below_the_requests_has_a_notice(gateway):
    assert "max_tokens_clamped" in gateway.post(model="capped", max_tokens=3).json()["notices"]


COUNTS = {"prompt_tokens": 9, "completion_tokens": 30}


@pytest.mark.parametrize(
    "ending",
    [
        [delta("stop") | {"x_groq": {"id": "a", "usage": COUNTS}}],
        [{"choices": [{"delta": {}, "finish_reason": "stop", "usage": COUNTS}]}],
        [delta() | {"usage": dict.fromkeys(COUNTS)}, delta("eos") | {"usage": COUNTS}],
        [delta("stop_sequence"), usage(9, 1, total_tokens=39)],
        [b": PROCESSING\r\n\r\nevent: a\r\ndata:" + json.dumps(delta("stop")).encode() + b"\r\n\r\n", usage(9, 30)],
    ],
)
def test_the_ways_in_which_hosts_end_a_reply(gateway, host, ending):
    host.chunks = [{"choices": []}, delta(content="A"), *ending]
    reply = gateway.chat(model="hosted")
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content, reply.usage.total_tokens) == (
        "stop",
        "A",
        39,
    )


ONE, TWO = '{"a": {"b": 1}}', '{"a": 2}'


@pytest.mark.parametrize(
    "chunks",
    [
        [call(None, None, name="look", arguments=ONE), call(None, None, name="look", arguments=TWO)],
        [call(0, "", name="look", arguments=ONE), call(0, "", name="look", arguments=TWO)],
        [call(0, "a", name="look", arguments=ONE), call(0, "b", name="look", arguments=TWO)],
        [call(0, "a", name="look"), call(0, "x", arguments=ONE), call(1, "b", name="look", arguments=TWO)],
        [
            call(name="look", arguments=ONE[:6]),
            call(name="look", arguments=ONE[6:]),
            call(1, name="look", arguments=TWO),
        ],
    ],
)
def test_the_ways_in_which_hosts_tell_calls_apart(gateway, host, chunks):
    host.chunks = [*chunks, delta("stop")]
    client = anthropic.Anthropic(base_url=gateway.url, api_key="callers-key", max_retries=0)
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    with client.messages.stream(model="hosted", messages=user("Hi"), max_tokens=99, tools=tools) as stream:
        one, two = stream.get_final_message().content
    assert [one.input, two.input] == [json.loads(ONE), json.loads(TWO)] and one.id != two.id


def test_messages_get_calls_with_no_arguments_and_the_host_gets_an_images_type(gateway, host):
    host.chunks = [call(0, "a", name="look"), call(1, "b", name="look", arguments=""), delta("tool_calls")]
    head, _, data = as_url(picture()).partition(",")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    reply = gateway.post("/v1/messages", model="hosted", messages=user([image]), max_tokens=9).json()
    assert [block["input"] for block in reply["content"]] == [{}, {}]
    assert host.requests[0]["messages"][0]["content"][0]["image_url"]["url"] == f"{head},{data}"


def test_a_fallback_that_is_passed_over_is_in_the_log(gateway, host):
    host.status, host.body = 400, {}
    response = gateway.post(model="prod", messages=user("word " * 300))
    line, failure = gateway.line_of(response), gateway.events("fallback_failed")[-1]
    assert (line["model"], line["url"], line["error"]) == ("chat", None, "context_length_exceeded")
    assert (failure["id"], failure["model"], failure["error"]) == (line["id"], "hosted", "backend_rejected")


@pytest.mark.parametrize("asked", [{"logprobs": True}, {"tools": [TOOL], "tool_choice": "required"}])
def test_what_the_host_passes_over_has_a_notice(gateway, asked):
    assert gateway.chat(model="hosted", **asked).notices == ["parameter_ignored", "unverified"]


def test_a_client_may_try_again_after_the_hosts_failure(gateway, host):
    host.status, host.body = 500, {}
    response = gateway.post(model="hosted")
    assert response.status_code == 502 and "x-should-retry" not in response.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "shown"),
    [
        ("/v1/chat/completions", {}, {"include_reasoning": True, "tools": [TOOL]}),
        ("/v1/responses", {"input": "Hi"}, {"include_reasoning": True, "tools": [{"type": "function", "name": "a"}]}),
        (
            "/v1/messages",
            {"messages": user("Hi"), "max_tokens": 99},
            {"thinking": {"type": "adaptive"}, "tools": [{"name": "a", "input_schema": {"type": "object"}}]},
        ),
    ],
)
def test_defaults_hide_reasoning_and_require_a_call_on_every_protocol(gateway, host, path, body, shown, stream):
    host.chunks = [delta(reasoning="Hmm"), delta("stop", content="Yes")]
    hidden, whole = (gateway.post(path, model="tuned", stream=stream, **body, **each).text for each in ({}, shown))
    assert "Yes" in hidden and "Hmm" not in hidden and "Hmm" in whole
    assert [each.get("tool_choice") for each in host.requests] == [None, "required"]


def test_a_default_size_of_vectors_is_asked_for_and_checked(gateway, host):
    host.body = {"data": [{"embedding": [2, 4]}]}
    statuses = [gateway.post("/v1/embeddings", model="short", input="a", dimensions=n).status_code for n in (None, 3)]
    assert statuses == [200, 400] and [each["dimensions"] for each in host.requests] == [2, 3]


def test_embeddings(gateway, host):
    vectors = [{"index": 1, "embedding": [0.5, 1]}, {"index": 0, "embedding": [2, 4]}]
    host.body = {"data": vectors, "usage": {"prompt_tokens": 7}}
    reply = gateway.client.embeddings.create(model="vectors", input=["a", "b"])
    assert [each.embedding for each in reply.data] == [[2, 4], [0.5, 1]]
    assert (reply.usage.prompt_tokens, reply.notices) == (7, ["unverified"])
    assert gateway.post("/v1/embeddings", model="vectors", input="a").status_code == 502


@pytest.mark.parametrize(
    "setting",
    [{"model": "a/b"}, {"pins": "p"}, {"routing": {"queue_size": 1}}, {"images": {"max_count": 1}}, {"task": "rerank"}],
)
def test_a_setting_that_cannot_apply_is_refused(host, tmp_path, setting):
    with pytest.raises(SetupError, match=r"models\[0\].*`upstream`"):
        config_from({"models": [host.model(**setting)]}, tmp_path)


@pytest.mark.full
def test_a_gateway_of_only_hosted_models_serves_and_reloads(host, start_gateway):
    gateway = start_gateway({"models": [host.model()]})
    assert gateway.http.get("/readyz").status_code == 200
    gateway.write_config({"models": [host.model("other")]})
    gateway.wait_for_event("reloaded")
    assert gateway.chat(model="other").choices[0].message.content == "Hello."
    for command in (["verify"], ["tokens", "Hi"]):
        done = run_command(*command, "--config", gateway.config_path)
        assert done.returncode == 2 and "hosted" in done.stderr
