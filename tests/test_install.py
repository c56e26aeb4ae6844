"""The package as users get it: outside the checkout, with no extra, and so with no torch."""

import subprocess
import sys

import pytest

from tests.support.needs import ROOT
from tests.support.process import one_model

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
