"""A Redis that is full, hangs, fails over, or cannot serve."""

import asyncio

import pytest
import redis
from prometheus_client import Counter

from gateway.access.buckets import MemoryBuckets, RedisBuckets
from gateway.access.redis import require_usable_redis
from gateway.access.redis_store import RedisStore
from gateway.access.store import StoreUnavailableError, history_of
from gateway.config.schema import ResponsesConfig
from gateway.types.errors import SetupError
from tests.support.process import Gateway, free_port, one_model, wait_until
from tests.support.redis_server import Relay, contents, port_of, redis_server

pytestmark = pytest.mark.full
RIGHTS = "~verbatim-gateway:* +@read +@write +@scripting +@connection +time"


@pytest.fixture
def url(tmp_path, cleanup):
    return cleanup.enter_context(redis_server(tmp_path))


@pytest.fixture
def client(url, cleanup):
    return cleanup.enter_context(redis.from_url(url))


@pytest.fixture
async def relay(url):
    async with Relay(url) as relay:
        yield relay


def counter():
    return Counter("count", "", registry=None)


@pytest.fixture
async def store(relay):
    yield (store := RedisStore(ResponsesConfig(), relay.url, counter(), counter()))
    await store.close()


@pytest.fixture
async def buckets(relay):
    yield (buckets := RedisBuckets(relay.url, MemoryBuckets(), counter()))
    await buckets.close()


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def test_a_full_redis_refuses_writes_and_nothing_else(store, client):
    await store.put("bob", {"x": b"1", "y": b"2"}, history_of([b"text"]))
    client.config_set("maxmemory", 1)
    with pytest.raises(StoreUnavailableError):
        await store.put("ada", {"z": b"3"})
    assert await store.get_with_history("bob", "y", renew=True) == (b"2", b"text")
    await store.delete("bob", ["y"])
    assert await store.get_many("bob", ["x", "y"], renew=True) == [b"1", None]


@pytest.mark.parametrize("held", ["requests", "replies"])
async def test_a_put_that_timed_out_keeps_nothing(store, relay, client, held):
    await store.put("ada", {"x": b"1"})
    await store.delete("ada", ["x"])
    client.config_resetstat()
    getattr(relay, held).clear()
    with pytest.raises(StoreUnavailableError):
        await store.put("ada", {"y": b"secret"}, history_of([b"secret"]))
    assert (b"secret" in contents(client)) == (held == "replies")
    getattr(relay, held).set()
    await until(lambda: client.info("commandstats").get("cmdstat_evalsha", {}).get("calls") == 2)
    assert b"secret" not in contents(client)
    assert ("cmdstat_set" in client.info("commandstats")) == (held == "replies")  # not even for a moment


async def test_a_charge_outlives_its_request(buckets, relay, client):
    relay.requests.clear()
    charge = asyncio.create_task(buckets.spend("tokens", 50, 60))
    await asyncio.sleep(0.01)
    charge.cancel()
    relay.requests.set()
    await buckets.close()
    assert charge.cancelled() and client.ttl("verbatim-gateway:tokens") > 40


async def test_the_first_calls_after_a_failover_reach_the_new_primary(store, buckets, relay, client, tmp_path, cleanup):
    def use(name):
        return asyncio.gather(store.put("ada", {name: name.encode()}), buckets.spend(name, 50, 60))

    await asyncio.gather(*map(use, "abc"))  # several connections
    relay.target = cleanup.enter_context(redis_server(tmp_path))
    client.replicaof("127.0.0.1", port_of(relay.target))
    await asyncio.gather(*map(use, "xyz"))
    with redis.from_url(relay.target) as primary:
        assert primary.exists(*(f"verbatim-gateway:{key}" for n in "xyz" for key in (n, f"stored:{n}:ada"))) == 6


