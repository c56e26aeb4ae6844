"""A key's `max_concurrency`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gateway.access.places import Places
from gateway.telemetry.metrics import Metrics
from tests.support.process import one_model, wait_until
from tests.support.redis_server import redis_server
from tests.support.replies import error_of
from tests.support.retrieval import MINILM
from tests.support.scripted_pooler import ScriptedPooler
from tests.support.sockets import open_request, status_of

pytestmark = pytest.mark.full
KEYS = [{"name": "job", "key": "job", "max_concurrency": 2, "admin": True}, {"name": "other", "key": "other"}]


def in_line(*gateways):
    return sum(gateway.metric("gateway_capped_requests") for gateway in gateways)


def test_a_keys_further_requests_wait_their_turn_and_hold_up_nobody(cleanup, start_engine, start_gateway):
    engine, pooler = start_engine(), cleanup.enter_context(ScriptedPooler())
    config = one_model(engine.backend(max_concurrency=3), routing={"queue_size": 1}) | {"keys": KEYS}
    hasty = {"name": "embed", "model": MINILM, "backends": [pooler.backend()]}
    config["models"].append(hasty | {"routing": {"queue_timeout_seconds": 0.3}})
    config["models"].append({"name": "hosted", "upstream": {"url": f"{pooler.url}/v1", "model": "theirs"}})
    gateway = start_gateway(config, key="job")
    gateway.wait_for_states("ready", "ready")
    engine.frozen = True
    connections = [open_request(gateway, key="job") for _ in range(10)]
    wait_until(lambda: in_line(gateway) == 10 and engine.running == 2)
    assert gateway.metric("gateway_queued_requests") == 0
    connections.pop().close()
    wait_until(lambda: in_line(gateway) == 9)
    with open_request(gateway, key="job", model="hosted"):
        wait_until(lambda: in_line(gateway) == 10)
    wait_until(lambda: in_line(gateway) == 9)

    refused = gateway.post("/v1/embeddings", model="embed", input="Hi")
    assert "may run 2 generations at once" in error_of(refused, 429)["message"] and not pooler.requests
    wait_until(lambda: gateway.metric("gateway_refusals_total", model="embed", reason="max_concurrency") == 1)
    connections.append(open_request(gateway, key="other"))
    wait_until(lambda: engine.running == 3)
    engine.frozen = False
    assert [status_of(each) for each in connections] == [200] * 10

    engine.say("One, two.", delay=0.02)
    engine.most_running = 0
    assert len(gateway.post(n=7).json()["choices"]) == 7 and engine.most_running == 2


def test_workers_share_the_places_and_a_killed_one_loses_its_own(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()) | {"keys": KEYS, "server": {"workers": 2}}, key="job")
    gateway.wait_for_event("ready", 120, count=2)
    children = psutil.Process(gateway.process.pid).children()
    first, second = (child for child in children if "spawn_main" in " ".join(child.cmdline()))
    engine.frozen, engine.most_running = True, 0
    second.suspend()
    doomed = [open_request(gateway, key="job") for _ in range(2)]
    wait_until(lambda: engine.running == 2)
    first.suspend()
    second.resume()
    gateway.http.headers["connection"] = "close"
    waiting = [open_request(gateway, key="job") for _ in range(3)]
    wait_until(lambda: in_line(gateway) == 5)
    assert engine.most_running == 2
    first.kill()
    engine.frozen = False
    assert [status_of(each) for each in waiting] == [200] * 3
    for connection in doomed:
        connection.close()


def test_gateways_share_the_places_through_redis_and_outlive_it(start_engine, start_gateway, tmp_path):
    engine = start_engine()
    engine.say("One, two.", delay=0.03)

    def most_at_once(gateways):
        engine.most_running = 0
        with ThreadPoolExecutor(12) as threads:
            assert set(threads.map(lambda each: each.post().status_code, gateways * 6)) == {200}
        return engine.most_running

    with redis_server(tmp_path) as url:
        config = one_model(engine.backend()) | {"keys": KEYS, "redis_url": url}
        gateways = [start_gateway(config, key="job") for _ in range(2)]
        assert most_at_once(gateways) == 2
    assert most_at_once(gateways[:1]) == 2


async def test_a_keys_running_count_is_read_from_any_gateway(tmp_path):
    metrics, here, there = Metrics(), Places(), Places()
    with redis_server(tmp_path) as url:
        for places in (here, there):
            places.share_through(url, metrics.redis_failures)
        async with here.hold("job", 1, 30, metrics.places) as has_place:
            async with there.hold("job", 1, 0.1, metrics.places) as has_another:
                assert (has_place, has_another) == (True, False)
            assert [await there.running(key, 1) for key in ("job", "other")] == [1, 0]
        await asyncio.gather(here.close(), there.close())
        assert await there.running("job", 1) == 0
        await there.close()
