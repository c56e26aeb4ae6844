"""What an engine reports is checked, and one engine's fault or refusal is not the client's."""

import threading

import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, stream_events, wait_until
from tests.support.replies import error_of, notices_of, tool
from tests.support.scripted import APART, Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

SCHEMA = tool("f", n={"type": "integer", "maximum": 1})["function"]["parameters"]
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with ScriptedEngine() as a, ScriptedEngine() as b, ScriptedEngine() as c, TgiServer() as tgi:
        backends = [
            each.backend(name=name, tier=at) for at, (name, each) in enumerate(zip("abc", (a, b, c), strict=True))
        ]
        common = {"model": SMOLLM2, "accept": ["agreement"], "routing": {"health_interval_seconds": 0.3}}
        models = [{"name": "chat", "backends": backends}, {"name": "tgi", "backends": [tgi.backend(), backends[1]]}]
        with Gateway(tmp_path_factory.mktemp("fleet"), {"models": [each | common for each in models]}) as gateway:
            yield gateway, a, b, c, tgi


@pytest.fixture
def fleet(_fleet):
    gateway, *engines = _fleet
    for engine in engines:
        engine.script = Script()
    gateway.wait_until_trusted()
    for engine in engines:
        engine.requests.clear()
    return _fleet


@pytest.mark.parametrize("limit", [20, 2000])
@pytest.mark.parametrize("miscount", [1, -1, 10**12])
def test_a_replica_that_reads_another_prompt_has_failed(fleet, miscount, limit):
    gateway, a, *_ = fleet
    honest = gateway.post().json()["usage"]
    a.say("Wrong.", miscount=miscount)
    response = gateway.post(max_tokens=limit)
    assert (response.headers["x-gateway-backend"], response.json()["usage"]) == ("b", honest)


def test_tgis_other_count_moves_a_reply_and_ends_a_stream_that_has_begun(fleet):
    gateway, _, b, _, tgi = fleet
    tgi.say("One two three.", miscount=-1)
    last = stream_events(gateway.post(model="tgi", stream=True))[-1]
    assert "answers that other prompt" in last["error"]["message"] and not b.requests
    wait_until(lambda: not any(replica["suspect"] for replica in gateway.replicas()))
    assert gateway.chat(model="tgi").choices[0].message.content == "Hello."


def test_an_engines_traceback_is_only_in_the_log(fleet):
    gateway, *engines = fleet
    for engine in engines:
        engine.script = Script(status=500, raw=[b'Traceback: File "/srv/engine.py", line 3'])
    for stream in (False, True):
        assert "engine.py" not in error_of(gateway.post(stream=stream), 502)["message"]
    assert "/srv/engine.py" in gateway.events("backend_failed")[-1]["detail"]


def test_a_refusal_goes_to_each_other_backend_once(fleet):
    gateway, a, b, c, _ = fleet
    a.script = b.script = Script(status=400)
    assert gateway.post(min_p=0.1).headers["x-gateway-backend"] == "c"
    c.script = Script(status=400)
    assert error_of(gateway.post())["code"] == "backend_rejected"
    assert [len(each.requests) for each in (a, b, c)] == [2, 2, 2]
    assert not any(replica["suspect"] for replica in gateway.replicas())


@pytest.mark.parametrize("stream", [False, True])
def test_bytes_that_are_no_character_get_a_notice(fleet, stream):
    gateway, a, *_ = fleet
    lone, word = a.tokenizer.token_to_id("ç"), a.encode("Hi")  # the byte E7
    for reply in ([*word, lone, *word], [*word, lone]):
        a.say(reply)
        assert notices_of(gateway.post(stream=stream)) == "bytes_replaced"
    a.say("It is \ufffd, or 篇.")
    assert notices_of(gateway.post(stream=stream)) == ""
    a.say([*word, lone, lone])
    assert notices_of(gateway.post(stream=stream, max_tokens=len(word) + 1)) == ""  # the cut reports its ids


@pytest.mark.parametrize(
    ("sampling", "notice"),
    [({"seed": 1}, True), ({"frequency_penalty": 1}, True), ({"seed": 1, "temperature": 0}, False), ({}, False)],
)
def test_a_resumed_stream_says_if_its_sampling_began_again(fleet, sampling, notice):
    gateway, a, *_ = fleet
    a.say("One two three four.", fault="die", fault_after=2, delay=0.02)
    assert notices_of(gateway.post(stream=True, **sampling)) == ("sampling_restarted" if notice else "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("reply", "is_broken"), [('{"n": 1.5}', True), ('{"n": 1', True), ('{\n "n":1 }', False)])
def test_finished_json_that_breaks_its_schema_gets_a_notice(fleet, stream, reply, is_broken):
    gateway, a, *_ = fleet
    a.say(reply)
    assert notices_of(gateway.post(stream=stream, **FORMAT)) == ("schema_broken" if is_broken else "")


def test_a_request_that_two_replicas_died_of_spares_the_third(fleet):
    gateway, a, b, c, _ = fleet

    def deadly(engine):
        def script(_):
            engine.frozen = True
            threading.Timer(APART, engine.stop).start()
            return Script()

        return script

    a.script, b.script = deadly(a), deadly(b)
    try:
        assert "Two replicas died" in error_of(gateway.post(), 503)["message"]
        assert not c.requests
        assert gateway.post().headers["x-gateway-backend"] == "c"
    finally:
        for engine in (a, b):
            engine.frozen = False
            engine.start()
