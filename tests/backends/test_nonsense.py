"""Whatever nonsense a remote engine replies, it is that replica's failure, and a sound replica answers."""

import itertools
import json
import resource
from contextlib import ExitStack

import psutil
import pytest

from tests.support.process import Gateway, one_model, run_command, stream_events, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine, event, send_raw
from tests.support.scripted_llamacpp import ScriptedLlamaCpp
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
ENGINES = {"vllm-http": ScriptedEngine, "tgi": TgiServer, "llamacpp": ScriptedLlamaCpp}
ROUTING = {"token_timeout_seconds": 1, "health_interval_seconds": 0.3}
LOGPROBS = {"logprobs": True, "top_logprobs": 1}
WHOLE = {"max_tokens": 9}  # so that the reply is fetched in one piece
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}
MEBIBYTE = b"x" * 2**20
TOKEN = {"id": 500, "logprob": -1}


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    with ExitStack() as stack:
        engines = {kind: stack.enter_context(engine()) for kind, engine in ENGINES.items()}
        sound = stack.enter_context(ScriptedEngine()).backend(name="sound", tier=1)
        models = [
            one_model(engine.backend(), sound, name=kind, routing=ROUTING)["models"][0]
            for kind, engine in engines.items()
        ]
        yield stack.enter_context(Gateway(tmp_path_factory.mktemp("nonsense"), {"models": models})), engines


@pytest.fixture
def site(_site):
    wait_until(lambda: all(replica["state"] == "ready" and not replica["suspect"] for replica in _site[0].replicas()))
    return _site


def problem_of_failover(site, kind, script, **body):
    gateway, engines = site
    engines[kind].script = script
    response = gateway.post(model=kind, **body)
    assert (response.status_code, response.headers["x-gateway-backend"]) == (200, "sound"), response.text
    assert response.json()["choices"][0]["message"]["content"] == "Hello."
    (failure,) = (each for each in gateway.events("backend_failed") if each["id"] == response.headers["x-request-id"])
    return failure["problem"]


def vllm(ids=(500,), usage=None, **choice):
    return [event({"choices": [{"token_ids": ids, **choice}], "usage": usage})]


def vllm_logprobs(chosen, top):
    return vllm(logprobs={"token_logprobs": chosen, "top_logprobs": top})


def tgi_whole(**details):
    return [json.dumps({"details": {"finish_reason": "length", **details}}).encode()]


CASES = {
    "negative id": ("vllm-http", vllm([-5, -1]), {}, "token id"),
    "absurd id": ("vllm-http", vllm([10**30]), {}, "token id"),
    "negative count": ("vllm-http", vllm(usage={"prompt_tokens": -3}), {}, "count"),
    "more cached than sent": (
        "vllm-http",
        vllm(usage={"prompt_tokens": 31, "prompt_tokens_details": {"cached_tokens": 10**9}}),
        {},
        "count",
    ),
    "no logprobs": ("vllm-http", vllm(), LOGPROBS, "logprobs"),
    "short logprobs": ("vllm-http", vllm_logprobs([], []), LOGPROBS, "logprobs"),
    "uneven logprobs": ("vllm-http", vllm_logprobs([-1], []), LOGPROBS, "malformed"),
    "a word as an id": ("vllm-http", vllm_logprobs([-1], [{"word": -1}]), LOGPROBS, "malformed"),
    "a digit as an id": ("vllm-http", vllm_logprobs([-1], [{"7": -1}]), LOGPROBS, "malformed"),
    "negative alternative": ("vllm-http", vllm_logprobs([-1], [{"token_id:-1": -1}]), LOGPROBS, "logprobs"),
    "positive logprob": ("vllm-http", vllm_logprobs([3], [{"token_id:1": -1}]), LOGPROBS, "logprobs"),
    "tokens after the finish": ("vllm-http", vllm(finish_reason="stop") + vllm(), {}, "after its finish"),
    "deep nesting": ("vllm-http", [b'data: {"x":' + b"[" * 200_000 + b"\n\n"], {}, "malformed"),
    "tgi's negative id": ("tgi", [event({"token": {"id": -1}})], {}, "token id"),
    "tgi's missing alternatives": ("tgi", [event({"token": TOKEN})], LOGPROBS, "logprobs"),
    "tgi's short alternatives": ("tgi", tgi_whole(tokens=[TOKEN] * 2, top_tokens=[[TOKEN]]), LOGPROBS | WHOLE, "malf"),
    "tgi's missing tokens": ("tgi", tgi_whole(), WHOLE, "no tokens"),
    "tgi's unknown finish": ("tgi", tgi_whole(tokens=[TOKEN], finish_reason="tired"), WHOLE, "malformed"),
    "llama.cpp's negative id": ("llamacpp", [event({"tokens": [-1], "tokens_predicted": 1})], {}, "token id"),
    "llama.cpp's negative count": ("llamacpp", [event({"tokens": [500], "tokens_predicted": -9})], {}, "count"),
    "llama.cpp's absurd count": ("llamacpp", [event({"stop": True, "tokens_predicted": 10**12})], {}, "count"),
    "llama.cpp's long text": ("llamacpp", [event({"content": "x" * 10**6, "tokens_predicted": 2})], {}, "more text"),
    "bytes that are no text": ("llamacpp", [b'data: {"content": "\xff"}\n\n'], {}, "malformed"),
}


