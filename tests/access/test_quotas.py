"""A key's quotas and its expiry, and the time limit of a request."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import redis
from prometheus_client import Counter

from gateway.access.quota_file import QuotaFile
from gateway.access.quotas import Quotas
from gateway.access.redis import RedisScripts
from gateway.config.schema import KeyConfig
from gateway.types.errors import ApiError, SetupError
from tests.support.process import Gateway, one_model, stream_events, user, wait_until
from tests.support.redis_server import Relay, redis_server
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine

KEY = KeyConfig(name="trial", key="sk", tokens_per_day=100, tokens_per_month=1000)
NOON = datetime(2027, 3, 31, 12, tzinfo=UTC)
KEYS = [
    {"name": "ops", "key": "ops", "admin": True},
    {"name": "day", "key": "day", "tokens_per_day": 50, "requests_per_minute": 100, "expires": "2999-03-31"},
    {"name": "month", "key": "month", "tokens_per_day": 1, "tokens_per_month": 1},
    {"name": "leaver", "key": "leaver", "tokens_per_day": 10**6},
    {"name": "queued", "key": "queued", "tokens_per_day": 1},
    {"name": "capped", "key": "capped", "tokens_per_day": 1, "max_concurrency": 1},
    {"name": "gone", "key": "gone", "admin": True, "expires": "2020-01-31"},
]


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    with ScriptedEngine() as engine:
        config = one_model(engine.backend(max_concurrency=1)) | {"keys": KEYS, "quota_file": "state/quotas.db"}
        config["aliases"] = [{"name": "safe", "to": "chat", "fallbacks": ["spare"]}]
        config["models"].append(config["models"][0] | {"name": "spare"})
        with Gateway(tmp_path_factory.mktemp("quotas"), config, key="ops") as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


@pytest.fixture
def gateway(_pair):
    _pair[1].script = Script()
    return _pair[0]


def chat(gateway, key, **body):
    return gateway.client_for(key).chat.completions.create(**{"model": "chat", "messages": user("Hi"), **body})


def standing(gateway, key):
    return gateway.http.get("/v1/key", headers={"authorization": f"Bearer {key}"}).json()


def test_a_spent_quota_is_refused_once_and_the_key_can_see_why(gateway):
    used = sum(chat(gateway, "day").usage.total_tokens for _ in range(2))
    with pytest.raises(openai.RateLimitError) as caught:
        gateway.client_for("day").with_options(max_retries=2).responses.create(model="safe", input="Hi")
    assert (caught.value.code, caught.value.type) == ("insufficient_quota", "insufficient_quota")
    assert gateway.metric("gateway_refusals_total", model="chat", reason="tokens_per_day") == 1
    shown, tomorrow = standing(gateway, "day"), datetime.now(UTC) + timedelta(1)
    resets = f"{tomorrow:%Y-%m-%d}T00:00:00Z"
    assert shown["tokens_per_day"] == {"limit": 50, "used": used, "remaining": 0, "resets": resets}
    assert (shown["name"], shown["expires"], shown["tokens_per_month"]) == ("day", "2999-03-31T23:59:59Z", None)
    assert shown["requests_per_minute"]["limit"] == 100 and 97 <= shown["requests_per_minute"]["remaining"] <= 100


def test_of_two_spent_quotas_the_one_that_lasts_longer_is_named(gateway):
    chat(gateway, "month")
    with pytest.raises(openai.RateLimitError, match="1 tokens a month"):
        chat(gateway, "month")
    assert gateway.metric("gateway_refusals_total", reason="tokens_per_month") == 1


def test_a_client_that_leaves_has_used_its_tokens(gateway, _pair):
    _pair[1].script = Script(ends=False, delay=0.01)
    with chat(gateway, "leaver", stream=True) as stream:
        next(stream), next(stream)
    (line,) = wait_until(lambda: [each for each in gateway.events("request") if each["key"] == "leaver"])
    assert (
        standing(gateway, "leaver")["tokens_per_day"]["used"] == line["prompt_tokens"] + line["completion_tokens"] > 0
    )


def test_an_expired_key_is_told_so_and_reads_no_series(gateway):
    with pytest.raises(openai.AuthenticationError, match="expired on 2020-01-31 at 23:59:59 UTC"):
        chat(gateway, "gone")
    wait_until(lambda: [e for e in gateway.events("request") if (e["key"], e["error"]) == ("gone", "expired_api_key")])
    assert "gateway_key_" not in gateway.http.get("/metrics", headers={"authorization": "Bearer gone"}).text


@pytest.mark.parametrize(("key", "name"), [("leaver", "leaver"), ("stranger", None)])
def test_an_unknown_route_is_logged_with_its_key(gateway, key, name):
    reply = gateway.http.post("/key/generate", headers={"authorization": f"Bearer {key}"})
    (line,) = wait_until(lambda: [e for e in gateway.events("request") if e["id"] == reply.headers["x-request-id"]])
    assert (line["route"], line["key"], line["status"], line["error"]) == ("/key/generate", name, 404, "unknown_url")
    assert "generate" not in gateway.http.get("/metrics").text.replace("generated", "")


@pytest.fixture
async def quotas_in(tmp_path):
    made = []

    def make(name, url=None, now=lambda: NOON):
        scripts = url and RedisScripts(url, 0.5, Counter("count", "", registry=None))
        made.append(Quotas(QuotaFile(tmp_path / name), scripts, now))
        return made[-1]

    yield make
    for quotas in made:
        await quotas.close()


async def used(quotas):
    """In the month, and in the day."""
    return [quota.used for quota in await quotas.of(KEY)]


async def test_a_day_and_a_month_begin_at_midnight_in_utc(quotas_in):
    now = datetime(2027, 12, 30, 23, 59, 59, tzinfo=UTC)
    quotas = quotas_in("a", now=lambda: now)
    await quotas.charge("trial", 7)
    assert [f"{quota.resets:%F %T}" for quota in await quotas.of(KEY)] == ["2028-01-01 00:00:00", "2027-12-31 00:00:00"]
    for step, expected in ((0, [7, 7]), (1, [7, 0]), (86_400, [0, 0])):
        now += timedelta(seconds=step)
        assert await used(quotas) == expected


async def test_a_file_of_version_1_opens_and_a_later_one_is_left_alone(quotas_in, tmp_path):
    sample = Path(__file__).with_name("quotas-1.sql").read_text()
    for name, script in (("old", sample), ("new", sample + "PRAGMA user_version = 2;")):
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.executescript(script)
    await (quotas := quotas_in("old")).charge("trial", 1)
    assert await used(quotas) == [941, 46]
    before = (tmp_path / "new").read_bytes()
    with pytest.raises(SetupError, match="its format is version 2"):
        quotas_in("new").open()
    assert (tmp_path / "new").read_bytes() == before


async def test_while_the_file_fails_the_key_is_refused_and_no_use_is_lost(quotas_in, tmp_path):
    (tmp_path / "folder").touch()
    await (quotas := quotas_in("folder/a")).charge("trial", 7)
    with pytest.raises(ApiError, match="cannot count"):
        await used(quotas)
    (tmp_path / "folder").unlink()
    assert await used(quotas) == [7, 7]


@pytest.mark.full
@pytest.mark.parametrize("held", ["requests", "replies"])
async def test_an_outage_of_redis_loses_and_doubles_nothing(quotas_in, tmp_path, cleanup, held):
    url = cleanup.enter_context(redis_server(tmp_path))
    async with Relay(url) as relay:
        cut_off, other = quotas_in("a", relay.url), quotas_in("b", url)
        await other.charge("trial", 20)
        await cut_off.charge("trial", 1)
        getattr(relay, held).clear()
        for _ in range(3):
            await cut_off.charge("trial", 5)
        assert await used(cut_off) == [36, 36]
        getattr(relay, held).set()
        async with asyncio.timeout(30):  # with no further request to the gateway that was cut off
            while await used(other) != [36, 36]:
                await asyncio.sleep(0.1)
        cleanup.enter_context(redis.from_url(url)).flushall()
        assert await used(other) == await used(cut_off) == await used(quotas_in("c", url)) == [36, 36]


def kill(gateway):
    for process in [parent := psutil.Process(gateway.process.pid), *parent.children(recursive=True)]:
        process.kill()
    gateway.process.wait()


@pytest.mark.full
def test_no_file_is_made_without_a_quota_and_neither_a_reload_nor_a_kill_resets_one(
    start_engine, start_gateway, tmp_path
):
    config = one_model(start_engine().backend()) | {"keys": [entry := {"name": "a", "key": "none"}]}
    options = {"env": {"XDG_STATE_HOME": str(state := tmp_path / "state")}}
    gateway = start_gateway(config, **options)
    gateway.chat()
    assert standing(gateway, "none")["tokens_per_day"] is None and not state.exists()
    total = 0
    for count, limit in enumerate((1000, 2000), 1):
        entry["tokens_per_day"] = limit
        gateway.write_config(config)
        gateway.wait_for_event("reloaded", count=count)
        total += gateway.chat().usage.total_tokens
    kill(gateway)
    assert standing(start_gateway(config, **options), "none")["tokens_per_day"]["used"] == total
    assert (state / "verbatim-gateway/quotas.db").exists()


@pytest.mark.full
@pytest.mark.timeout(600)
def test_two_gateways_and_a_restart_overrun_a_quota_by_no_more_than_was_running(
    start_engine, start_gateway, tmp_path, cleanup
):
    limit, clients, engine = 6000, 8, start_engine()
    engine.script = Script(delay=0.01)
    config = one_model(engine.backend()) | {"keys": [{"name": "a", "key": "none", "tokens_per_day": limit}]}
    config |= {"server": {"workers": 2}, "redis_url": cleanup.enter_context(redis_server(tmp_path))}

    def start(number):
        gateway = start_gateway(config | {"quota_file": str(tmp_path / f"{number}.db")})
        gateway.wait_for_event("ready", 200, count=2)
        return gateway

    def ask(number, times):
        """Each request on a new connection, so that all workers get some."""
        for _ in range(times):
            try:
                body, headers = {"model": "chat", "messages": user("Hi")}, {"authorization": "Bearer none"}
                reply = httpx.post(
                    f"{gateways[number % 2].url}/chat/completions", json=body, headers=headers, timeout=60
                )
            except httpx.TransportError:
                return "cut"
            if reply.status_code != 200:
                return reply.json()["error"]["code"]
            replies.append(reply.json()["usage"]["total_tokens"])
        return "served"

    gateways, replies = [start(0), start(1)], []
    with ThreadPoolExecutor(clients) as threads:
        first = threads.map(ask, range(clients), [12] * clients)
        wait_until(lambda: len(replies) >= 2 * clients, 120)
        kill(gateways[0])
        assert "cut" in list(first) and sum(replies) < limit
        gateways[0] = start(0)
        assert set(threads.map(ask, range(clients), [200] * clients)) == {"insufficient_quota"}
    (counted,) = {standing(gateway, "none")["tokens_per_day"]["used"] for gateway in gateways}
    print(f"{sum(replies)} tokens served and {counted} counted, of {limit}, at {replies[0]} a request")
    assert sum(replies) <= counted and limit <= counted < limit + clients * replies[0]


@pytest.mark.full
def test_a_time_limit_bounds_a_stream_and_the_wait_behind_it(start_engine, start_gateway):
    engine = start_engine()
    config = one_model(engine.backend(max_concurrency=1)) | {"server": {"request_timeout_seconds": 2}}
    config["models"].append(config["models"][0] | {"name": "spare"})
    config["aliases"] = [{"name": "safe", "to": "chat", "fallbacks": ["spare"]}]
    gateway = start_gateway(config)
    gateway.wait_for_states("ready", "ready")
    assert gateway.post().status_code == 200
    engine.script, began = Script(ends=False, delay=0.05), time.monotonic()
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(gateway.post, stream=True)
        wait_until(lambda: engine.running)
        queued = gateway.post(model="safe", n=2)
    assert stream_events(stream.result())[-1]["error"]["code"] == error_of(queued, 504)["code"] == "request_timeout"
    assert queued.headers["x-should-retry"] == "false" and time.monotonic() - began >= 2
    wait_until(lambda: not engine.running)


@pytest.mark.parametrize("key", ["queued", "capped"])
def test_requests_that_wait_are_refused_once_the_quota_is_spent(_pair, key):
    gateway, engine = _pair
    engine.script, headers = Script(delay=0.1), {"authorization": f"Bearer {key}"}
    body = {"model": "chat", "messages": user("Hi")}
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda _: gateway.http.post("/v1/chat/completions", json=body, headers=headers), range(8))
    statuses = sorted(reply.status_code for reply in replies)
    assert statuses[0] == 200 and statuses[2:] == [429] * 6  # the second may start as the first is charged
