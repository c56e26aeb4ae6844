"""A replica gets an adapter's requests only once it has shown that it has the adapter."""

import random
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gateway.config.schema import AdapterConfig, BackendConfig, ModelConfig
from gateway.model.adapter import read_adapters
from gateway.types.errors import SetupError
from tests.support import folders
from tests.support.adapters import write_adapter
from tests.support.engines import ONE_THREAD, vllm_worker, with_vllm
from tests.support.process import Gateway, one_model, run_command, wait_until
from tests.support.reloads import reload
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
ROUTING = {"health_interval_seconds": 0.3, "verify_interval_seconds": 0.3}


def configuration(engines, adapters=("sql", "legal", "absent"), **settings):
    backends = [engine.backend(name=name) for name, engine in engines.items()]
    config = one_model(*backends, adapters=[{"name": name} for name in adapters], routing=ROUTING, **settings)
    return config | {"aliases": [{"name": "queries", "to": "sql"}]}


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with ExitStack() as stack:
        engines = {"vllm": stack.enter_context(ScriptedEngine()), "tgi": stack.enter_context(TgiServer())}
        gateway = stack.enter_context(Gateway(tmp_path_factory.mktemp("adapters"), configuration(engines)))
        gateway.engines, gateway.sound_script = engines, engines["vllm"].adapter_script
        yield gateway


@pytest.fixture
def site(shared_site):
    """Each test begins with `sql` on vLLM and `legal` on TGI."""
    vllm, tgi = shared_site.engines.values()
    vllm.adapters, tgi.adapters, vllm.adapter_script = ["sql", "unlisted"], ["legal"], shared_site.sound_script
    reload(shared_site, configuration(shared_site.engines))
    wait_for_adapters(shared_site, ["sql"], ["legal"])
    return shared_site


def wait_for_adapters(gateway, *expected):
    wait_until(lambda: [replica["adapters"] for replica in gateway.replicas()] == list(expected), what=expected)


def served_by(gateway, model):
    replies = [gateway.post(model=model, messages=[{"role": "user", "content": str(number)}]) for number in range(12)]
    return {reply.headers["x-gateway-backend"] for reply in replies}


def test_adapters_are_model_names(site):
    assert [model.id for model in site.client.models.list()] == ["chat", "sql", "legal", "absent", "queries"]
    assert site.post(model="queries").headers["x-gateway-model"] == "sql"


def test_only_a_replica_that_has_the_adapter_gets_its_requests(site):
    assert (served_by(site, "sql"), served_by(site, "legal")) == ({"vllm"}, {"tgi"})
    assert site.engines["vllm"].requests[-1]["model"] == "sql"
    assert site.engines["tgi"].requests[-1]["parameters"]["adapter_id"] == "legal"


def test_an_adapter_that_no_replica_has_is_never_served_by_the_base_model(site):
    assert "`absent`" in error_of(site.post(model="absent"), 503)["message"]
    assert site.metric("gateway_missing_adapters", backend="tgi") == 2
    fixes = {event["backend"]: event["fix"] for event in site.events("adapter_missing")}
    assert "--lora-modules" in fixes["vllm"] and "--lora-adapters" in fixes["tgi"]


def test_a_reload_does_not_move_an_alias_to_an_adapter_that_no_replica_has(site):
    site.write_config(configuration(site.engines) | {"aliases": [{"name": "queries", "to": "absent"}]})
    assert "queries would lead to absent" in site.wait_for_event("reload_refused")["problem"]
    assert site.post(model="queries").status_code == 200


def test_replicas_that_gain_or_lose_an_adapter_are_noticed(site):
    site.engines["vllm"].adapters, site.engines["tgi"].adapters = ["legal", "unlisted"], []
    wait_for_adapters(site, ["legal"], [])
    assert served_by(site, "legal") == {"vllm"}


def test_a_reload_adds_an_adapter_and_accepts_one_that_cannot_be_proved(site):
    site.engines["vllm"].adapters = ["unlisted"]
    reload(site, configuration(site.engines, ["sql", "unlisted"], accept=["adapters"]))
    assert [replica["adapters"] for replica in site.replicas()] == [["unlisted"], ["sql", "unlisted"]]


def adapters_finding(gateway):
    return next(finding for finding in gateway.replicas()[0]["findings"] if finding["check"] == "adapters")


def test_a_listed_adapter_that_gives_the_base_models_logprobs_gets_no_requests_unless_that_is_accepted(site):
    site.engines["vllm"].adapter_script = lambda _: Script()
    wait_for_adapters(site, [], ["legal"])
    assert "sql: with that name it gives the base model's logprobs" in adapters_finding(site)["summary"]
    assert site.post(model="sql").status_code == 503
    reload(site, configuration(site.engines, accept=["adapters"]))
    assert site.replicas()[0]["adapters"] == ["sql"]