@pytest.mark.parametrize(("kind", "raw", "body", "problem"), CASES.values(), ids=CASES)
def test_a_malformed_reply_fails_over(site, kind, raw, body, problem):
    assert problem in problem_of_failover(site, kind, Script(raw=raw), **body)


@pytest.mark.parametrize(
    ("status", "body", "problem"), [(200, WHOLE, "the reply is longer"), (200, {}, "an event"), (500, {}, "HTTP 500")]
)
def test_a_long_body_is_read_only_up_to_a_bound(site, status, body, problem):
    mebibytes = iter([MEBIBYTE] * 200)
    assert problem in problem_of_failover(site, "vllm-http", Script(raw=mebibytes, status=status), **body)
    assert len(list(mebibytes)) > 150


@pytest.mark.parametrize(
    ("kind", "token", "nothing"),
    [
        ("vllm-http", *vllm(), *vllm([])),
        ("llamacpp", event({"tokens": [500], "tokens_predicted": 1}), event({"tokens_predicted": 1})),
    ],
    ids=["vllm-http", "llamacpp"],
)
def test_only_a_token_resets_the_watchdog(site, kind, token, nothing):
    script = Script(raw=[token, *[nothing] * 50], delay=0.2)
    assert problem_of_failover(site, kind, script) == "no token came in 1 s"


@pytest.mark.parametrize("kind", ENGINES)
def test_a_control_token_under_a_grammar_is_never_passed_off_as_json(site, kind):
    assert "control token" in problem_of_failover(site, kind, Script('{"a": "<|im_start|>"}'), **JSON)


def test_a_stream_with_a_control_token_in_its_json_ends_in_an_error(site):
    gateway, engines = site
    engines["vllm-http"].say('{"a": "<|im_start|>"}', delay=0.1)  # so that the stream has begun
    response = gateway.post(model="vllm-http", stream=True, **JSON)
    assert "control token" in stream_events(response)[-1]["error"]["message"] and "im_start" not in response.text


def test_what_is_odd_but_sound_is_served(site):
    gateway, engines = site

    def text(kind, reply, **body):
        engines[kind].say(reply)
        response = gateway.post(model=kind, **body)
        assert response.headers["x-gateway-backend"] == kind
        return response.json()["choices"][0]["message"]["content"]

    assert text("vllm-http", "a<|im_start|>") == "a<|im_start|>"  # with no grammar
    assert text("vllm-http", [49_200]) == "\ufffd"  # a spare row of the embeddings
    assert text("vllm-http", "{}<|im_end|><|im_start|>", **JSON, **WHOLE) == "{}"
    assert text("llamacpp", engines["llamacpp"].encode("{}<|endoftext|>"), **JSON) == "{}"  # the engine's own end


def test_llamacpp_is_told_to_penalize_repeats_over_its_whole_slot(site):
    gateway, engines = site
    engines["llamacpp"].say("Hello.")
    assert gateway.post(model="llamacpp", repetition_penalty=1.2).status_code == 200
    assert engines["llamacpp"].requests[-1]["repeat_last_n"] == 8192


def test_nonsense_in_a_probe_keeps_a_replica_out(cleanup, tmp_path):
    def replying(handler, raw, status=200):
        async def reply(_, request):
            return await send_raw(request, Script(raw=raw, status=status))

        return cleanup.enter_context(type("Odd", (ScriptedEngine,), {handler: reply})())

    engines = {
        "longer than 4 MiB": replying("_models", [MEBIBYTE] * 200),
        "HTTP 500": replying("_health", [MEBIBYTE] * 200, 500),
        "did not answer as": replying("_models", [b'{"data": [{"id": "a", "max_model_len": -1}]}']),
        "token id": replying("_complete", vllm([-1])),
        "continued none": replying("_complete", itertools.islice(itertools.cycle(vllm([500] * 1000)), 100_000)),
    }
    (tmp_path / "gateway.yaml").write_text(json.dumps(one_model(*(engine.backend() for engine in engines.values()))))
    report = json.loads(run_command("verify", "--config", tmp_path / "gateway.yaml", "--json").stdout)
    for problem, replica in zip(engines, report["models"][0]["replicas"], strict=True):
        assert replica["state"] != "ready" and problem in replica["problem"]


@pytest.mark.parametrize("discover", [False, True])
def test_running_out_of_files_is_the_gateways_overload_and_no_replicas_fault(cleanup, start_gateway, discover):
    engine = cleanup.enter_context(ScriptedLlamaCpp())  # which needs a new connection for each request
    backend = engine.backend(url=f"http://localhost:{engine.port}", discover=discover)
    gateway = start_gateway(one_model(backend, routing={"health_interval_seconds": 0.1}))
    assert gateway.post().status_code == 200
    process = psutil.Process(gateway.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert "The gateway is overloaded" in error_of(gateway.post(), 429)["message"]
        gateway.wait_for_event("check_skipped", count=4)
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, limits)
    assert gateway.post().status_code == 200
    assert not gateway.events("backend_failed") + gateway.events("replica_down")
    assert len(gateway.events("replica_ready")) == 1
