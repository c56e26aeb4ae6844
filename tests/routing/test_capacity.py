"""An engine that is full does not look idle, though nobody has told the gateway its limit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bench.mock.slots import Slots
from tests.support.engines import text_of
from tests.support.process import one_model, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, in_background
from tests.support.sockets import open_request, status_of
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
STREAM, WHOLE = {"stream": True, "max_tokens": 4000}, {"max_tokens": 200}


@pytest.fixture
def clients():
    """Opens requests by name, and closes those that are left."""
    with ExitStack() as stack:

        def open_all(gateway, names, **body):
            return {name: stack.enter_context(open_request(gateway, f"<{name}>", **body)) for name in names}

        yield open_all


def engine_of(start_engine, slots):
    engine = start_engine()
    engine.slots = Slots(slots)
    engine.say(" la", ends=False, delay=0.5)
    return engine


def resize(engine, slots):
    async def in_its_loop():
        engine.slots.resize(slots)

    in_background(in_its_loop())


def names_in(engine, bodies):
    prompts = (engine.tokenizer.decode(body["prompt"]) for body in list(bodies))
    return [prompt.partition("<")[2].partition(">")[0] for prompt in prompts if "<" in prompt]


def numbered(count):
    return map(str, range(count))


def settles(gateway, engine, *, running, waiting, queued):
    def now():
        return engine.slots.running, len(engine.slots.waiting), gateway.metric("gateway_queued_requests")

    wait_until(lambda: now() == (running, waiting, queued), what=f"{running, waiting, queued} from {now()}")


@pytest.mark.parametrize("body", [STREAM, WHOLE], ids=["streamed", "whole"])
def test_a_burst_waits_in_our_queue_and_an_urgent_request_gets_the_next_slot(
    start_engine, start_gateway, clients, body
):
    engine = engine_of(start_engine, 4)
    gateway = start_gateway(one_model(engine.backend()))
    low = clients(gateway, numbered(4), priority=10, **body)
    settles(gateway, engine, running=4, waiting=0, queued=0)
    clients(gateway, map(str, range(4, 30)), priority=10, **body)
    settles(gateway, engine, running=4, waiting=1, queued=25)
    wait_until(lambda: gateway.metric("gateway_capacity_requests") == 5)

    clients(gateway, ["urgent"], **body)
    wait_until(lambda: "urgent" in names_in(engine, engine.requests))
    settles(gateway, engine, running=4, waiting=1, queued=26)
    low["0"].close()
    wait_until(lambda: names_in(engine, engine.started)[4:] == ["urgent"])
    assert gateway.metric("gateway_failovers_total") == 0 and not gateway.events("backend_failed")


def test_what_was_called_back_is_served_whole_in_order_and_billed_once(start_engine, start_gateway, clients):
    engine = engine_of(start_engine, 1)
    engine.say("Hello.")
    gateway = start_gateway(one_model(engine.backend()))
    engine.frozen, connections = True, {}
    for count, name in enumerate(numbered(6), 1):
        connections |= clients(gateway, [name], stream=True)
        wait_until(lambda: sum(gateway.metric(f"gateway_{n}_requests") for n in ("queued", "in_flight")) == count)  # noqa: B023
    settles(gateway, engine, running=1, waiting=1, queued=4)
    engine.frozen = False
    assert [status_of(each) for each in connections.values()] == [200] * 6
    assert names_in(engine, engine.started) == list(connections)
    gateway.wait_for_event("request", count=6)
    assert gateway.metric("gateway_tokens_total", kind="prompt") == 6 * len(engine.requests[0]["prompt"])


def test_what_was_called_back_is_whole_when_its_replica_dies_and_a_client_leaves(start_engine, start_gateway, clients):
    text, engines = "One two three four five six.", [engine_of(start_engine, 2) for _ in range(2)]
    gateway = start_gateway(one_model(*(engine.backend() for engine in engines)))
    gateway.wait_for_states("ready", "ready")
    for engine in engines:
        engine.script = engine.going_on_with(text)
        engine.frozen = True

    def ask(number):
        if number % 2:
            return text_of(gateway.chat(f"<{number}>", stream=True))
        return gateway.chat(f"<{number}>", max_tokens=20).choices[0].message.content

    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(ask, range(16))
        try:
            wait_until(lambda: gateway.metric("gateway_queued_requests") >= 8)
            leaving = clients(gateway, ["left"], stream=True)
            wait_until(lambda: gateway.metric("gateway_open_requests") == 17)
            leaving["left"].close()
            gateway.wait_for_event("request")
            engines[0].stop()
        finally:
            for engine in engines:
                engine.frozen = False
        assert list(replies) == [text] * 16
    gateway.wait_for_event("request", count=17)
    billed = sorted(line.get("completion_tokens", 0) for line in gateway.events("request"))
    assert billed == [0, *[len(engines[1].encode(text)) + 1] * 16]


def test_the_limit_is_followed_up_and_down(start_engine, start_gateway, clients):
    engine = engine_of(start_engine, 2)
    gateway = start_gateway(one_model(engine.backend()))
    connections = clients(gateway, numbered(30), **STREAM)
    settles(gateway, engine, running=2, waiting=1, queued=27)
    resize(engine, 12)
    settles(gateway, engine, running=12, waiting=2, queued=16)
    resize(engine, 3)
    for name in names_in(engine, engine.started)[:9]:
        connections[name].close()
    settles(gateway, engine, running=3, waiting=1, queued=17)


def test_a_large_engine_is_filled_beyond_what_was_assumed(start_engine, start_gateway, clients):
    engine = engine_of(start_engine, 1000)
    engine.say(" la", ends=False, delay=2)
    gateway = start_gateway(one_model(engine.backend()))
    clients(gateway, numbered(300), **STREAM)
    settles(gateway, engine, running=300, waiting=0, queued=0)
    assert len(engine.requests) == 300


def test_the_next_tier_takes_what_a_full_engine_leaves_waiting(start_engine, start_gateway, clients):
    engine, spill = engine_of(start_engine, 2), engine_of(start_engine, 100)
    gateway = start_gateway(one_model(engine.backend(), spill.backend(name="spill", tier=1)))
    gateway.wait_for_states("ready", "ready")
    clients(gateway, numbered(10), **STREAM)
    settles(gateway, engine, running=2, waiting=1, queued=0)
    wait_until(lambda: spill.slots.running == 7)


def test_two_gateways_each_keep_their_own_waiting(start_engine, start_gateway, clients):
    engine = engine_of(start_engine, 4)
    gateways = [start_gateway(one_model(engine.backend())) for _ in range(2)]
    for gateway in gateways:
        clients(gateway, numbered(15), **STREAM)
    wait_until(lambda: sum(gateway.metric("gateway_queued_requests") for gateway in gateways) == 24)
    wait_until(lambda: (engine.slots.running, len(engine.slots.waiting)) == (4, 2))


def test_requests_that_wait_for_an_adapters_turn_do_not_show_a_full_engine(start_engine, start_gateway):
    engine = start_engine()
    engine.say("One two", delay=1)
    engine.metrics_page = 'vllm:num_requests_waiting 9\nvllm:num_requests_waiting_by_reason{reason="deferred"} 9\n'
    gateway = start_gateway(one_model(engine.backend()))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: gateway.post(max_tokens=9).status_code, range(3))) == [200] * 3
    assert len(engine.requests) == 3 and gateway.replicas()[0]["capacity"] == 256


def test_two_gateways_before_a_small_tgi_turn_nobody_away(cleanup, start_gateway):
    tgi = cleanup.enter_context(TgiServer(max_concurrent_requests=2))
    tgi.say("One, two, three.", delay=0.03)
    gateways = [start_gateway(one_model(tgi.backend(), routing={"max_attempts": 1})) for _ in range(2)]
    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(lambda n: gateways[n % 2].post(stream=n % 4 < 2, max_tokens=20), range(16))
        assert [(reply.status_code, "error" in reply.text) for reply in replies] == [(200, False)] * 16
    assert len(tgi.requests) > 16  # some were refused
    assert not any(gateway.metric("gateway_failovers_total") for gateway in gateways)


def test_a_refused_request_keeps_its_place_until_the_queues_deadline(start_engine, start_gateway, clients):
    engine = start_engine()
    engine.script = Script(status=429)
    config = one_model(engine.backend(max_concurrency=1))
    config["models"].append(config["models"][0] | {"name": "hasty", "routing": {"queue_timeout_seconds": 0.6}})
    gateway = start_gateway(config)
    gateway.wait_for_states("ready", "ready")
    assert error_of(gateway.post(model="hasty"), 429)["code"] == "rate_limit_exceeded"
    connections = clients(gateway, ["first"])
    wait_until(lambda: "first" in names_in(engine, engine.requests))
    connections |= clients(gateway, ["second"])
    wait_until(lambda: names_in(engine, engine.requests).count("first") > 4)
    engine.say("Hello.")
    assert [status_of(each) for each in connections.values()] == [200, 200]
    assert names_in(engine, engine.started) == ["first", "second"]
