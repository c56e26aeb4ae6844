"""A reload is one snapshot of the file and of all that it names."""

import signal
import socket

import httpx
import psutil
import pytest
import yaml

from tests.support.certificates import trusting, write_certificate
from tests.support.folders import model_folder, write
from tests.support.process import capped_gateway, one_model, wait_until

pytestmark = pytest.mark.full
A, B = ({"name": name, "key": f"sk-{name}"} for name in "ab")


def status(gateway, key, path="/v1/models"):
    return gateway.http.get(path, headers={"authorization": f"Bearer {key}"}).status_code


def test_a_gateway_that_had_keys_opens_only_by_consent(start_engine, start_gateway):
    config = one_model(start_engine().backend())
    gateway = start_gateway(config | {"keys": [A]})
    gateway.write_config(config | {"keys": None})
    gateway.wait_for_event("reloaded")
    assert status(gateway, "sk-a") == status(gateway, "any", "/admin/status") == 401
    gateway.write_config(config)
    assert "allow_anonymous" in gateway.wait_for_event("reload_refused")["problem"]
    assert status(gateway, "sk-a") == 401
    gateway.write_config(config | {"server": {"allow_anonymous": True}})
    gateway.wait_for_event("reloaded", count=2)
    assert status(gateway, "any") == 200 and not gateway.events("restart_needed")
    gateway.write_config(config)  # the consent is taken back
    gateway.wait_for_event("reload_refused", count=2)
    assert status(gateway, "any") == 401


def test_a_refused_file_takes_away_and_gives_nothing(start_engine, start_gateway):
    config = one_model(start_engine().backend())
    gateway = start_gateway(config | {"keys": [A | {"admin": True}, B]}, key="sk-a")
    assert gateway.post("/v1/responses", input="Hi").json()["store"]
    gateway.write_config(config | {"keys": [A, {"name": "c", "key": "sk-c"}], "responses": {"store": False}, "typo": 1})
    gateway.wait_for_event("reload_refused")
    assert [status(gateway, key) for key in ("sk-a", "sk-b", "sk-c")] == [200, 401, 401]
    assert status(gateway, "sk-a", "/admin/status") == 403
    assert not gateway.post("/v1/responses", input="Hi").json()["store"]

    for count, (responses, is_current) in enumerate((({"ttl_seconds": 5}, 0), ({}, 1)), 1):
        gateway.write_config(config | {"keys": [A], "responses": responses})
        gateway.wait_for_event("reloaded", count=count)
        assert gateway.metric("gateway_config_current") == is_current
        assert gateway.post("/v1/responses", input="Hi").json()["store"]


def test_a_file_that_repeats_a_section_still_takes_away(start_engine, start_gateway):
    config, third = one_model(start_engine().backend()), {"name": "c", "key": "sk-c"}
    gateway = start_gateway(config | {"keys": [A, B, third]}, key="sk-a")
    gateway.config_path.write_text(yaml.safe_dump(config | {"keys": [A]}) + yaml.safe_dump({"keys": [third]}))
    assert "given twice" in gateway.wait_for_event("reload_refused")["problem"]
    assert [status(gateway, key) for key in ("sk-a", "sk-b", "sk-c")] == [200, 401, 200]


def test_the_newest_file_replaces_those_that_wait(start_engine, start_gateway, cleanup):
    engine, silent = start_engine(), cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    gateway = start_gateway(one_model(engine.backend()))
    gateway.write_config(one_model(engine.backend(url=f"http://127.0.0.1:{silent.getsockname()[1]}")))
    for _ in range(4):
        gateway.process.send_signal(signal.SIGHUP)
        cleanup.enter_context(silent.accept()[0])
    gateway.write_config(one_model(engine.backend(name="mended")))
    gateway.wait_for_event("reloaded")
    assert gateway.post().headers["x-gateway-backend"] == "mended" and not gateway.events("reload_refused")


def test_new_workers_run_on_what_the_old_ones_did(start_engine, start_gateway, tmp_path):
    folder, (certificate, key) = model_folder(tmp_path, "qwen3", "Qwen2.5"), write_certificate(tmp_path, "tls")
    engine, template, keys = start_engine(folder), folder / "chat_template.jinja", tmp_path / "b.keys"
    keys.write_text("sk-b")
    write(tmp_path, "pins.json", [])
    config = one_model(engine.backend(), model=str(folder), pins="../pins.json")
    config["server"] = {"workers": 2, "tls": {"cert_file": str(certificate), "key_file": str(key)}}
    config["keys"] = [A, {"name": "b", "key_file": str(keys)}]
    trust = trusting(certificate)
    gateway = start_gateway(config, key="sk-b", verify=trust)
    template.write_text(f"Second.{template.read_text()}")
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_for_event("reloaded", 120, count=2)
    gateway.write_config(config | {"keys": config["keys"][1:], "typo": 1})
    gateway.wait_for_event("reload_refused", count=2)

    gateway.config_path.write_text("{")
    keys.write_text("sk-b\nnot a key")
    template.write_text(f"Third.{template.read_text()}")
    for path in (key, tmp_path / "pins.json", folder / "tokenizer.json"):
        path.unlink()
    gateway.wait_for_event("ready", 120, count=2)
    for child in psutil.Process(gateway.process.pid).children():
        if "spawn_main" in str(child.cmdline()):
            child.kill()
    gateway.wait_for_event("ready", 120, count=4)
    for _ in range(10):
        assert httpx.get(f"{gateway.url}/v1/models", headers={"x-api-key": "sk-a"}, verify=trust).status_code == 401
    assert gateway.post().status_code == 200 and engine.last_prompt.startswith("Second.")
    wait_until(lambda: gateway.metric("gateway_config_current") == 0)


def test_entries_with_one_tokenizer_share_it(start_engine, tmp_path):
    (model,) = one_model(start_engine().backend())["models"]
    config = {"models": [model | {"name": f"chat-{number}"} for number in range(100)]}
    with capped_gateway(tmp_path, config) as gateway:
        wait_until(lambda: gateway.post(model="chat-99").is_success, 120)
        assert len(gateway.events("loading")) == 1
