"""What browsers, proxies and callers' own tooling expect of a server."""

import anthropic
import pytest

from gateway.config.load import parse
from gateway.config.schema import ServerConfig
from gateway.types.errors import SetupError
from tests.support.process import Gateway, one_model, stream_events, user, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine
from tests.support.sockets import open_request

APP = "https://app.example.com"
SERVER = {"keepalive_seconds": 0.1, "cors_origins": [f"{APP}/"], "unknown_parameters": "ignore"}
STREAMS = {
    "/v1/chat/completions": {"messages": user("Hi"), "max_tokens": 10**6},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 10**6},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 10**6},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 10**6},
    "/generate_stream": {"inputs": "Hi", "parameters": {"max_new_tokens": 10**6}},
}


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    with ScriptedEngine() as engine:
        backends = engine.backend(max_concurrency=1), engine.backend(name="spill", tier=1, max_concurrency=1)
        config = one_model(*backends, routing={"queue_timeout_seconds": 0.5}) | {"server": SERVER}
        config["keys"] = [{"name": "a", "key": "none", "admin": True}]
        with Gateway(tmp_path_factory.mktemp("habits"), config) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


@pytest.fixture
def tuned(_pair):
    """A gateway with the settings above, and its engine."""
    _pair[1].say("Hello.")
    return _pair


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_waits_gets_comments_and_its_headers(tuned, path):
    gateway, engine = tuned
    engine.say("Hello", delay=0.4)
    response = gateway.post(path, stream=True, **STREAMS[path])
    before, *_, after = response.text.split("Hello")
    assert before.startswith(": keepalive\n\n") and ": keepalive\n\n" in response.text.removeprefix(before)
    assert not after.endswith(": keepalive\n\n")
    assert response.headers["x-gateway-backend"] == "vllm-http"
    assert "max_tokens_clamped" in response.headers["x-gateway-notice"]


def test_the_sdk_passes_over_comments_and_an_unstreamed_reply_has_none(tuned):
    gateway, engine = tuned
    engine.say("Hello", delay=0.2)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in gateway.chat(stream=True)) == "Hello"
    assert gateway.chat().choices[0].message.content == "Hello"


def test_a_silent_response_gets_events_of_its_own(tuned):
    gateway, engine = tuned
    engine.say("Hello there", delay=0.5)
    with gateway.client.responses.stream(model="chat", input="Hi") as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Hello there"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type for event in events]
    assert kinds[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "" in deltas and "".join(deltas) == "Hello there"


def test_a_silent_message_gets_pings(tuned):
    gateway, engine = tuned
    engine.say("Hello", delay=0.3)
    request = {"model": "chat", "max_tokens": 9, "messages": user("Hi")}
    assert 'event: ping\ndata: {"type":"ping"}\n\n' in gateway.post("/v1/messages", stream=True, **request).text
    with anthropic.Anthropic(base_url=gateway.url, api_key="none").messages.stream(**request) as stream:
        assert stream.get_final_text() == "Hello"


def test_a_queued_stream_keeps_its_429(tuned):
    gateway, engine = tuned
    engine.say("Hello.", fault="hang")
    with open_request(gateway, "a", "none"), open_request(gateway, "b", "none"):
        wait_until(lambda: engine.running == 2)
        response = gateway.post(stream=True)
    assert "none came free" in error_of(response, 429)["message"] and response.headers["retry-after"]
    wait_until(lambda: not engine.running)


def test_an_unknown_parameter_can_be_ignored_with_a_notice(tuned):
    gateway, engine = tuned
    for path in ("/tokenize", "/v1/chat/completions"):
        response = gateway.post(path, messages=user("Hi"), top_a=1, max_tokens=7)
        assert (response.status_code, response.headers["x-gateway-notice"]) == (200, "parameter_ignored")
    assert engine.requests[-1]["max_tokens"] == 7
    assert "x-gateway-notice" not in gateway.post(top_a=None, user="u").headers
    assert error_of(gateway.post(top_a=1, modalities=["audio"]))["param"] == "modalities"


@pytest.mark.parametrize(
    ("name", "guess"),
    [("temprature", "temperature"), ("maxTokens", "max_tokens"), ("top_a", None), ("mirostat", None), ("think", None)],
)
def test_only_a_close_guess_is_offered(gateway, name, guess):
    _, _, hint = error_of(gateway.post(**{name: 1}))["message"].partition("Did you mean ")
    assert hint == (f"`{guess}`?" if guess else "")


def test_a_listed_origin_may_call_and_read_the_headers(tuned):
    http = tuned[0].http
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}
    preflight = http.options("/v1/responses", headers=asks | {"origin": APP, "authorization": ""})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (204, APP)
    assert "authorization, x-stainless-os" in preflight.headers["access-control-allow-headers"]
    body, origin = {"model": "chat", "prompt": "Hi"}, {"origin": APP}
    for response in (
        http.post("/v1/completions", json=body | {"stream": True}, headers=origin),
        http.post("/v1/completions", json=body, headers=origin | {"authorization": ""}),
        http.get("/v1/models", headers=origin),
        http.get("/v1/nothing", headers=origin),
    ):
        assert response.headers["access-control-allow-origin"] == APP
        assert response.headers["access-control-expose-headers"] == "*"


def test_no_other_origin_is_allowed(tuned, gateway):
    for server, origin in ((tuned[0], f"{APP}.example.org"), (tuned[0], "https://appxexample.com"), (gateway, APP)):
        for method in ("OPTIONS", "POST"):
            response = server.http.request(method, "/tokenize", json={"prompt": "a"}, headers={"origin": origin})
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("origin", ["app.example.com", f"{APP}/chat"])
def test_what_is_no_origin_is_refused_at_the_start(origin):
    with pytest.raises(SetupError, match="is no origin"):
        parse({"cors_origins": [origin]}, ServerConfig)


def test_a_callers_request_id_is_kept_but_does_not_name_the_reply(gateway):
    body, headers = {"model": "chat", "prompt": "Hi"}, {"x-request-id": "job-7:try_1"}
    responses = [gateway.http.post("/v1/completions", json=body, headers=headers) for _ in range(2)]
    assert [response.headers["x-request-id"] for response in responses] == ["job-7:try_1"] * 2
    assert responses[0].json()["id"] != responses[1].json()["id"]
    wait_until(lambda: [line["id"] for line in gateway.events("request")].count("job-7:try_1") == 2)


@pytest.mark.parametrize("malformed", [b"", b"a b", b'"a"', b"\xe9", b"a" * 129])
def test_a_malformed_request_id_is_replaced(gateway, malformed):
    response = gateway.http.post("/v1/completions", json={}, headers={b"x-request-id": malformed})
    assert len(bytes.fromhex(response.headers["x-request-id"])) == 12


def test_a_header_that_changes_in_a_stream_comes_as_a_comment(tuned):
    """Last in this file, since it leaves a replica suspect."""
    gateway, engine = tuned
    scripts = iter([Script("Hello.", fault="die", fault_after=1), Script(".")])
    engine.script = lambda _: next(scripts)
    response = gateway.post(stream=True)
    assert response.headers["x-gateway-backend"] == "vllm-http"
    assert response.text.endswith(": x-gateway-backend: spill\n\ndata: [DONE]\n\n")
    assert stream_events(response)[-2]["choices"][0]["finish_reason"] == "stop"
