"""Where turns are kept, for how long, and who can read them."""

import time
from array import array

import msgspec
import pytest
import redis

from gateway.types.turn import KeptTurn
from tests.support.process import one_model, wait_until
from tests.support.redis_server import contents, redis_server
from tests.support.reloads import reload
from tests.turns.talk import Talk, oddly_split

SECRET = "The code is swordfish."


@pytest.fixture
def engine(start_engine):
    engine = start_engine()
    engine.say(oddly_split(engine, SECRET))
    return engine


def _answered(gateway, opening="Hi"):
    talk = Talk(gateway, opening)
    talk.ask()
    return talk.answer()


def _turns_of(talk):
    return talk.gateway.http.post("/tokenize", json=talk.body()).headers["x-gateway-turns"]


@pytest.mark.full
def test_gateways_share_turns_through_a_redis_that_can_neither_read_nor_forge_them(
    engine, start_gateway, cleanup, tmp_path
):
    url = cleanup.enter_context(redis_server(tmp_path))
    first, second = (start_gateway(one_model(engine.backend()) | {"redis_url": url}) for _ in range(2))
    talk = _answered(first)
    talk.gateway = second
    talk.ask()
    assert (talk.extends, talk.turns) == (True, "1/1")

    store = cleanup.enter_context(redis.from_url(url))
    stored = contents(store)
    assert stored
    assert not any(plain in stored for plain in (b"swordfish", b"assistant", array("I", talk.ids[:4]).tobytes()))
    forged = msgspec.msgpack.encode(KeptTurn(before=[""], packed_ids=b"\1\0\0\0", context=b"", prompt_checksum=0))
    for name in store.scan_iter(_type="string"):
        if len(store.get(name)) > 100:
            store.set(name, forged)
    assert _turns_of(talk.answer()).startswith("0/2")


@pytest.mark.full
def test_a_failed_store_costs_only_exactness(engine, start_gateway, cleanup, tmp_path):
    url = cleanup.enter_context(redis_server(tmp_path))
    talk = _answered(start_gateway(one_model(engine.backend()) | {"redis_url": url}))
    cleanup.enter_context(redis.from_url(url)).client_pause(3000)
    assert talk.ask()["content"] == SECRET
    assert talk.turns == "0/1; store_unavailable"
    talk.messages = talk.messages[:-1]
    wait_until(lambda: _turns_of(talk) == "1/1")


@pytest.mark.full
def test_workers_share_turns(engine, start_gateway):
    gateway = start_gateway(one_model(engine.backend()) | {"server": {"workers": 2}})
    gateway.wait_for_event("ready", count=2)
    talk = Talk(gateway)
    talk.headers = {"connection": "close"}
    for _ in range(12):
        talk.ask()
        assert talk.extends
        talk.answer()


def test_turns_are_bounded_in_bytes_and_time_and_can_be_turned_off(engine, start_gateway):
    config = one_model(engine.backend()) | {"turns": {"max_bytes": 20_000, "ttl_seconds": 2}}
    gateway = start_gateway(config)
    talks = [_answered(gateway, f"Number {number}") for number in range(30)]
    assert [_turns_of(talks[0]), _turns_of(talks[-1])] == ["0/1; unknown", "1/1"]
    assert gateway.metric("gateway_store_evictions_total")
    time.sleep(2.1)
    assert _turns_of(talks[-1]) == "0/1; unknown"

    talk = _answered(gateway)
    reload(gateway, config | {"turns": config["turns"] | {"keep": False}})
    assert _turns_of(talk) == "0/1; off"


def test_a_turn_of_format_version_1_still_opens():
    stored = (
        b"\x85\xa7version\x01\xa6before\x93\xa2Hi\xa3<a>\xa0\xaapacked_ids\xc4\x08\x05\0\0\0\x07\0\0\0"
        b"\xa7context\xc4\x01c\xafprompt_checksum\x09"
    )
    turn = msgspec.msgpack.decode(stored, type=KeptTurn)
    assert (turn.before, turn.ids, turn.is_closed) == (["Hi", "<a>", ""], [5, 7], True)
