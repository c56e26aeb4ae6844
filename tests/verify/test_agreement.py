"""Replicas under one name must hold the same weights."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

from gateway.verify.agreement import Scored, judge
from tests.support.engines import ONE_THREAD, llama_server
from tests.support.process import Gateway, one_model, run_command, user, wait_until
from tests.support.reloads import reload
from tests.support.retrieval import CROSS_ENCODER, MINILM
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_pooler import Faults, ScriptedPooler
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
ROUTING = {"health_interval_seconds": 0.1, "verify_interval_seconds": 0.3}


def agreement_of(replica):
    return next(finding for finding in replica["findings"] if finding["check"] == "agreement")


@pytest.mark.parametrize(
    ("replicas", "warns", "requires"),
    [
        ([-1, -1.05, -1], "passed passed passed", "passed passed passed"),
        ([-2, -1, -1], "failed passed passed", "failed passed passed"),
        ([-1, -2], "warning warning", "warning failed"),
        ([-3, -1, -1, -2], "warning warning warning warning", "failed warning warning failed"),
        (
            [-1, -1, -math.inf, math.nan, -1],
            "passed passed failed failed passed",
            "passed passed failed failed passed",
        ),
        ([-1, (-2, "nf4")], "passed passed", "passed passed"),
        ([(-2, "nf4"), (-3, "nf4"), (-2, "nf4"), -3], "passed failed passed passed", "passed failed passed passed"),
    ],
)
def test_the_verdicts(replicas, warns, requires):
    pairs = [each if isinstance(each, tuple) else (each, None) for each in replicas]
    scored = [Scored(str(at), kind, [logprob] * (40 + at)) for at, (logprob, kind) in enumerate(pairs)]
    for required, expected in ((False, warns), (True, requires)):
        assert [each.finding.status for each in judge(scored, required=required)] == expected.split()


def configuration(engines, **settings):
    return one_model(*(engine.backend(name=name) for name, engine in engines.items()), routing=ROUTING, **settings)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with ExitStack() as stack:
        engines = {name: stack.enter_context(ScriptedEngine()) for name in ("odd", "a")}
        engines |= {"b": stack.enter_context(TgiServer()), "mute": stack.enter_context(TgiServer(prefill=False))}
        gateway = stack.enter_context(Gateway(tmp_path_factory.mktemp("agreement"), configuration(engines)))
        gateway.engines = engines
        yield gateway


@pytest.fixture
def site(shared_site):
    """Each test begins with the default settings, and with other weights on `odd` alone."""
    shared_site.engines["odd"].scoring_script, shared_site.engines["a"].scoring_script = Script(logprob=-1.5), Script()
    reload(shared_site, configuration(shared_site.engines))
    wait_for_verdicts(shared_site, "failed", "passed", "passed", "not checked")
    shared_site.wait_for_states("quarantined", *["ready"] * 3)
    shared_site.engines["odd"].requests.clear()
    return shared_site


def wait_for_verdicts(gateway, *expected):
    wait_until(lambda: [agreement_of(each)["status"] for each in gateway.replicas()] == list(expected), what=expected)


def test_the_odd_one_is_reported_and_gets_no_traffic(site):
    odd, *_, mute = site.replicas()
    assert (odd["divergence"], site.metric("gateway_replica_divergence", backend="odd")) == (1, 1)
    assert site.metric("gateway_disagreeing_replicas") == 1
    assert site.metric("gateway_tokenizer_verified", backend="odd") == 1
    assert "odd" in [event["backend"] for event in site.events("replica_disagrees")]
    assert "--enable-prefill-logprobs" in agreement_of(mute)["summary"]
    assert {site.post(messages=user(str(number))).status_code for number in range(40)} == {200}
    assert not site.engines["odd"].requests


def test_verify_fails_for_the_odd_one(site, tmp_path):
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(configuration(site.engines)))
    done = run_command("verify", "--json", "--config", tmp_path / "gateway.yaml")
    replicas = json.loads(done.stdout)["models"][0]["replicas"]
    assert (done.returncode, [replica["state"] for replica in replicas]) == (1, ["quarantined", *["ready"] * 3])


def test_the_odd_one_gets_no_traffic_even_while_the_others_are_down(site):
    others = [engine for name, engine in site.engines.items() if name != "odd"]
    for engine in others:
        engine.stop()
    try:
        site.wait_for_states("quarantined", *["down"] * 3)
        assert site.post().status_code == 503 and not site.engines["odd"].requests
    finally:
        for engine in others:
            engine.start()
    site.wait_for_states("quarantined", *["ready"] * 3)


def test_a_replica_returns_once_it_agrees_and_leaves_when_its_weights_change(site):
    site.engines["odd"].scoring_script = Script()
    site.wait_for_states(*["ready"] * 4)
    site.engines["a"].scoring_script = Script(logprob=-2)
    site.wait_for_states("ready", "quarantined", "ready", "ready")


@pytest.mark.parametrize("required", [False, True])
def test_accepting_the_check_overrides_it(site, required):
    reload(site, configuration(site.engines, require_agreement=required, accept=["agreement"]))
    wait_for_verdicts(site, "accepted", "passed", "passed", "not checked")
    site.wait_for_states(*["ready"] * 4)
    assert site.metric("gateway_disagreeing_replicas") == 0
    reload(site, configuration(site.engines, require_agreement=required))
    assert site.replicas()[0]["state"] == "quarantined"


def test_with_no_majority_both_serve_unless_agreement_is_required(site):
    pair = {name: site.engines[name] for name in ("odd", "a")}
    reload(site, configuration(pair))
    wait_for_verdicts(site, "warning", "warning")
    site.wait_for_states("ready", "ready")
    reload(site, configuration(pair, require_agreement=True))
    assert [replica["state"] for replica in site.replicas()] == ["ready", "quarantined"]


def test_a_replica_that_has_not_answered_waits_if_agreement_is_required(site, start_engine):
    new = start_engine()
    new.scoring_script = Script(status=500)
    reload(site, configuration({"a": site.engines["a"], "new": new}, require_agreement=True))
    assert "`agreement` has no answer" in site.replicas()[1]["problem"]
    new.scoring_script = Script()
    site.wait_for_states("ready", "ready")


def test_an_odd_one_that_joins_a_lone_replica_waits_for_that_ones_vote(site, start_engine):
    lone, odd, sound = start_engine(), start_engine(), start_engine()
    lone.scoring_script, odd.scoring_script = Script(status=500), Script(logprob=-1.5)
    reload(site, configuration({"lone": lone}))
    patient = {"routing": {"health_interval_seconds": 5}}
    reload(site, {"models": [configuration({"lone": lone, "new-odd": odd, "new": sound})["models"][0] | patient]})
    assert [replica["state"] for replica in site.replicas()] == ["ready", "starting", "starting"]
    lone.scoring_script = Script()
    site.wait_for_states("ready", "quarantined", "ready")


@pytest.mark.parametrize("late", ["the others start late", "the others score late", "it scores late"])
def test_the_odd_one_never_answers_at_the_start(start_engine, start_gateway, late):
    engines = {name: start_engine() for name in ("odd", "a", "b")}
    odd, *others = engines.values()
    odd.scoring_script = Script(status=500) if late == "it scores late" else Script(logprob=-1.5)
    for engine in others:
        engine.health_hangs = late == "the others start late"
        engine.scoring_script = Script(status=500) if late == "the others score late" else Script()
    gateway = start_gateway(configuration(engines), ready=False)
    wait_until(lambda: odd.grammar_probes)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda number: gateway.post(messages=user(str(number))), range(40)))
    assert gateway.replicas()[0]["state"] == "starting"
    odd.scoring_script = Script(logprob=-1.5)
    for engine in others:
        engine.health_hangs, engine.scoring_script = False, Script()
    gateway.wait_for_states("quarantined", "ready", "ready")
    assert not odd.requests
    assert "odd" not in [event["backend"] for event in gateway.events("replica_ready")]


def test_a_replica_serves_once_it_has_waited_long_enough_for_the_others(start_engine, start_gateway):
    engines = {name: start_engine() for name in ("sound", "a", "b")}
    engines["a"].probes_wait = engines["b"].probes_wait = True
    gateway = start_gateway(configuration(engines), ready=False)
    gateway.wait_for_states("ready", "starting", "starting")
    assert gateway.post().status_code == 200


def test_a_replica_is_scored_again_after_a_failure(start_engine, start_gateway):
    first, *others = (start_engine() for _ in range(3))
    gateway = start_gateway(one_model(first.backend(), *(engine.backend(tier=1) for engine in others)))
    gateway.wait_for_states(*["ready"] * 3)
    first.script, first.scoring_script = Script(status=500), Script(logprob=-1.5)
    assert gateway.post().status_code == 200
    gateway.wait_for_states("quarantined", "ready", "ready")


@pytest.mark.parametrize(
    ("source", "path", "body"),
    [(MINILM, "/v1/embeddings", {"input": "Hi"}), (CROSS_ENCODER, "/v1/rerank", {"query": "a", "documents": ["b"]})],
)
def test_an_odd_embedder_or_reranker_gets_no_traffic(cleanup, start_gateway, source, path, body):
    odd, *others = (cleanup.enter_context(ScriptedPooler()) for _ in range(3))
    odd.faults = Faults(shift=1)
    backends = odd.backend(), *(engine.backend(tier=1) for engine in others)
    gateway = start_gateway(one_model(*backends, model=source, accept=["pooling"]))
    assert gateway.post(path, **body).status_code == 200 and not odd.requests
    gateway.wait_for_states("quarantined", "ready", "ready")
    assert gateway.replicas()[0]["problem"].startswith("agreement: ")


def test_real_engines_agree_across_precisions_and_other_weights_are_caught(cleanup, tmp_path):
    backends = {
        "float32": {},
        "bfloat16": {"engine_args": {"dtype": "bfloat16"}},
        "nf4": {"quantization": "bitsandbytes-nf4"},
        "base": {"model": "HuggingFaceTB/SmolLM2-135M"},
        "360M": {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"},
    }
    listed = [{"type": "transformers", "name": name, **settings} for name, settings in backends.items()]
    listed.append(cleanup.enter_context(llama_server(tmp_path)).wait().backend())
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(one_model(*listed)))
    done = run_command("verify", "--json", "--config", tmp_path / "gateway.yaml", env=os.environ | ONE_THREAD)
    found = {replica["name"]: agreement_of(replica) for replica in json.loads(done.stdout)["models"][0]["replicas"]}
    print(*(f"{name}: {finding['summary']}" for name, finding in found.items()), sep="\n")
    expected = dict.fromkeys(found, "passed") | dict.fromkeys(("base", "360M"), "failed")
    assert {name: finding["status"] for name, finding in found.items()} == expected
