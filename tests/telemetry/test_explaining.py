"""A request's id explains it, notices reach the body, and what served is on record."""

import json

import pytest

from gateway.config.schema import BackendConfig, ModelConfig
from gateway.prompt.load import load_tokenizer
from tests.support.folders import model_folder
from tests.support.needs import ROOT, SMOLLM2
from tests.support.process import Gateway, one_model, run_command, stream_events, user
from tests.support.scripted import Script, ScriptedEngine

ROUTES = {
    "/v1/chat/completions": {"max_tokens": 999},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 999},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 999},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 999},
    "/": {"model": None, "inputs": "Hi", "parameters": {"max_new_tokens": 999, "adapter_id": "chat"}},
}
NOSY = """{% for m in messages %}{% if 'Zqsecret' in m.content %}{{ raise_exception('No: ' + m.content) }}{% endif %}\
<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explaining")
    (folder / "nosy.jinja").write_text(NOSY)
    with ScriptedEngine(context=256) as engine:
        config = one_model(engine.backend())
        config["models"].append(config["models"][0] | {"name": "nosy", "chat_template": "nosy.jinja"})
        config["aliases"] = [{"name": "strict", "to": "chat", "defaults": {"fail_on_notice": True}}]
        with Gateway(folder, config) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


@pytest.fixture
def engine(_pair):
    _pair[1].script = Script()
    _pair[1].requests.clear()
    return _pair[1]


@pytest.fixture
def gateway(_pair, engine):
    return _pair[0]


def last_of(response, stream):
    return [each for each in stream_events(response) if each != "[DONE]"][-1] if stream else response.json()


def test_the_line_has_the_replica_the_sampling_and_the_times(gateway, engine):
    response = gateway.post(stream=True, top_p=0.5, seed=0, max_tokens=20, logit_bias={"77": 1})
    line = gateway.line_of(response)
    assert line["sampling"] == {"temperature": 1, "top_p": 0.5, "seed": 0, "logit_bias": True, "max_tokens": 20}
    assert (line["backend"], line["url"]) == ("vllm-http", engine.url)
    assert 0 <= line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert {each["system_fingerprint"] for each in stream_events(response)[:-1]} == {line["system_fingerprint"]}


@pytest.mark.parametrize(
    ("asked", "ended_by"),
    [
        ({}, "end_token"),
        ({"stop": "."}, "stop_string"),
        ({"stop_token_ids": [30]}, "stop_token"),
        ({"max_tokens": 1, "n": 2}, "limit,limit"),
        ({"stop_loops": True}, "loop"),
    ],
)
def test_the_line_says_what_ended_the_reply(gateway, engine, asked, ended_by):
    engine.say("I am very sorry. ", ends=ended_by != "loop")
    assert gateway.line_of(gateway.post(**asked))["ended_by"] == ended_by


def test_a_refusals_line_has_its_parameter_and_message_and_no_prompt(gateway, engine):
    refused = gateway.post(temperature=9)
    line = gateway.line_of(refused)
    assert (line["param"], line["message"]) == ("temperature", refused.json()["error"]["message"])
    engine.script = Script(status=400, raw=[b"Bad prompt: Zqsecret"])
    for model in ("nosy", "chat"):  # the template quotes it, and then the engine
        refused = gateway.post(model=model, messages=user("Zqsecret"))
        assert "Zqsecret" in refused.text and "refuse" in gateway.line_of(refused)["message"]
    assert "Zqsecret" not in gateway.log_path.read_text()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_notices_are_in_the_body_and_can_be_errors(gateway, path, stream):
    last = last_of(gateway.post(path, **ROUTES[path], stream=stream), stream)
    assert (last[0] if isinstance(last, list) else last.get("response", last))["notices"] == ["max_tokens_clamped"]
    assert gateway.post(path, **ROUTES[path], stream=stream, fail_on_notice=["schema_broken"]).status_code == 200
    for fatal in (True, ["max_tokens_clamped"]):
        refused = gateway.post(path, **ROUTES[path], stream=stream, fail_on_notice=fatal)
        assert refused.status_code in (400, 422) and "notice max_tokens_clamped" in refused.text


def test_a_reply_without_notices_has_no_such_field(gateway):
    assert "notices" not in gateway.post(fail_on_notice=True).json()
    assert gateway.post("/tokenize", prompt="Hi", seed=1).json()["notices"] == ["parameter_ignored"]
    assert gateway.post(fail_on_notice=["clamped"]).json()["error"]["param"] == "fail_on_notice[0]"


def test_a_default_fails_before_the_engine_is_asked_and_a_request_overrides_it(gateway, engine):
    unread = {"model": "strict", "chat_template_kwargs": {"unread": 1}}
    assert gateway.post(**unread).json()["error"]["code"] == "failed_on_notice" and not engine.requests
    assert gateway.post(**unread, fail_on_notice=False).status_code == 200


def test_a_late_notice_ends_a_stream_with_an_error_and_is_billed(gateway, engine):
    engine.say([*engine.encode("A"), engine.tokenizer.token_to_id("©"), *engine.encode(" b")], delay=0.05)  # no UTF-8
    before = gateway.metric("gateway_key_tokens_total", model="chat", kind="completion")
    response = gateway.post(stream=True, fail_on_notice=True)
    assert "notice bytes_replaced" in response.text and '"finish_reason":"' not in response.text
    assert gateway.line_of(response)["status"] == 400
    assert gateway.metric("gateway_key_tokens_total", model="chat", kind="completion") == before + 4


def test_a_response_that_failed_on_a_notice_is_not_stored(gateway):
    refused = gateway.post("/v1/responses", **ROUTES["/v1/responses"], fail_on_notice=True)
    assert gateway.http.get(f"/v1/responses/resp_{refused.headers['x-request-id']}").status_code == 404


def test_the_fingerprint_changes_with_each_part_and_with_nothing_else(tmp_path):
    def provenance(backend=None, **settings):
        model = ModelConfig(**{"name": "chat", "model": SMOLLM2} | settings)
        return load_tokenizer(model, serving=False).provenance(
            model, BackendConfig(**{"type": "tgi"} | (backend or {}))
        )

    first = provenance()
    assert provenance({"type": "vllm", "tier": 1}, name="other", max_output_tokens=5) == first and first.commit
    others = {
        "quantization": provenance({"quantization": "nf4"}),
        "template": provenance(chat_template=str(ROOT / "tests/support/templates/hermes.jinja")),
        "tokenizer": provenance(tokenizer=str(model_folder(tmp_path))),
    }
    for part, other in others.items():
        assert getattr(other, part) != getattr(first, part) and other.system_fingerprint != first.system_fingerprint


@pytest.mark.full
def test_the_status_the_log_and_verify_show_the_fingerprints_parts(gateway):
    shown = gateway.replicas()[0]["provenance"]
    assert (
        shown["system_fingerprint"]
        == gateway.chat().system_fingerprint
        != gateway.chat(model="nosy").system_fingerprint
    )
    assert shown.items() <= gateway.events("serving")[0].items()
    verdict = json.loads(run_command("verify", "--config", gateway.config_path, "--model", "chat", "--json").stdout)
    assert verdict["models"][0]["replicas"][0]["provenance"] == shown
