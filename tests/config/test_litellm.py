"""The file for LiteLLM in docs/clients.md, and its translation."""

import re
from pathlib import Path

import pytest
import yaml

from gateway.server.config_file import load_config
from gateway.types.errors import SetupError
from tests.support.needs import SMOLLM2
from tests.support.process import user
from tests.support.redis_server import redis_server
from tests.support.scripted import Script
from tests.support.scripted_host import ScriptedHost

_PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text().partition("### From LiteLLM")[2]
THEIRS, OURS = re.findall(r"```yaml\n(.*?)```", _PAGE, re.DOTALL)
SECRETS = {"MASTER_KEY": "sk-master", "TRIAL_KEY": "sk-trial", "HOSTED_KEY": "sk-hosted"}


def test_each_line_of_litellms_file_is_told_what_it_becomes(tmp_path):
    (tmp_path / "config.yaml").write_text(THEIRS)
    with pytest.raises(SetupError) as caught:
        load_config(tmp_path / "config.yaml")
    advice = str(caught.value)
    for number, line in enumerate(THEIRS.splitlines(), 1):
        key = re.search(r"\w+", line)[0]
        assert re.search(rf"line {number}: [^:]+: `{key}` is LiteLLM's\. (Use|Its keys|The gateway needs no)", advice)
    assert "`stop` is LiteLLM's. Use `models[].defaults.stop`" in advice


@pytest.mark.full
def test_the_translation_serves_litellms_clients(start_engine, start_gateway, cleanup, tmp_path):
    engines, host = [start_engine(), start_engine()], cleanup.enter_context(ScriptedHost())
    ours = OURS
    for written, here in {
        "0.0.0.0": "127.0.0.1",
        "Qwen/Qwen3-8B": SMOLLM2,
        "http://vllm-a:8000": engines[0].backend()["url"],
        "http://vllm-b:8000": engines[1].backend()["url"],
        "https://api.example.com/v1": host.url,
        "redis://redis:6379": cleanup.enter_context(redis_server(tmp_path)),
    }.items():
        assert written in ours
        ours = ours.replace(written, here)
    gateway = start_gateway(yaml.safe_load(ours), env=SECRETS, key="sk-master")
    gateway.wait_for_states("ready", "ready")

    def ask(key, model):
        client = gateway.client_for(key).with_options(base_url=gateway.url)
        return client.chat.completions.create(model=model, messages=user("Hi"), extra_body={"no-log": True})

    for engine in engines:
        engine.script = Script("Ours.END More.")
    for key, model in (("sk-master", "gpt-4o"), ("sk-trial", "chat"), ("sk-trial", "claude-sonnet-4-5")):
        assert ask(key, model).choices[0].message.content == "Ours."
    assert {request["temperature"] for engine in engines for request in engine.requests} == {0.6}
    for engine in engines:
        engine.stop()
    assert gateway.http.post(
        "/chat/completions",
        headers={"authorization": "Bearer sk-trial"},
        json={"model": "chat", "messages": user("Hi")},
    ).status_code in (502, 503)
    assert not host.requests
    assert ask("sk-master", "chat").choices[0].message.content == "Hello."
    assert host.headers[-1]["authorization"] == "Bearer sk-hosted"
