"""A `split_pattern` that the model's files do not state serves only once it is proven."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from gateway.model.split_patterns import NAMES, PROBE
from gateway.types.errors import SetupError
from gateway.verify.files import verify_files
from tests.support.folders import load_prompter, model_config, update, write
from tests.support.needs import SMOLLM2
from tests.support.process import one_model, run_command
from tests.support.scripted import load_tokenizer
from tests.support.tokenizer_kinds import write_gguf

pytestmark = pytest.mark.full


@pytest.fixture
def folder(tmp_path):
    """SmolLM2's vocabulary under an unknown class. `smollm` is its pattern, and `gpt-2` is nearly the same."""
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOLLM2, name), folder)
    update(folder, "tokenizer_config.json", tokenizer_class="TomorrowTokenizer")
    return folder


def test_the_probe_tells_all_known_patterns_apart(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    ids = {tuple(load_prompter(path, split_pattern=name).vocabulary.encode(PROBE)) for name in NAMES}
    assert len(ids) == len(NAMES)


@pytest.mark.parametrize(
    ("pattern", "pinned", "status", "words"),
    [
        ("smollm", [], "failed", "nothing proves"),
        ("smollm", ["Hello, my name is"], "failed", "nothing proves"),
        ("smollm", [PROBE], "passed", "the pins prove"),
        ("gpt-2", [PROBE], "failed", "nothing proves"),
        ("qwen2", [], "failed", "of the vocabulary's own tokens apart"),
    ],
)
def test_pins_prove_a_pattern_only_if_they_rule_the_others_out(folder, pattern, pinned, status, words):
    write(folder, "pins.json", [{"text": text, "ids": load_tokenizer(SMOLLM2).encode(text).ids} for text in pinned])
    settings = {"split_pattern": pattern, "pins": str(folder / "pins.json")}
    found = verify_files(load_prompter(folder, **settings), model_config(folder, **settings))
    (finding,) = (finding for finding in found if finding.check == "split_pattern")
    assert finding.status == status and words in finding.summary


def test_a_replica_proves_a_pattern_or_gets_no_traffic(folder, start_engine, start_gateway):
    engine = start_engine()
    config = one_model(engine.backend(), model=str(folder), split_pattern="gpt-2")
    gateway = start_gateway(config, ready=False)
    gateway.wait_for_states("quarantined")
    assert [f["check"] for f in gateway.replicas()[0]["findings"] if f["status"] == "failed"] == ["split_pattern"]
    assert gateway.post().status_code == 503

    config["models"][0]["split_pattern"] = "smollm"
    gateway.write_config(config)
    gateway.wait_for_states("ready")
    assert gateway.chat().choices[0].message.content == "Hello."


@pytest.mark.parametrize("is_up", [True, False])
def test_a_guess_is_pinned_only_after_a_replica_proved_it(folder, start_engine, is_up):
    engine, pins = start_engine(), folder / "pins.json"
    write(
        folder, "gateway.yaml", one_model(engine.backend(), model=str(folder), split_pattern="smollm", pins=str(pins))
    )
    if not is_up:
        engine.stop()
    done = run_command("verify", "--config", folder / "gateway.yaml", "--write-pins", "--json")
    assert pins.exists() == is_up, done.stderr
    summaries = [finding["summary"] for finding in json.loads(done.stdout)["models"][0]["findings"]]
    assert any("the pins prove" in summary for summary in summaries) == is_up


@pytest.mark.parametrize(
    ("source", "pattern", "words"),
    [
        (None, "lama3", "unknown name `lama3`. Choose from"),
        (None, r"(\p{L}", "not a regular expression"),
        (SMOLLM2, "smollm", "tokenizer.json has its own way"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(folder, source, pattern, words):
    with pytest.raises(SetupError, match=words):
        load_prompter(source or folder, split_pattern=pattern)