def test_a_weak_adapter_serves_and_a_broken_one_harms_only_itself(site):
    engine, scripts = site.engines["vllm"], {"legal": Script(logprob=-0.5001), "absent": Script(status=500)}
    engine.adapter_script = lambda name: scripts.get(name, Script())
    engine.adapters = ["sql", "legal", "absent"]
    wait_for_adapters(site, ["legal"], ["legal"])
    assert "absent: its probe failed" in adapters_finding(site)["summary"]


def test_the_noise_of_a_busy_engine_changes_no_verdict(site):
    engine, asked = site.engines["vllm"], []
    engine.adapter_script = lambda name: Script(logprob=-0.501 if name == "legal" else -0.5)
    engine.adapters = ["sql", "legal"]
    wait_for_adapters(site, ["legal"], ["legal"])
    noise = random.Random(1)
    engine.adapter_script = lambda name: asked.append(name) or Script(logprob=-0.5 - noise.random() / 50)
    wait_until(lambda: asked.count("legal") > 24)
    assert site.replicas()[0]["adapters"] == ["legal"]


def test_an_engine_that_refuses_logprobs_is_taken_at_its_word(site):
    site.engines["vllm"].adapter_script = lambda _: Script(status=400)
    site.engines["vllm"].adapters = ["sql", "legal"]
    wait_for_adapters(site, ["legal", "sql"], ["legal"])


@pytest.mark.parametrize("kind", ["transformers", "vllm"])
def test_a_real_engine_tells_a_faint_adapter_from_those_that_do_nothing(tmp_path, kind):
    settings = {"faint": {"scale": 0.03}, "zeros": {"scale": 0}, "astray": {"root": "language_model.model"}}
    adapters = [{"name": name, "path": write_adapter(tmp_path / name, **each)} for name, each in settings.items()]
    backend, options = (vllm_worker(), with_vllm()) if kind == "vllm" else ({"type": kind}, {"env": ONE_THREAD})
    with Gateway(tmp_path, one_model(backend, adapters=adapters), **options) as gateway:
        wait_until(lambda: gateway.replicas()[0]["adapters"], 120)
        assert gateway.replicas()[0]["adapters"] == ["faint"]
        assert "zeros: with that name it gives the base model's logprobs" in adapters_finding(gateway)["summary"]


def test_a_path_that_holds_no_adapter_is_refused_at_the_start(tmp_path):
    config = tmp_path / "gateway.yaml"
    config.write_text(str(one_model({"type": "transformers"}, adapters=[{"name": "sql", "path": "."}])))
    done = run_command("serve", "--port", 0, "--config", config)
    assert done.returncode != 0 and "engine_loaded" not in done.stderr
    assert f"adapter sql: {tmp_path} holds no adapter" in done.stderr


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"peft_type": "IA3"}, "not LoRA"),
        ({"bias": "all"}, "base model's own weights"),
        ({"init_lora_weights": "pissa"}, "base model's own weights"),
        ({"r": "eight"}, "adapter_config.json"),
        (None, "needs its `path`"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_named(tmp_path, settings, problem):
    adapter = AdapterConfig(name="sql", path=settings and write_adapter(tmp_path, **settings))
    model = ModelConfig(name="chat", model="x", backends=(BackendConfig(type="vllm"),), adapters=(adapter,))
    with pytest.raises(SetupError, match=f"adapter sql: .*{problem}"):
        read_adapters(model, SimpleNamespace(pooler=None))


@pytest.mark.parametrize(
    ("saved", "setting"),
    [({"chat_template": "{{ other }}"}, "chat_template"), ({"added_tokens_decoder": {"7": {}}}, "tokenizer")],
)
def test_an_adapter_that_was_trained_on_other_prompts_is_refused(tmp_path, saved, setting):
    adapter = AdapterConfig(name="sql", path=write_adapter(tmp_path))
    model = ModelConfig(name="chat", model="x", backends=(BackendConfig(type="vllm"),), adapters=(adapter,))
    own = {"chat_template": "{{ own }}", "added_tokens_decoder": {}}
    files = SimpleNamespace(pooler=None, templates={"default": own["chat_template"]}, tokenizer_config=own)
    folders.write(Path(adapter.path), "tokenizer_config.json", own)
    assert read_adapters(model, files)
    folders.update(Path(adapter.path), "tokenizer_config.json", **saved)
    with pytest.raises(SetupError, match=f"adapter sql: .*`{setting}`"):
        read_adapters(model, files)
    assert read_adapters(replace(model, **{setting: "chosen"}), files)
