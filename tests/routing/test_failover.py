from itertools import islice

import openai
import pytest

from tests.support.counting import TEXT, counting
from tests.support.process import Gateway, one_model, stream_events, wait_until
from tests.support.replies import error_of
from tests.support.scripted import APART, Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
ROUTING = {"token_timeout_seconds": 1.5, "health_interval_seconds": 0.3}


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with ScriptedEngine() as first, ScriptedEngine(context=16_384) as second:
        pair = [first.backend(name="first"), second.backend(name="second", tier=1)]
        mixed = [pair[0], pair[1] | {"quantization": "awq"}]
        model = one_model(*pair, routing=ROUTING)["models"][0]
        lenient = ROUTING | {"resume_across_quantizations": True}
        models = [model, model | {"name": "mixed", "backends": mixed}]
        models.append(model | {"name": "lenient", "backends": mixed, "routing": lenient})
        with Gateway(tmp_path_factory.mktemp("fleet"), {"models": models}) as gateway:
            yield gateway, first, second


@pytest.fixture
def fleet(_fleet):
    """A gateway, the engine that it prefers, and the one behind that."""
    gateway, *engines = _fleet
    for engine in engines:
        counting(engine)
    gateway.wait_until_trusted()
    for engine in engines:
        engine.requests.clear()
    return _fleet


def die_for_good(engine, ids, after, delay=0):
    scripts = iter([Script(ids, fault="die", fault_after=after, delay=delay)])
    engine.script = lambda _: next(scripts, Script(status=500))


def streamed(gateway, **parameters):
    *chunks, totals = gateway.chat(stream=True, stream_options={"include_usage": True}, **parameters)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1].choices[0], totals.usage


@pytest.mark.parametrize(("fault", "after"), [("die", 5), ("close", 28), ("error", 30), ("hang", 1)])
def test_a_stream_resumes_with_nothing_lost_or_repeated(fleet, fault, after):
    gateway, first, second = fleet
    _, _, usage = streamed(gateway)
    resumes = gateway.metric("gateway_failovers_total", kind="resume")
    counting(first, fault=fault, fault_after=after)
    text, last, resumed_usage = streamed(gateway, max_tokens=100)
    assert (text, last.finish_reason, resumed_usage) == (TEXT, "stop", usage)
    assert second.requests[-1]["max_tokens"] == 100 - after
    assert gateway.metric("gateway_failovers_total", kind="resume") == resumes + 1


def test_a_resumed_stream_keeps_its_limit(fleet):
    gateway, first, _ = fleet
    counting(first, fault="die", fault_after=4)
    text, last, usage = streamed(gateway, max_tokens=6)
    assert (text, last.truncation["limit"], usage.completion_tokens) == (" 0 1 2", 6, 6)


@pytest.mark.parametrize(
    "faults", [{"status": 500}, {"status": 429}, {"fault": "close"}, {"fault": "die", "fault_after": 3}]
)
def test_before_the_first_byte_another_replica_starts_again(fleet, faults):
    gateway, first, _ = fleet
    counting(first, **faults)
    response = gateway.post()
    assert response.json()["choices"][0]["message"]["content"] == TEXT
    assert response.headers["x-gateway-backend"] == "second"


def test_the_sdk_does_not_multiply_a_spent_retry_budget(fleet):
    gateway, first, second = fleet
    first.script = second.script = Script(status=500)
    with pytest.raises(openai.InternalServerError):
        gateway.client.with_options(max_retries=2).chat.completions.create(
            model="chat", messages=[{"role": "user", "content": "Hi"}], stream=True
        )
    assert len(first.requests) + len(second.requests) == 3


@pytest.mark.parametrize(
    ("body", "why"), [({"response_format": {"type": "json_object"}}, "grammar"), ({"model": "mixed"}, "quantization")]
)
def test_where_resuming_would_be_wrong_the_stream_ends_in_an_error(fleet, body, why):
    gateway, first, second = fleet
    die_for_good(first, first.encode(TEXT), after=4, delay=APART)
    *chunks, last = stream_events(gateway.post(stream=True, **body))
    assert why in last["error"]["message"] and not second.requests
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 5
    wait_until(lambda: gateway.events("request")[-1]["status"] in (502, 503))


def test_another_quantization_may_be_allowed_to_resume(fleet):
    gateway, first, _ = fleet
    counting(first, fault="die", fault_after=4)
    assert streamed(gateway, model="lenient")[0] == TEXT


def test_a_text_backend_resumes_only_text_that_gives_the_same_ids(start_engine, start_gateway, cleanup):
    engine, tgi = start_engine(), cleanup.enter_context(TgiServer())
    gateway = start_gateway(one_model(engine.backend(), tgi.backend(tier=1)))
    gateway.wait_for_states("ready", "ready")
    tgi.say(" three")
    engine.say("one two three", fault="die", fault_after=2)
    assert streamed(gateway)[0] == "one two three"

    engine.say("Hello")
    wait_until(lambda: gateway.post().headers["x-gateway-backend"] == "vllm-http")
    die_for_good(engine, [id_ for letter in "one" for id_ in engine.encode(letter)], after=3)
    assert "no text gives these tokens" in stream_events(gateway.post(stream=True))[-1]["error"]["message"]