async def test_the_cost_of_a_put_does_not_grow_with_what_is_stored(store, client):
    async def commands():
        client.config_resetstat()
        await store.put("ada", {"x": b"1"})
        return client.info("stats")["total_commands_processed"]

    await commands()
    alone = await commands()
    for number in range(200):
        await store.put(f"owner{number}", {"x": b"1"})
        await store.put("ada", {f"x{number}": b"1"})
    assert await commands() == alone


async def test_a_long_history_and_many_names_each_take_one_round_trip(store, client):
    parts, names = [b"%d," % number for number in range(2000)], [str(number) for number in range(1000)]
    await store.put("ada", dict.fromkeys(names, b"1"), history_of(parts))
    for _ in range(2):  # the first time loads the scripts
        client.config_resetstat()
        assert await store.get_with_history("ada", "999", renew=True) == (b"1", b"".join(parts))
        assert await store.get_many("ada", names, renew=True) == [b"1"] * 1000
    assert client.info("commandstats")["cmdstat_evalsha"]["calls"] == 2


async def test_text_expires_with_no_further_request(url, client):
    store = RedisStore(ResponsesConfig(ttl_seconds=0.5), url, counter(), counter())
    await store.put("ada", {"x": b"secret"}, history_of([b"secret"]))
    await store.close()
    assert contents(client).count(b"secret") == 2
    await until(lambda: b"secret" not in contents(client))


def as_user(url, client, rights):
    client.execute_command("ACL", "SETUSER", "gateway", "on", ">word", *rights.split())
    return url.replace("//", "//gateway:word@")


async def test_the_documented_rights_are_enough(url, client):
    require_usable_redis(url := as_user(url, client, RIGHTS))
    assert client.dbsize() == 0
    store = RedisStore(ResponsesConfig(max_bytes=300), url, counter(), counter())
    for name in "xy":
        assert await store.put("ada", {name: b"1"}, history_of([name.encode()]))
    assert await store.get_with_history("ada", "y", renew=True) == (b"1", b"y")
    await store.close()


@pytest.mark.parametrize(
    ("rights", "cause"),
    [("-time", "command TIME"), ("-@hash", "command HSET"), ("-@scripting", "evalsha"), ("resetkeys", "key")],
)
def test_the_start_names_a_missing_right(url, client, rights, cause):
    with pytest.raises(SetupError, match=f"Redis refuses .*{cause}.* The gateway needs"):
        require_usable_redis(as_user(url, client, f"{RIGHTS} {rights}"))


def test_the_start_refuses_a_wrong_password_and_a_replica_but_not_an_outage(url, client):
    require_usable_redis(f"redis://127.0.0.1:{free_port()}")
    client.config_set("maxmemory", 1)
    require_usable_redis(url)
    client.config_set("maxmemory", 0)
    with pytest.raises(SetupError, match="invalid username-password"):
        require_usable_redis(url.replace("//", "//nobody:wrong@"))
    client.replicaof("127.0.0.1", free_port())
    with pytest.raises(SetupError, match="read only replica"):
        require_usable_redis(url)


def test_the_start_refuses_a_cluster(tmp_path, cleanup, start_engine):
    urls, bus_ports = [], [free_port(), free_port()]
    for port, slots in zip(bus_ports, [(0, 8191), (8192, 16383)], strict=True):
        options = ["--cluster-enabled", "yes", "--cluster-config-file", f"{port}.conf", "--cluster-port", port]
        urls.append(cleanup.enter_context(redis_server(tmp_path, *options)))
        node = cleanup.enter_context(redis.from_url(urls[-1]))
        node.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
    node.execute_command("CLUSTER MEET", "127.0.0.1", port_of(urls[0]), bus_ports[0])
    for url in urls:
        with redis.from_url(url) as node:
            wait_until(lambda: node.execute_command("CLUSTER INFO")["cluster_state"] == "ok")
        with pytest.raises(SetupError, match="a node of a Redis cluster"):
            require_usable_redis(url)
    with pytest.raises(AssertionError, match="a node of a Redis cluster"):
        Gateway(tmp_path / "gateway", one_model(start_engine().backend()) | {"redis_url": url}).stop()
