"""The configurations, pins and chart values of each release still load, and mean the same. Never edit those files.

A release's folder leaves out the files that an earlier one has unchanged.
"""

import json
import shutil

import pytest

from gateway.config.schema import ModelConfig
from gateway.prompt.load import load_tokenizer
from gateway.server.config_file import load_config
from gateway.verify.pins import check_pins, write_pins
from tests.config.released.meaning import RELEASES, VARIABLES, of_config, of_values
from tests.support import needs


def cases(folder):
    paths = [path for release in RELEASES for path in sorted((release / folder).glob("*.yaml"))]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def assert_same(now, path):
    then = json.loads(path.with_suffix(".json").read_text())
    assert without_new_keys(now, then) == then


def without_new_keys(now, then):
    if isinstance(now, dict) and isinstance(then, dict) and then:
        return {key: without_new_keys(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_keys, now, then))
    return now


@cases("config")
def test_a_configuration_gives_every_key_the_same_value(path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    assert_same(of_config(load_config(path), path), path)


@pytest.mark.full
@cases("values")
def test_chart_values_give_the_same_objects_and_settings(path):
    now = of_values(path, needs.ROOT / "helm")
    if keys := now["ConfigMap/llm-gateway"]["gateway.yaml"].get("keys"):  # the changelog names the scraper's key
        keys[:] = [key for key in keys if not key.get("metrics")]
    assert_same(now, path)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_pins_pass_and_stay_when_more_are_written(tmp_path, release):
    prompter = load_tokenizer(ModelConfig(name="chat", model=needs.SMOLLM2, backends=()), serving=False)
    then = json.loads((release / "pins.json").read_bytes())
    path = shutil.copy(release / "pins.json", tmp_path)
    assert check_pins(prompter, path).summary == f"{len(then)} texts have their pinned ids"
    write_pins(prompter, path)
    assert json.loads((tmp_path / "pins.json").read_bytes())[: len(then)] == then
