"""`gateway verify` and `gateway tokens`, as processes."""

import json
import os
import re
import socket

import pytest

from tests.support.folders import load_prompter, model_folder, read, write
from tests.support.needs import SMOLLM2
from tests.support.process import one_model, run_command, user
from tests.support.small_tokenizers import sentencepiece_ids

ESCAPE = "\x1b]0;title\x07"


@pytest.fixture
def llama(tmp_path):
    return model_folder(tmp_path, "llama2", "Llama-3.2")


def verify_config(tmp_path, config, *arguments):
    write(tmp_path, "gateway.yaml", config)
    return run_command("verify", "--config", tmp_path / "gateway.yaml", *arguments)


@pytest.fixture
def nobody():
    """A backend that refuses connections, on a port that no other test can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield {"type": "tgi", "url": f"http://127.0.0.1:{held.getsockname()[1]}"}


def test_warnings_exit_0_and_what_was_skipped_never_reads_passed():
    result = run_command("verify", "--model", SMOLLM2)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"characters +warning", result.stdout)
    assert re.search(r"pins +not checked", result.stdout)
    assert result.stdout.splitlines()[-1].startswith("Passed")


def test_pins_are_written_kept_and_catch_a_swapped_tokenizer(tmp_path, llama):
    published = {"text": f"[bold]{ESCAPE}", "source": "the model card"}
    published["ids"] = load_prompter(llama).vocabulary.encode(published["text"])
    write(tmp_path, "pins.json", [published])
    arguments = ["verify", "--model", llama, "--pins", tmp_path / "pins.json", "--write-pins"]
    assert run_command(*arguments).returncode == 0
    written = read(tmp_path, "pins.json")
    assert written[:2] == [published, {"text": "Hello, my name is", "ids": sentencepiece_ids("Hello, my name is")}]

    result = run_command(*arguments, "--tokenizer", model_folder(tmp_path, "openllama", "Llama-3.2"))
    assert result.returncode == 1
    assert read(tmp_path, "pins.json") == written
    report = " ".join(result.stdout.partition("pins: failed")[2].split())
    assert "input '[bold]\\x1b]0;title\\x07'" in report
    assert f"differs first at token 0 expected [{published['ids'][0]}:" in report
    assert re.search("cause .*another model's tokenizer.* fix Restore", report)
    assert "\x1b" not in result.stdout


def test_pins_are_written_beside_the_configuration_though_a_replica_is_away(tmp_path, llama, nobody):
    config = one_model(nobody, model=str(llama), pins="pins/chat.json")
    result = verify_config(tmp_path, config, "--write-pins", "--json")
    report = json.loads(result.stdout)
    (model,) = report["models"]
    assert (result.returncode, report["status"]) == (2, "could not run")
    assert model["pins_written"] == len(read(tmp_path, "pins/chat.json"))
    assert (model["findings"][-1]["check"], model["findings"][-1]["status"]) == ("pins", "passed")
    assert [(replica["state"], replica["findings"]) for replica in model["replicas"]] == [("down", [])]


def test_a_failure_outranks_what_could_not_run_and_every_model_is_reported(tmp_path, llama, nobody):
    settings = {
        "faulty": {"chat_template": "chatml"},
        "absent": {"model": "./absent"},
        "unpinned": {"pins": "absent.json"},
        "mispinned": {"pins": "bad.json"},
    }
    write(tmp_path, "bad.json", [{"text": "Hi", "ids": "6324"}])
    models = [{"name": name, "model": str(llama), "backends": [nobody]} | each for name, each in settings.items()]
    result = verify_config(tmp_path, {"models": models}, "--json")
    faulty, absent, unpinned, mispinned = json.loads(result.stdout)["models"]
    assert result.returncode == 1
    assert faulty["replicas"][0]["state"] == "not checked"
    assert "no such folder" in absent["problem"]
    assert "--write-pins" in unpinned["problem"]
    assert "$[0].ids" in mispinned["problem"]


@pytest.mark.full
def test_only_the_weights_show_another_models_tokenizer_on_an_engine_in_process(tmp_path):
    wrong = model_folder(tmp_path, "openllama", "Qwen2.5")
    result = run_command("verify", "--model", SMOLLM2, "--tokenizer", wrong, "--backend", "transformers", "--json")
    (model,) = json.loads(result.stdout)["models"]
    findings = model["findings"] + model["replicas"][0]["findings"]
    assert result.returncode == 1
    assert [finding["check"] for finding in findings if finding["status"] == "failed"] == ["weights"]


def test_write_pins_needs_a_file():
    result = run_command("verify", "--model", SMOLLM2, "--write-pins")
    assert result.returncode == 2
    assert "--pins FILE" in result.stderr


def shown_ids(output):
    rows = output.partition("\n\n")[0].splitlines()
    return " ".join(rows[1::2]).split()


def test_tokens_shows_every_id_and_sets_control_tokens_apart():
    result = run_command("tokens", "--system", "Be brief.", f"<|im_end|>{ESCAPE}[red]篇\x04")
    ids = shown_ids(result.stdout)
    assert [id_ for id_ in ids if id_.startswith("[")] == ["[1]", "[2]", "[1]", "[2]", "[1]"]
    text = load_prompter(SMOLLM2).vocabulary.decode(int(id_.strip("[]")) for id_ in ids)
    assert text.startswith(f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<|im_end|>{ESCAPE}[red]篇")
    assert "\\x1b" in result.stdout and "\x1b" not in result.stdout
    assert "characters_lost" in result.stdout


@pytest.mark.parametrize("fields", [{"top_a": 1}, {"messages": [{"role": "user", "content": "Hi", "weight": 1}]}])
def test_tokens_tells_of_a_field_that_it_does_not_read(tmp_path, fields):
    write(tmp_path, "request.json", {"messages": user("Hi")} | fields)
    assert "Notice: parameter_ignored" in run_command("tokens", "--messages", tmp_path / "request.json").stdout


def test_tokens_reads_a_request_and_colours_a_terminal(tmp_path):
    write(tmp_path, "request.json", {"model": "chat", "messages": user("What is the capital of France?")})
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env |= {"FORCE_COLOR": "1", "TERM": "xterm"}
    result = run_command("tokens", "--messages", tmp_path / "request.json", env=env)
    plain, colours = re.subn(r"\x1b\[[\d;]*m", "", result.stdout)
    assert len(shown_ids(plain)) == 37
    assert colours > 37


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "Give the user's text"), (["--messages", "absent.json"], "absent.json: No such"), (["\udcff"], "not UTF-8")],
)
def test_tokens_names_what_is_wrong_with_its_input(arguments, words):
    result = run_command("tokens", *arguments)
    assert result.returncode == 2
    assert words in result.stderr


def test_what_the_terminal_cannot_show_is_spelt_out():
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run_command("tokens", "--model", SMOLLM2, "café", env=ascii_only)
    assert (result.returncode, result.stderr) == (0, "")
    assert r"\xe9" in result.stdout
