import socket
import sys

import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import run_command

pytestmark = pytest.mark.full


def test_check_loads_no_model(tmp_path):
    path = tmp_path / "gateway.yaml"
    path.write_text("models: [{name: a, model: nobody/nothing, backends: [{type: vllm}]}]")
    result = run_command("check", "--config", path)
    assert (result.returncode, result.stdout) == (0, f"{path} is valid: 1 model, 1 backend, 0 keys\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --config absent.yaml", "absent.yaml: No such file"),
        ("serve --config absent.yaml --model a", "--model cannot go with --config"),
        ("serve --url http://127.0.0.1:1", "--url needs --backend"),
        ("serve --backend tgi", "needs --url"),
        ("serve --host 0.0.0.0", "open to the network"),
        ("serve --port 0 --model ./absent", "no such folder"),
        ("serve --port 0 --backend vllm", "needs the `vllm` extra"),
    ],
)
def test_a_mistake_ends_with_its_cause_and_no_traceback(tmp_path, arguments, message):
    result = run_command(*arguments.split(), cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_command("serve", "--port", taken.getsockname()[1])
    assert result.returncode == 2 and "Address already in use" in result.stderr


def test_one_model_needs_no_file_and_the_printed_example_runs(start_engine, start_gateway, capsys):
    engine = start_engine()
    on_a_terminal = "import os; os.isatty = lambda descriptor: descriptor == 1; from gateway.cli import main; main()"
    arguments = ["--model", SMOLLM2, "--backend", "vllm-http", "--url", engine.url]
    gateway = start_gateway(arguments=arguments, command=[sys.executable, "-c", on_a_terminal])
    ready, _, example = gateway.out_path.read_text().strip().partition("\n")
    assert ready.startswith(f"Ready: {gateway.url}/v1")
    exec(example, {})
    assert capsys.readouterr().out == "Hello.\n"
