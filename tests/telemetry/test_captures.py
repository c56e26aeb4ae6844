"""Captures, and finding the cause of a wrong answer from its id."""

import json
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.cli import main
from gateway.config.schema import CaptureConfig
from gateway.pipeline.as_request import as_request
from gateway.telemetry.captures import Captures
from gateway.telemetry.metrics import Metrics
from tests.support.process import Gateway, limited, one_model, user, wait_until
from tests.support.scripted import Script, ScriptedEngine

KEYS = [{"name": "app", "key": "marked-secret", "capture": True, "admin": True}, {"name": "other", "key": "other"}]
_PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
_CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"at": 1.5}'}}
CHAT = {
    "model": "chat",
    "messages": [
        *user([{"type": "text", "text": "See"}, _PICTURE]),
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Red"},
    ],
    "tools": [{"type": "function", "function": {"name": name}} for name in ("look", "leave")],
}
VERSION_1 = Path(__file__).with_name("captures-1.jsonl")


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    with ScriptedEngine() as engine:
        config = one_model(engine.backend()) | {"keys": KEYS}
        with Gateway(tmp_path_factory.mktemp("captures"), config, key="marked-secret") as gateway:
            yield gateway, engine


@pytest.fixture
def engine(_pair):
    _pair[1].script = Script()
    return _pair[1]


@pytest.fixture
def gateway(_pair, engine):
    return _pair[0]


def folder_of(gateway):
    return gateway.config_path.parent / "captures"


def lines_in(folder):
    return [json.loads(line) for file in sorted(folder.glob("*")) for line in file.read_text().split("\n")[:-1]]


def capture_of(gateway, response):
    id_ = response.headers["x-request-id"]
    return wait_until(lambda: [line for line in lines_in(folder_of(gateway)) if line["custom_id"] == id_])[0]


def shown(folder, id_):
    return CliRunner().invoke(main, ["tokens", "--capture", str(folder), id_], env={"COLUMNS": "400"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_marked_keys_request_is_captured_exactly_and_privately(gateway, engine, stream):
    unmarked = gateway.client_for("other").chat.completions.with_raw_response.create(model="chat", messages=user("No"))
    capture = capture_of(gateway, gateway.post(stream=stream, n=2, top_p=0.5, cache_salt="salt-secret"))
    assert capture["prompt_token_ids"] == [engine.requests[-1]["prompt"]]
    assert [each["token_ids"] for each in capture["choices"]] == [[*engine.encode("Hello."), engine.end_id]] * 2
    assert capture["body"] == {"model": "chat", "messages": user("Hi"), "n": 2, "top_p": 0.5}
    assert (capture["version"], capture["key"], capture["sampling"]["top_p"]) == (1, "app", 0.5)
    (file,) = folder_of(gateway).iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    assert "-secret" not in file.read_text() and unmarked.headers["x-request-id"] not in file.read_text()


def test_a_stream_that_is_left_is_captured_as_far_as_it_came(gateway, engine):
    engine.say("One two three", fault="hang", fault_after=2)
    with gateway.http.stream(
        "POST", "/v1/responses", json={"model": "chat", "input": "Hi", "stream": True}
    ) as response:
        next(line for line in response.iter_lines() if " two" in line)
    (choice,) = capture_of(gateway, response)["choices"]
    assert (choice["token_ids"], choice["ended_by"]) == (engine.encode("One two"), None)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        (ChatRequest, CHAT | {"seed": 0, "temperature": 0, "tool_choice": "required", "parallel_tool_calls": False}),
        (ChatRequest, CHAT | {"stop": ["a"], "tool_choice": "none", "logit_bias": {"5": 1}, "max_reasoning_tokens": 0}),
        (ChatRequest, CHAT | {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"a": 1}}),
        (CompletionRequest, {"model": "m", "prompt": [[1], [2]], "guided_choice": ["a"], "add_special_tokens": False}),
        (CompletionRequest, {"model": "m", "prompt": "a", "suffix": "b", "guided_json": {"type": "array"}, "top_k": 3}),
    ],
)
def test_a_captured_body_is_the_same_request(shape, body):
    def meaning(document):
        job = shape.read(json.loads(json.dumps(document)), lambda *_: None).to_job(0)
        return job.input, job.sampling, job.settings, job.stop_strings, job.tool_choice, job.max_reasoning_tokens

    _, again = as_request(shape.read(json.loads(json.dumps(body)), lambda *_: None).to_job(0))
    assert meaning(again) == meaning(body)


def test_the_folder_stays_within_its_bound_with_two_writers(tmp_path):
    writers = [Captures(CaptureConfig(path=str(tmp_path), max_bytes=8000), Metrics()) for _ in range(2)]
    for writer, name in zip(writers, "ab", strict=True):
        for number in range(200):
            writer.add(lambda number=number, name=name: {"id": f"{name}{number}", "text": "x" * 100}, 1)
        writer.add(lambda: "x" * 9000, 1)
        writer.close()
    assert 6000 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 8000
    assert lines_in(tmp_path)[-1]["id"] == "b199"


def test_version_1_opens_and_a_later_one_is_named(tmp_path):
    done = shown(VERSION_1, "chatcmpl-one")
    assert done.exit_code == 0 and "<|im_start|> user" in done.output and 'ended_by="end_token"' in done.output
    assert "no capture with the id two" in shown(VERSION_1, "two").output
    (later := tmp_path / "later.jsonl").write_text(VERSION_1.read_text().replace('"version":1', '"version":2'))
    assert "line 1: this release reads captures of version 1" in shown(later, "one").output


@pytest.mark.full
def test_a_full_disk_harms_no_request_and_spoils_no_file(start_engine, start_gateway):
    config = one_model(start_engine(context=2**15).backend()) | {"capture": {"share": 1}}
    gateway = start_gateway(config, command=limited(FSIZE=(50_000, 50_000)))
    for text in ("Hi", "word " * 20_000, "word " * 20_000, "Bye"):
        assert gateway.chat(text).choices[0].message.content == "Hello."
    wait_until(lambda: gateway.metric("gateway_captures_total") == 4)
    assert [line["body"]["messages"] for line in lines_in(folder_of(gateway))] == [user("Hi"), user("Bye")]
    assert len(gateway.events("capture_failed")) == 1


@pytest.mark.full
def test_it_is_off_until_it_is_set_and_even_a_refused_edit_ends_it(start_engine, start_gateway):
    config = one_model(start_engine().backend())
    gateway = start_gateway(config)
    gateway.chat("Before")
    assert not folder_of(gateway).exists()
    gateway.write_config(config | {"capture": {"share": 1}})
    gateway.wait_for_event("reloaded")
    gateway.chat("During")
    gateway.write_config(config | {"capture": {"share": 0}, "typo": 1})
    gateway.wait_for_event("reload_refused")
    gateway.chat("After")
    gateway.stop()
    assert [line["body"]["messages"] for line in lines_in(folder_of(gateway))] == [user("During")]
