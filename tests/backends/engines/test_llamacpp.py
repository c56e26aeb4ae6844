"""Real llama-server processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import jsonschema
import openai
import pytest

from tests.support.adapters import write_gguf_adapter
from tests.support.engines import FRANCE, PARIS, endless, llama_server, text_of
from tests.support.process import Gateway, one_model

pytestmark = pytest.mark.full


def test_a_killed_server_loses_no_stream(cleanup, start_gateway, tmp_path):
    servers = {name: cleanup.enter_context(llama_server(tmp_path)) for name in "ab"}
    gateway = start_gateway(one_model(*(server.wait().backend(name=name) for name, server in servers.items())))
    gateway.wait_for_states("ready", "ready", seconds=120)
    stream = gateway.chat(**endless(), max_tokens=150, stream=True, stream_options={"include_usage": True})
    chunks = list(islice(stream, 5))
    victim = stream.response.headers["x-gateway-backend"]
    servers[victim].process.kill()
    chunks += stream

    assert text_of(chunks) == " red green blue" * 50
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 150)
    assert [event["backend"] for event in gateway.events("backend_failed")] == [victim]
    assert gateway.wait_for_event("replica_down")["backend"] == victim


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """In front of a GGUF file that names Qwen2's pre-tokenizer in place of SmolLM2's."""
    folder = tmp_path_factory.mktemp("llamacpp")
    with (
        llama_server(folder, "smollm2-qwen2.gguf") as server,
        Gateway(folder, one_model(server.wait().backend())) as gateway,
    ):
        yield gateway


def test_a_wrong_pre_tokenizer_is_reported_and_does_no_harm(gateway):
    (replica,) = gateway.replicas()
    findings = {finding["check"]: finding for finding in replica["findings"]}
    assert (findings["splitting"]["status"], findings["vocabulary"]["status"]) == ("warning", "passed")
    assert "pre-tokenizer" in findings["splitting"]["cause"]
    assert gateway.chat(FRANCE, temperature=0).choices[0].message.content == PARIS
    gateway.chat("if x:\n    y\n\n  z 12345", max_tokens=1)  # which the server would split otherwise
    assert gateway.metric("gateway_token_mismatches_total") == 0


def ask_for(gateway, value):
    schema = {"type": "object", "properties": {"a": value}, "required": ["a"], "additionalProperties": False}
    format_ = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return json.loads(gateway.chat(response_format=format_, temperature=0).choices[0].message.content)["a"]


@pytest.mark.parametrize("pattern", [r"^\d{2}\-\w\/\.$", r"^[\d\-. ]{3}$", r"^\(?[-\w]\)?(x|y)$"])
def test_escapes_that_the_servers_grammar_lacks_are_enforced(gateway, pattern):
    value = {"type": "string", "pattern": pattern}
    jsonschema.validate(ask_for(gateway, value), value)


def test_a_grammar_that_the_server_would_drop_is_refused(gateway):
    with pytest.raises(openai.BadRequestError, match="cannot build a grammar"):
        ask_for(gateway, {"type": "string", "maxLength": 5000})


@pytest.mark.parametrize("stream", [False, True])
def test_requests_that_each_fit_a_shared_cache_are_all_served(cleanup, start_gateway, tmp_path, stream):
    server = cleanup.enter_context(llama_server(tmp_path, "smollm2.gguf", "--ctx-size", 512, slots=-1))
    gateway = start_gateway(one_model(server.wait().backend()))

    def tokens_written(word):
        # The prompts of the streams fit together, so those fail after they have begun.
        prompt, limit = f" {word}" * (110 if stream else 190), 40 if stream else 4
        settings = {"model": "chat", "prompt": prompt, "max_tokens": limit, "extra_body": {"ignore_eos": True}}
        settings |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = gateway.client.completions.create(**settings, temperature=0)
        return (list(reply)[-1] if stream else reply).usage.completion_tokens / limit

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens_written, ("red", "green", "blue", "black"))) == [1] * 4
    assert "Context size has been exceeded" in server.log_path.read_text()
    assert not gateway.events("replica_down")


def test_an_adapter_that_the_model_does_not_list_is_turned_off(cleanup, start_gateway, gateway, tmp_path):
    adapter = write_gguf_adapter(tmp_path / "other.gguf")
    server = cleanup.enter_context(llama_server(tmp_path, "smollm2.gguf", "--lora", adapter)).wait()
    prompt = "Once upon a time, a"

    def through(each):
        return each.post("/v1/completions", prompt=prompt, max_tokens=16, temperature=0).json()["choices"][0]["text"]

    body = {"prompt": prompt, "n_predict": 16, "temperature": 0}
    with_adapter = httpx.post(f"{server.url}/completion", json=body, timeout=120).json()["content"]
    assert through(start_gateway(one_model(server.backend()))) == through(gateway) != with_adapter