def test_one_bad_request_never_ejects_a_replica(fleet):
    gateway, first, second = fleet
    ejections = len(gateway.events("replica_down"))
    for status, ours in ((400, 400), (500, 502)):
        first.script = second.script = Script(status=status)
        for _ in range(3):
            error_of(gateway.post(), ours)
    counting(first)
    wait_until(lambda: gateway.post().headers["x-gateway-backend"] == "first")
    assert len(gateway.events("replica_down")) == ejections


def test_only_replicas_whose_context_fits_are_considered(fleet):
    gateway, *_ = fleet
    assert gateway.post(messages=[{"role": "user", "content": "word " * 9000}]).headers["x-gateway-backend"] == "second"


def test_a_dead_replica_is_ejected_and_comes_back(fleet):
    gateway, first, _ = fleet
    first.stop()
    gateway.wait_for_states(*["down", "ready"] * 3)
    assert gateway.metric("gateway_replicas", model="chat", state="down") == 1
    assert gateway.post().headers["x-gateway-backend"] == "second"
    first.start()
    gateway.wait_for_states(*["ready"] * 6)


def test_a_hung_engine_is_ejected_although_its_health_route_answers(impatient):
    gateway, engine = impatient
    engine.frozen = True
    assert gateway.post().status_code in (503, 504)
    gateway.wait_for_states("down")
    assert gateway.http.get("/readyz").status_code == 503 and gateway.http.get("/healthz").status_code == 200
    assert error_of(gateway.post(), 503)["code"] == "no_replica_available"
    engine.frozen = False
    gateway.wait_for_states("ready")


def test_a_broken_stream_returns_to_its_own_replica_when_the_other_is_full(start_engine, start_gateway):
    full, flaky = start_engine(), start_engine()
    gateway = start_gateway(one_model(full.backend(max_concurrency=1), flaky.backend(tier=1)))
    gateway.wait_for_states("ready", "ready")
    full.say(" la", ends=False, delay=0.05)
    scripts = iter([Script("one two three", fault="die", fault_after=2), Script(" three")])
    flaky.script = lambda _: next(scripts)
    with gateway.chat(stream=True):
        assert streamed(gateway)[0] == "one two three"


def test_a_probe_that_waits_behind_a_running_stream_ejects_nobody(start_engine, start_gateway):
    engine = start_engine()
    routing = {"first_token_timeout_seconds": 2, "max_attempts": 1}
    gateway = start_gateway(one_model(engine.backend(), routing=routing))
    engine.say(" la", ends=False, delay=0.05)
    stream = gateway.chat(stream=True, max_tokens=80)
    engine.probes_wait, engine.script = True, Script(status=500)
    error_of(gateway.post(), 502)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert not gateway.events("replica_down")


@pytest.fixture(scope="module")
def _impatient(tmp_path_factory):
    with ScriptedEngine() as engine:
        config = one_model(engine.backend(), routing=ROUTING | {"first_token_timeout_seconds": 1})
        with Gateway(tmp_path_factory.mktemp("impatient"), config) as gateway:
            yield gateway, engine


@pytest.fixture
def impatient(_impatient):
    """A gateway that waits one second for a first token, and its only engine."""
    gateway, engine = _impatient
    engine.frozen = engine.health_hangs = False
    engine.say("Hello.")
    wait_until(lambda: [(each["state"], each["suspect"]) for each in gateway.replicas()] == [("ready", False)])
    engine.requests.clear()
    return _impatient


@pytest.mark.parametrize("stream", [False, True])
def test_a_replica_that_is_too_slow_for_a_prompt_gets_it_once(impatient, stream):
    gateway, engine = impatient
    engine.say("Hello.", delay=5)
    assert "first_token_timeout_seconds" in error_of(gateway.post(stream=stream, max_tokens=1), 504)["message"]
    assert len(engine.requests) == 1


def test_tokens_show_that_a_replica_is_alive_while_its_health_route_hangs(impatient):
    gateway, engine = impatient
    ejections = len(gateway.events("replica_down"))
    engine.say(" la", ends=False, delay=0.1)
    with gateway.chat(stream=True) as stream:
        engine.health_hangs = True
        assert len(list(islice(stream, 35))) == 35  # the time of three health checks
        assert gateway.post(max_tokens=1).status_code == 200
        assert len(gateway.events("replica_down")) == ejections
    gateway.wait_for_states("down")


@pytest.mark.parametrize("broken", ["", "vllm:num_requests_running NaN", "vllm:num_requests_running{ x"])
def test_the_load_that_an_engine_reports_counts_until_it_stops_reporting(impatient, broken):
    gateway, engine = impatient
    engine.metrics_page = """# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{engine="0",model_name="a b"} 3.0
vllm:num_requests_waiting{engine="0",model_name="a b"} 1.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
"""
    wait_until(lambda: 3 <= gateway.replicas()[0]["outside_load"] <= 4)
    engine.metrics_page = broken
    wait_until(lambda: gateway.replicas()[0]["outside_load"] == 0)
    assert gateway.replicas()[0]["state"] == "ready"
