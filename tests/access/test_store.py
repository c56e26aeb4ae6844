"""What every kind of store must do."""

import asyncio
import random

import pytest
from prometheus_client import CollectorRegistry, Counter

from gateway.access.redis_store import RedisStore
from gateway.access.store import PART_OVERHEAD, LocalStore, history_of
from gateway.config.schema import ResponsesConfig
from tests.support.redis_server import redis_server


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture(params=["memory", "file", pytest.param("redis", marks=pytest.mark.full)])
async def open_store(request, tmp_path, cleanup, registry):
    url = cleanup.enter_context(redis_server(tmp_path)) if request.param == "redis" else None
    stores, failures, evictions = [], *(Counter(name, "", registry=registry) for name in ("failures", "evictions"))

    def open_(name="stored", **settings):
        config = ResponsesConfig(**settings)
        if url:
            stores.append(RedisStore(config, url, failures, evictions, name))
        else:
            stores.append(LocalStore(config, tmp_path if request.param == "file" else None, evictions, name))
        return stores[-1]

    yield open_
    for store in stores:
        await store.close()


async def held(store, owner, names):
    return "".join([name for name in names if await store.get(owner, name, renew=False)])


async def test_an_entry_is_its_owners_alone(open_store):
    store = open_store()
    assert await store.put("a:b", {"x": b"\0\xff", "y": b"2"})
    for other in ("a", "b", ""):
        await store.delete(other, ["x", "y"])
        assert await held(store, other, "xy") == ""
    await store.delete("a:b", ["y", "z"])
    assert [await store.get("a:b", name, renew=True) for name in "xy"] == [b"\0\xff", None]


async def test_the_owner_that_holds_most_loses_its_oldest(open_store, registry):
    store = open_store(max_bytes=50)
    await store.put("quiet", {"q": b"." * 10})
    for name in "abcd":
        await store.put("busy", {name: b"." * 10})
    await store.get("busy", "a", renew=True)
    for name in "ef":
        assert await store.put("busy", {name: b"." * 10})
    assert (await held(store, "quiet", "q"), await held(store, "busy", "abcdef")) == ("q", "adef")
    assert registry.get_sample_value("evictions_total") == 2

    await store.delete("busy", ["a"])
    assert await store.put("new", {"m": b"." * 10, "n": b"." * 10})
    assert (await held(store, "new", "mn"), await held(store, "busy", "abcdef")) == ("mn", "ef")
    assert not await store.put("quiet", {"r": b"." * 40})


async def test_an_entry_expires_unless_it_is_renewed_and_its_room_comes_free(open_store, registry):
    store = open_store(ttl_seconds=1, max_bytes=30)
    await store.put("gone", {"g": b"." * 10})
    await store.put("a", {"x": b"." * 10})
    for _ in range(6):
        await asyncio.sleep(0.2)
        await store.get("a", "x", renew=True)
        await store.get("gone", "g", renew=False)
    assert await store.put("a", {"y": b"." * 20})
    assert (await held(store, "gone", "g"), await held(store, "a", "xy")) == ("", "xy")
    assert registry.get_sample_value("evictions_total") == 0


async def test_stores_of_other_names_share_nothing(open_store):
    one, other = open_store(max_bytes=10), open_store("turns", max_bytes=10)
    assert await one.put("a", {"x": b"1" * 10}) and await other.put("a", {"x": b"2" * 5, "y": b"3" * 5})
    assert await one.get_many("a", ["y", "x", "z"], renew=True) == [None, b"1" * 10, None]
    assert await other.get_many("a", [], renew=False) == []


async def test_a_history_outlives_the_entries_that_began_it(open_store):
    store = open_store(ttl_seconds=1)
    await store.put("a", {"x": b"1"}, history_of([b"p"]))
    await store.put("a", {"y": b"2"}, history_of([b"p", b"q"]))
    for _ in range(6):
        await asyncio.sleep(0.2)
        await store.get("a", "y", renew=True)
    await store.put("b", {"z": b"3"})
    assert [await store.get_with_history("a", name, renew=False) for name in "xy"] == [None, (b"2", b"pq")]


async def test_a_name_is_used_again_after_it_expired(open_store, registry):
    store = open_store(ttl_seconds=0.5, max_bytes=PART_OVERHEAD + 10)
    await store.put("a", {"x": b"old"}, history_of([b"p"]))
    await asyncio.sleep(0.6)
    assert await store.put("a", {"x": b"newer one"}, history_of([b"q"]))
    assert await store.get_with_history("a", "x", renew=False) == (b"newer one", b"q")
    assert registry.get_sample_value("evictions_total") == 0


@pytest.mark.parametrize("seed", range(3))
async def test_room_is_taken_for_exactly_what_entries_still_need(open_store, registry, seed):
    """Entries whose histories branch are put, replaced and deleted. Then the rest of the room is filled."""
    store, rng, expected = open_store(max_bytes=100_000), random.Random(seed), {}
    for _ in range(120):
        owner, name = rng.choice("ab"), rng.choice("uvwxyz")
        if rng.random() < 0.3:
            await store.delete(owner, [name])
            expected.pop((owner, name), None)
        else:
            value, parts = b"." * rng.randint(1, 3), rng.choices([b"p", b"q", b"pq"], k=rng.randrange(5))
            assert await store.put(owner, {name: value}, history_of(parts))
            expected[owner, name] = value, parts
    for (owner, name), (value, parts) in expected.items():
        assert await store.get_with_history(owner, name, renew=False) == (value, b"".join(parts))
    needed = {(owner, *parts[: at + 1]) for (owner, _), (_, parts) in expected.items() for at in range(len(parts))}
    used = sum(len(value) for value, _ in expected.values()) + sum(len(each[-1]) + PART_OVERHEAD for each in needed)
    assert await store.put("c", {"x": b"." * (100_000 - used)})
    assert registry.get_sample_value("evictions_total") == 0
    assert not await store.put("c", {"x": b"." * (100_000 - used), "y": b"."})
    assert await held(store, "c", "xy") == ""
