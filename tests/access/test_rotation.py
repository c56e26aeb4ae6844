"""Keys as digests and in files, their rotation, and what each is billed for."""

import hashlib
import socket
from collections import Counter

import pytest

from gateway.access.keys import Keyring
from gateway.config.schema import KeyConfig
from gateway.types.errors import ApiError
from tests.support.process import Gateway, one_model, stream_events, user, wait_until
from tests.support.scripted import Script, ScriptedEngine
from tests.support.sockets import open_request


def sha256(key):
    return hashlib.sha256(key.encode()).hexdigest()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rotation")
    (folder / "team.key").write_bytes(b"\xef\xbb\xbf# team\r\nsk-file  # the build server\r\n")
    keys = [
        {"name": "filed", "key_file": "team.key"},
        {"name": "hashed", "key_sha256": [sha256("sk-old").upper(), sha256("sk-new")]},
        {"name": "plain", "key": "none", "admin": True},
    ]
    with ScriptedEngine() as engine:
        config = one_model(engine.backend()) | {"keys": keys, "aliases": [{"name": "other", "to": "chat"}]}
        with Gateway(folder, config) as gateway:
            yield gateway, engine, config


def post_as(gateway, key, **body):
    body = {"model": "chat", "messages": user("Hi"), **body}
    return gateway.http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"})


def working(gateway, *keys):
    return [
        key for key in keys if gateway.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).is_success
    ]


def billed(gateway, key):
    kinds = ("prompt", "completion", "cached")
    return {kind: gateway.metric("gateway_key_tokens_total", key=key, model="chat", kind=kind) for kind in kinds}


def test_a_key_is_billed_its_clients_usage_under_all_its_secrets(served):
    gateway, engine, _ = served
    assert billed(gateway, "hashed") == {"prompt": 0, "completion": 0, "cached": 0}
    engine.say("Hello there.", cached_tokens=16)
    streamed = post_as(gateway, "sk-new", model="other", stream=True, stream_options={"include_usage": True})
    used = Counter()
    for usage in (post_as(gateway, "sk-old", n=2).json()["usage"], stream_events(streamed)[-2]["usage"]):
        used.update(prompt=usage["prompt_tokens"], completion=usage["completion_tokens"])
        used.update(cached=usage["prompt_tokens_details"]["cached_tokens"])
    engine.say("One two three four five", fault="error", fault_after=1)
    assert "error" in stream_events(post_as(gateway, "sk-old", stream=True))[-1]
    assert post_as(gateway, sha256("sk-new")).status_code == 401
    assert billed(gateway, "hashed") == used
    for status, count in (("200", 2), ("502", 1)):
        assert gateway.metric("gateway_key_requests_total", key="hashed", model="chat", status=status) == count
    assert gateway.metric("gateway_key_requests_total", key="none", status="401") == 1


def test_a_client_that_leaves_is_billed_for_what_was_written(served):
    gateway, engine, _ = served
    engine.script = Script("One two three four", fault="hang", fault_after=2)
    with open_request(gateway, stream=True) as connection:
        received = b""
        while b" two" not in received:
            received += connection.recv(4096)
    wait_until(lambda: billed(gateway, "plain")["completion"] == 2)
    assert billed(gateway, "plain")["prompt"] == len(engine.requests[-1]["prompt"])


def test_a_key_file_is_followed_even_while_the_configuration_stands_refused(served):
    gateway, _, config = served
    file, keys = gateway.config_path.with_name("team.key"), ("sk-file", "sk-next")
    refused = len(gateway.events("reload_refused"))
    gateway.write_config(config | {"typo": 1})
    gateway.wait_for_event("reload_refused", count=refused + 1)
    file.write_text("sk-file\nsk-next\n")
    while working(gateway, *keys) != list(keys):
        assert working(gateway, "sk-file")
    assert gateway.metric("gateway_config_current") == 0
    gateway.write_config(config)
    wait_until(lambda: gateway.metric("gateway_config_current") == 1)

    file.write_text("# sk-file\n# sk-next\n")
    wait_until(lambda: not working(gateway, *keys))
    file.write_text("sk-file\nsk-next sk-last\n")
    wait_until(lambda: "team.key, line 2" in gateway.events("reload_refused")[-1]["problem"])
    assert working(gateway, *keys) == ["sk-file"] and gateway.metric("gateway_config_current") == 0
    file.write_text("sk-next")
    wait_until(lambda: working(gateway, *keys) == ["sk-next"])
    wait_until(lambda: gateway.metric("gateway_config_current") == 1)
    assert "sk-" not in gateway.log_path.read_text() + gateway.http.get("/metrics").text


def test_a_rotated_key_does_not_wait_for_new_replicas(served):
    gateway, engine, config = served
    reloads = len(gateway.events("reloaded"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = one_model(engine.backend(), engine.backend(url=f"http://127.0.0.1:{silent.getsockname()[1]}"))
        gateway.write_config(config | stuck | {"keys": [{"name": "plain", "key": "sk-rotated"}]})
        wait_until(lambda: not working(gateway, "none"))
        assert working(gateway, "sk-rotated") and len(gateway.events("reloaded")) == reloads
    gateway.wait_for_event("reloaded", count=reloads + 1)
    assert working(gateway, "none", "sk-rotated") == ["sk-rotated"]


def test_two_entries_cannot_share_a_key_and_an_empty_key_never_passes():
    _, problems = Keyring.of([KeyConfig(name="a", key="sk"), KeyConfig(name="b", key_sha256=sha256("sk"))], {})
    assert problems == ["keys: two entries have the same `key`: a and b"]
    keyring, _ = Keyring.of([KeyConfig(name="a", key_sha256=sha256(""))], {})
    with pytest.raises(ApiError, match="no API key"):
        keyring.authenticate({b"authorization": b"Bearer  "})


@pytest.mark.parametrize("line", ['"sk-a"', "sk-a // ours", "team: sk-a", "${TEAM_KEY}", "$TEAM_KEY", "sk-é"])
def test_a_line_that_would_not_be_the_key_that_was_meant_is_refused(line):
    keyring, (problem,) = Keyring.of([KeyConfig(name="a", key_file="a.keys")], {"a.keys": f"#\n{line}".encode()})
    assert problem.startswith("a.keys, line 2") and "sk-" not in problem and not keyring.keys
