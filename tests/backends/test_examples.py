"""The files in config/."""

import json
import os
import subprocess

import msgspec
import pytest

from gateway.backends.base import BackendContext
from gateway.backends.vllm_arguments import engine_arguments
from gateway.config.schema import BackendConfig
from gateway.server.config_file import load_config
from tests.support import needs
from tests.support.engines import with_vllm
from tests.support.folders import load_prompter, model_config
from tests.support.process import run_command

EXAMPLES = sorted((needs.ROOT / "config").glob("*.yaml"))
KEYS = {name: f"secret-{name}" for name in ("TEAM_A_KEY", "TEAM_B_KEY", "OPS_KEY", "TGI_KEY")}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_passes_the_check(path):
    result = run_command("check", "--config", path, env=os.environ | KEYS)
    assert result.returncode == 0, result.stderr


def test_vllm_gets_the_hubs_tokenizer_and_its_devices_beside_the_users_additional_config():
    backend = BackendConfig(type="vllm", devices=(2, 3), engine_args={"additional_config": {"own": 1}})
    context = BackendContext(backend, model_config(needs.SMOLLM2), load_prompter(needs.SMOLLM2).files, None)
    arguments = engine_arguments(context)
    assert arguments["additional_config"] == {"own": 1, "devices": [2, 3]}
    assert backend.engine_args == {"additional_config": {"own": 1}}
    assert [arguments[name] for name in ("tokenizer_mode", "config_format", "load_format")] == ["hf"] * 3


@pytest.mark.full
def test_vllm_accepts_the_arguments_of_the_a100_presets(monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    files = load_prompter(needs.SMOLLM2).files  # in place of each preset's own
    arguments = [
        engine_arguments(BackendContext(backend, model, files, None))
        for path in EXAMPLES
        for model in load_config(path).models
        for backend in model.backends
        if backend.type == "vllm"
    ]
    program = """
import json, sys
from vllm.engine.arg_utils import AsyncEngineArgs
parsed = [AsyncEngineArgs(**each) for each in json.load(sys.stdin)]
print(json.dumps([[each.device_ids, each.tensor_parallel_size] for each in parsed]))
"""
    options = with_vllm()
    command = [options["command"][0], "-c", program]
    output = subprocess.check_output(command, input=msgspec.json.encode(arguments), env=options["env"])
    placements = json.loads(output.splitlines()[-1])
    assert placements[:6] == [[[0, 1, 2, 3], 4], [[4, 5, 6, 7], 4], [[0], 1], [[1], 1], [[2], 1], [[3], 1]]
