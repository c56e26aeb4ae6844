import json
import subprocess

import httpx
import openai
import pytest

from tests.support.needs import program
from tests.support.process import Gateway, free_port, one_model, user, wait_until
from tests.support.replies import error_of
from tests.support.scripted import ScriptedEngine
from tests.support.sockets import connect, open_request

KEYS = [
    {"name": "ops", "key": "sk-ops", "admin": True},
    {"name": "scraper", "key": "sk-scraper", "metrics": True},
    {"name": "narrow", "key": "sk-narrow", "models": ["other"]},
    {"name": "requests", "key": "sk-requests", "requests_per_minute": 3},
    {"name": "tokens", "key": "sk-tokens", "tokens_per_minute": 100},
    {"name": "refunded", "key": "sk-refunded", "tokens_per_minute": 100},
    {"name": "large", "key": "sk-large", "requests_per_minute": 2},
    *({"name": f"leaves-{stream}", "key": f"sk-{stream}", "tokens_per_minute": 1000} for stream in (False, True)),
]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with ScriptedEngine() as engine:
        config = one_model(engine.backend(api_key="sk-backend")) | {"keys": KEYS}
        config["models"].append(config["models"][0] | {"name": "other", "context_length": 20})
        with Gateway(tmp_path_factory.mktemp("keys"), config, key="sk-ops") as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


def chat(gateway, key, text="Hi", model="chat"):
    headers = {"authorization": f"Bearer {key}"}
    return gateway.http.post("/v1/chat/completions", json={"model": model, "messages": user(text)}, headers=headers)


def test_every_route_but_health_and_metrics_needs_a_key(pair):
    gateway, _ = pair
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/tokenize", "/detokenize"):
        assert error_of(httpx.post(gateway.url + path, json={}), 401)["code"] == "invalid_api_key"
    for path in ("/v1/models", "/v1/models/chat", "/admin/status"):
        assert error_of(httpx.get(gateway.url + path), 401)["code"] == "invalid_api_key"
    assert [httpx.get(gateway.url + path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    with pytest.raises(openai.AuthenticationError):
        gateway.client_for("sk-op").models.list()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "sk-ops"}, 200),
        ({"x-api-key": "sk-ops", "authorization": "Bearer of-a-proxy"}, 200),
        ({"x-api-key": "stale", "authorization": "Bearer sk-ops"}, 200),
        ({"x-api-key": "sk-op"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_a_key_may_come_in_either_header(pair, headers, status):
    url, body = pair[0].url, {"model": "chat", "prompt": "Hi"}
    assert httpx.get(f"{url}/admin/status", headers=headers).status_code == status
    assert httpx.post(f"{url}/tokenize", headers=headers, json=body).status_code == status


def test_a_key_sees_only_its_models_and_only_an_admin_the_status(pair):
    gateway, _ = pair
    assert [model.id for model in gateway.client_for("sk-narrow").models.list()] == ["other"]
    assert error_of(chat(gateway, "sk-narrow"), 404)["message"].endswith("Available: other.")
    assert gateway.http.get("/admin/status", headers={"authorization": "Bearer sk-narrow"}).status_code == 403
    assert "sk-" not in gateway.http.get("/admin/status").text


def test_the_keys_series_need_an_admin_or_a_key_that_can_do_nothing_else(pair):
    gateway, _ = pair
    for key, sees_them in (("sk-ops", True), ("sk-scraper", True), ("sk-narrow", False), ("wrong", False), ("", False)):
        page = httpx.get(f"{gateway.url}/metrics", headers={"x-api-key": key}).text
        assert ('key="narrow"' in page) == sees_them and "gateway_requests_total" in page
    assert error_of(chat(gateway, "sk-scraper"), 403)["code"] == "metrics_key"
    for path in ("/v1/models", "/admin/status", "/v1/responses/resp_1"):
        assert httpx.get(gateway.url + path, headers={"x-api-key": "sk-scraper"}).status_code == 403


def test_a_backend_gets_its_own_key_and_never_the_clients(pair):
    gateway, engine = pair
    gateway.chat()
    assert "Bearer sk-backend" in engine.headers[-1].values() and "sk-ops" not in str(engine.headers)


def test_requests_a_minute(pair):
    responses = [chat(pair[0], "sk-requests") for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert [response.headers["x-ratelimit-remaining-requests"] for response in responses] == ["2", "1", "0", "0"]
    assert responses[3].headers["x-ratelimit-limit-requests"] == "3"
    assert 1 <= int(responses[3].headers["retry-after"]) <= 20


def test_tokens_a_minute_count_the_reply_too(pair):
    gateway, engine = pair
    assert chat(gateway, "sk-tokens", "word " * 100).headers["x-should-retry"] == "false"
    engine.say(" la" * 80)
    assert chat(gateway, "sk-tokens").headers["x-ratelimit-remaining-tokens"] == "69"
    assert "100 tokens a minute" in error_of(chat(gateway, "sk-tokens"), 429)["message"]


def test_a_prompt_that_no_model_read_is_not_charged(pair):
    assert [chat(pair[0], "sk-refunded", model="other").status_code for _ in range(5)] == [400] * 5


def test_a_large_body_counts_once_and_is_not_read_for_a_key_over_its_limit(pair):
    gateway, headers = pair[0], {"authorization": "Bearer sk-large"}
    large = json.dumps({"model": "chat", "prompt": "Hi"}).encode() + b" " * 100_000
    assert gateway.http.post("/v1/completions", content=large, headers=headers).status_code == 200
    statuses = [gateway.http.post("/tokenize", content=iter([large, b"]"]), headers=headers).status_code for _ in "12"]
    assert statuses == [400, 429]
    head = b"POST /tokenize HTTP/1.1\r\nauthorization: Bearer sk-large\r\ncontent-length: 7800000\r\n\r\n"
    with connect(gateway, head) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 429")
    assert gateway.http.post("/tokenize", content=b"]", headers=headers).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_stays_charged_when_its_client_leaves_before_the_first_token(pair, stream):
    gateway, engine = pair
    engine.say("Hello.", fault="hang")
    with open_request(gateway, " word" * 700, f"sk-{stream}", stream=stream, max_tokens=5):
        wait_until(lambda: engine.running)
    engine.say("Hello.")
    (line,) = wait_until(lambda: [event for event in gateway.events("request") if event["key"] == f"leaves-{stream}"])
    assert (line["status"], line["prompt_tokens"]) == (499, 730)
    assert chat(gateway, f"sk-{stream}", " word" * 700).status_code == 429


@pytest.mark.full
def test_two_gateways_on_one_redis_hold_one_limit_and_outlive_it(start_engine, start_gateway, tmp_path):
    port, engine = free_port(), start_engine()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    config = one_model(engine.backend()) | {"keys": KEYS[3:], "redis_url": f"redis://127.0.0.1:{port}"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
        try:
            gateways = [start_gateway(config) for _ in range(2)]
            assert [chat(gateway, "sk-requests").status_code for gateway in gateways * 3] == [200] * 3 + [429] * 3
            engine.say(" la" * 80)
            assert [chat(gateway, "sk-tokens").status_code for gateway in gateways] == [200, 429]
            assert gateways[0].metric("gateway_redis_failures_total") == 0
        finally:
            redis.kill()
    assert [chat(gateways[0], "sk-requests").status_code for _ in range(4)] == [200] * 3 + [429]
    assert gateways[0].metric("gateway_redis_failures_total") == 4 + 3  # the checks, and the replies to keep

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
        try:
            wait_until(lambda: chat(gateways[0], "sk-requests").headers["x-ratelimit-remaining-requests"] == "2")
        finally:
            redis.kill()
