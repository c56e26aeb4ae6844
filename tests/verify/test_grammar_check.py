"""A replica gets requests that need a grammar only once it has shown that it enforces one."""

import json
import signal
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from tests.support.process import Gateway, one_model, wait_until
from tests.support.replies import error_of, tool
from tests.support.scripted import PROBE_ANSWER, Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}
ROUTING = {"health_interval_seconds": 0.1, "verify_interval_seconds": 0.3, "token_timeout_seconds": 3}
PROBE_REPLIES = {
    "ignores": Script("Hello."),
    "other-json": Script('{"probe": "no"}'),
    "rejects": Script(status=400),
    "breaks": Script(status=500),
    "nonsense": Script(raw=[b"data: [1]\n\n"]),
    "busy": Script(status=429),
    "dies": Script(fault="die"),
    "hangs": Script(fault="hang"),
}


def write_small_model(folder):
    """Bytes, and the words of the weights check. As in Qwen3, <think> is an added token that is not special."""
    tokenizer = Tokenizer(BPE({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "Thursday", "Friday"])
    tokenizer.save(str(folder / "tokenizer.json"))
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    return str(folder)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = write_small_model(tmp_path_factory.mktemp("model"))

    def model(name, *backends, **settings):
        return one_model(*backends, name=name, model=folder, routing=ROUTING, **settings)["models"][0]

    with ExitStack() as stack:
        engines = {name: stack.enter_context(ScriptedEngine(folder)) for name in (*PROBE_REPLIES, "sound")}
        for name, script in PROBE_REPLIES.items():
            engines[name].grammar_script = script
        engines["tgi"] = stack.enter_context(TgiServer(folder, grammars=False))
        ignores, spare = engines["ignores"].backend(), stack.enter_context(ScriptedEngine(folder)).backend(tier=1)
        models = [model(name, engine.backend()) for name, engine in engines.items()]
        models += [model("mixed", ignores, spare), model("accepted", ignores, accept=["grammar"])]
        gateway = stack.enter_context(Gateway(tmp_path_factory.mktemp("grammar"), {"models": models}))
        gateway.wait_for_states(*["ready"] * (len(models) + 1))
        gateway.engines, gateway.model = engines, model
        yield gateway


def status(site, name):
    (found,) = (each for each in site.http.get("/admin/status").json()["models"] if each["name"] == name)
    return next(finding["status"] for finding in found["replicas"][0]["findings"] if finding["check"] == "grammar")


@pytest.mark.parametrize("name", ["ignores", "other-json", "rejects", "breaks", "nonsense", "tgi"])
def test_a_replica_that_does_not_pass_serves_all_but_grammars(site, name):
    assert status(site, name) == "warning"
    error = error_of(site.post(model=name, **JSON))
    assert error["param"] == "response_format"
    advised = [fix in error["message"] for fix in ("enable_in_reasoning", "--disable-grammar-support", "`accept`")]
    assert advised == [name != "tgi", name == "tgi", True]
    assert error_of(site.post(model=name, tools=[tool("now")], tool_choice="required"))["param"] == "tools"
    assert not site.engines[name].requests
    assert site.post(model=name).status_code == 200
    site.engines[name].requests.clear()


def test_another_replica_gets_the_grammars(site):
    served_by = [site.post(model="mixed", **body).headers["x-gateway-backend"] for body in ({}, JSON)]
    assert served_by == ["vllm-http", "vllm-http-2"]


def test_accepting_the_check_overrides_it(site):
    assert (status(site, "accepted"), site.post(model="accepted", **JSON).status_code) == ("accepted", 200)


def test_the_probe_of_a_reasoning_model_ends_its_reasoning(site):
    engine = site.engines["sound"]
    assert engine.tokenizer.decode(engine.grammar_probes[0]["prompt"], False).rstrip().endswith("</think>")


def test_an_added_token_that_is_not_special_may_stand_in_json(site):
    site.engines["sound"].say(text := '{"a": "<think>"}')
    assert site.chat(model="sound", **JSON).choices[0].message.content == text


def test_a_replica_that_has_not_answered_is_unavailable_for_grammars_only(site):
    assert status(site, "hangs") == "not checked"
    assert error_of(site.post(model="hangs", **JSON), 503)["code"] == "no_replica_available"
    assert site.post(model="hangs").status_code == 200


@pytest.mark.parametrize(("name", "meanwhile"), [("busy", 503), ("dies", 503), ("breaks", 400)])
def test_trouble_that_passes_marks_no_replica_for_good(site, name, meanwhile):
    error_of(site.post(model=name, **JSON), meanwhile)
    site.engines[name].grammar_script = Script(PROBE_ANSWER)
    wait_until(lambda: site.post(model=name, **JSON).status_code == 200)
    assert status(site, name) == "passed"


def test_the_probe_is_sent_once_for_each_admission(site):
    engine = site.engines["sound"]
    assert (status(site, "sound"), len(engine.grammar_probes)) == ("passed", 1)
    assert len(site.engines["rejects"].grammar_probes) == 1
    engine.stop()
    wait_until(lambda: any(event["model"] == "sound" for event in site.events("replica_down")))
    engine.grammar_script = Script("Hello.")  # it comes back as an older version
    engine.start()
    wait_until(lambda: site.post(model="sound").status_code == 200)
    assert (status(site, "sound"), len(engine.grammar_probes)) == ("warning", 2)


def test_a_reload_can_accept_the_check(site):
    site.write_config({"models": [site.model("rejects", site.engines["rejects"].backend(), accept=["grammar"])]})
    site.process.send_signal(signal.SIGHUP)
    site.wait_for_event("reloaded")
    assert site.post(model="rejects", **JSON).status_code == 200
