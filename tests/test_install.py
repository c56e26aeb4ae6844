"""The package as users get it: outside the checkout with no extra, and by `make run` with the right torch."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.needs import ROOT
from tests.support.process import free_port, one_model

pytestmark = pytest.mark.full


def run(*command):
    subprocess.run([*map(str, command)], check=True, timeout=300)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_a_chat_and_its_page(source, tmp_path, start_engine, start_gateway):
    uv, environment = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "environment"
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--python", environment, "--constraint", ROOT / "constraints.txt", package)
    assert not list(environment.glob("lib/*/site-packages/torch"))

    gateway = start_gateway(one_model(start_engine().backend()), command=[environment / "bin/gateway"])
    assert gateway.chat().choices[0].message.content == "Hello."
    assert "<title>" in gateway.http.get("/ui", follow_redirects=True).text


@pytest.fixture
def index(tmp_path):
    """In place of PyTorch's."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/index.html").write_text('<a href="torch-2.13.0%2Bcpu.whl">torch-2.13.0+cpu.whl</a>')
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def indexes_of_make_run(index, *settings, path=""):
    command = [needs.program("make"), "--dry-run", "--always-make", "run", f"PYTHON={sys.executable}"]
    options = {"cwd": ROOT, "env": {"PATH": f"{path}:{os.defpath}"}, "text": True, "timeout": 30}
    output = subprocess.check_output([*command, f"TORCH_CPU_INDEX={index}", *settings], **options)
    (install,) = (line for line in output.splitlines() if "pip install" in line)
    return [each.split("'")[1] for each in install.split("--extra-index-url")[1:]]


@pytest.mark.skipif(
    sys.platform != "linux" or bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists(),
    reason="this machine has a GPU, or its torch has no CUDA build",
)
def test_make_run_takes_the_cpu_build_only_without_a_gpu_and_from_an_index_that_answers(index, tmp_path):
    assert indexes_of_make_run(index) == [index]
    assert indexes_of_make_run(index, "TORCH_INDEX_URL=") == []
    assert indexes_of_make_run(index, f"TORCH_INDEX_URL={index}/mirror") == [f"{index}/mirror"]
    assert indexes_of_make_run(f"{index}/absent") == []
    assert indexes_of_make_run(f"http://127.0.0.1:{free_port()}") == []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert indexes_of_make_run(f"http://127.0.0.1:{silent.getsockname()[1]}") == []
    (tmp_path / "nvidia-smi").touch(0o755)
    assert indexes_of_make_run(index, path=tmp_path) == []
