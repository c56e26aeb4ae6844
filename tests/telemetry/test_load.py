"""What the one on call reads about refusals, the queue and the cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.process import one_model, user, wait_until

pytestmark = pytest.mark.full


def test_a_full_fleet_and_a_keys_limit_are_told_apart(start_engine, start_gateway):
    engine = start_engine()
    config = one_model(engine.backend(max_concurrency=1), routing={"queue_timeout_seconds": 0.2})
    config["keys"] = [{"name": "a", "key": "a", "admin": True}, {"name": "b", "key": "b", "tokens_per_minute": 5}]
    gateway = start_gateway(config, key="a")
    with ThreadPoolExecutor(1) as threads:
        engine.frozen = True
        running = threads.submit(gateway.post)
        try:
            wait_until(lambda: engine.running)
            assert gateway.post().status_code == 429
        finally:
            engine.frozen = False
        prompt_tokens = running.result().json()["usage"]["prompt_tokens"]
    body, headers = {"model": "chat", "messages": user("Hi")}, {"authorization": "Bearer b"}
    assert gateway.http.post("/v1/chat/completions", json=body, headers=headers).status_code == 429

    def refusals():
        found = [(line["key"], line["refusal"]) for line in gateway.events("request") if line["status"] == 429]
        return len(found) == 2 and found

    assert wait_until(refusals) == [("a", "overloaded"), ("b", "tokens_per_minute")]
    for reason in ("overloaded", "tokens_per_minute"):
        assert gateway.metric("gateway_refusals_total", model="chat", reason=reason) == 1
    assert gateway.metric("gateway_queue_seconds_count") == 2 and gateway.metric("gateway_queue_seconds_sum") > 0.1
    assert gateway.metric("gateway_prompt_tokens_sum") == prompt_tokens


def test_cached_tokens_that_an_engine_does_not_report_are_not_made_up(start_engine, start_gateway):
    engine = start_engine()
    engine.say("Hello.", cached_tokens=None)
    gateway = start_gateway(one_model(engine.backend()))
    assert gateway.chat().usage.prompt_tokens_details.cached_tokens is None
    message = gateway.post("/v1/messages", messages=user("Hi"), max_tokens=9).json()
    assert message["usage"]["cache_read_input_tokens"] is None
    assert gateway.client.responses.create(model="chat", input="Hi").usage.input_tokens_details.cached_tokens == 0
    engine.say("Hello.", cached_tokens=0)
    assert gateway.chat().usage.prompt_tokens_details.cached_tokens == 0
