"""One key learns nothing of another's prompts, and takes no more than its own share."""

import time

import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, user, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_llamacpp import ScriptedLlamaCpp
from tests.support.sockets import open_request

KEYS = [
    {"name": "none", "key": "none", "admin": True},
    *({"name": name, "key": name} for name in "ab"),
    *({"name": name, "key": name, "cache_group": "a"} for name in "cd"),
    {"name": "small", "key": "small", "tokens_per_minute": 1000},
    {"name": "once", "key": "once", "requests_per_minute": 1},
]


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    with ScriptedEngine() as engine, ScriptedLlamaCpp() as unsalted:
        models = [
            {"name": name, "model": SMOLLM2, "backends": [each.backend()]}
            for name, each in (("chat", engine), ("unsalted", unsalted))
        ]
        config = {"models": models, "keys": KEYS, "server": {"max_held_bytes": 2**23}}
        with Gateway(tmp_path_factory.mktemp("keys"), config) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine, unsalted


@pytest.fixture
def site(_site):
    _site[1].script, _site[1].frozen = Script(), False
    return _site


def post(gateway, key, **body):
    body = {"model": "chat", "messages": user("Hi"), **body}
    return gateway.http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})


def test_keys_share_a_prefix_cache_only_within_a_group(site):
    gateway, engine, _ = site

    def salt(key, **body):
        assert post(gateway, key, **body).status_code == 200
        return engine.requests[-1]["cache_salt"]

    assert salt("a") == salt("a") and salt("c") == salt("d")
    assert len({salt("a"), salt("b"), salt("c"), salt("b", cache_salt=salt("a")), salt("b", cache_salt="key a")}) == 5


def test_the_count_of_a_cache_that_all_keys_share_is_not_shown(site):
    gateway, engine, unsalted = site
    for each in (engine, unsalted):
        each.say("Hello.", cached_tokens=7)
    counts = [post(gateway, "b", model=name).json()["usage"]["prompt_tokens_details"] for name in ("chat", "unsalted")]
    assert counts == [{"cached_tokens": 7}, {}]
    assert gateway.metric("gateway_tokens_total", model="unsalted", kind="cached") == 7


def test_a_request_writes_at_most_a_minutes_tokens_of_its_key(site):
    gateway, engine, _ = site
    engine.say("word", ends=False)
    response = post(gateway, "small", n=16, max_tokens=4000)
    assert 900 < response.json()["usage"]["completion_tokens"] <= 1000
    assert response.json()["choices"][0]["truncation"]["cause"] == "configured_limit"
    assert response.headers["x-gateway-notice"] == "max_tokens_clamped"


def test_a_key_that_holds_its_share_of_memory_is_refused_and_another_is_not(site, cleanup):
    gateway, engine, _ = site
    engine.frozen, padding = True, {"user": "x" * 2**20}
    for count in (1, 2, 3):
        cleanup.enter_context(open_request(gateway, key="a", **padding))
        wait_until(lambda count=count: engine.running == count)
    refused = post(gateway, "a", **padding)
    assert "memory" in error_of(refused, 429)["message"] and "retry-after" in refused.headers
    engine.frozen = False
    assert post(gateway, "b", **padding).status_code == 200
    assert "server.max_held_bytes" in error_of(post(gateway, "b", user="x" * 5 * 2**20), 413)["message"]


def test_a_growing_reply_counts_until_it_is_sent(site):
    gateway, engine, _ = site
    engine.say("word", ends=False)
    asked = {"logprobs": True, "top_logprobs": 20, "max_tokens": 600}
    assert error_of(post(gateway, "a", **asked), 413)["code"] == "request_too_large"
    assert post(gateway, "a", stream=True, **asked).text.endswith("[DONE]\n\n")
    assert error_of(post(gateway, "a", n=80, **asked))["param"] == "n"


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "/v1/responses/x"), ("DELETE", "/v1/responses/x"), ("GET", "/v1/models")]
)
def test_every_route_with_a_key_has_an_id_a_log_line_and_a_count(site, method, path):
    gateway, *_ = site
    response = gateway.http.request(method, path, headers={"authorization": "Bearer once"})
    id_, status = response.headers["x-request-id"], response.status_code
    (line,) = wait_until(lambda: [event for event in gateway.events("request") if event["id"] == id_])
    assert (line["key"], line["route"], line["status"]) == ("once", path, status)
    assert gateway.metric("gateway_key_requests_total", key="once", status=str(status)) >= 1


def test_a_long_unstreamed_reply_that_is_left_is_billed_as_far_as_it_came(site):
    gateway, engine, _ = site
    engine.say("word", ends=False, delay=0.01)
    with open_request(gateway, key="d", max_tokens=4000):
        wait_until(lambda: engine.running)
        time.sleep(0.3)
    (line,) = wait_until(
        lambda: [event for event in gateway.events("request") if event["status"] == 499 and event["key"] == "d"]
    )
    assert line["completion_tokens"] > 0 and line["prompt_tokens"] > 0
