"""pyproject.toml and the constraints, against what the code imports and what the extras need."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.needs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OURS = ("gateway", "bench", "deploy", "tests")
IN_AN_ENVIRONMENT_OF_ITS_OWN = {"text-generation", "interegular"}


@cache
def owners():
    """The installed package of each module, since several packages share `google` and `opentelemetry`."""
    found = {}
    for package in distributions():
        name = canonicalize_name(package.name)
        for line in (package.read_text("RECORD") or "").splitlines():
            path = line.partition(",")[0]
            if path.endswith(".py"):
                found[path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")] = name
    return found


def package_of(module):
    while module not in owners() and "." in module:
        module = module.rpartition(".")[0]
    return owners().get(module, canonicalize_name(module))


def imported_modules(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", OURS)
def test_every_imported_package_is_declared(folder):
    extras = [each for name, extra in EXTRAS.items() if name != "dev" or folder != "gateway" for each in extra]
    declared = {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"] + extras}
    foreign = {name for name in imported_modules(folder) if name.split(".")[0] not in {*OURS, *sys.stdlib_module_names}}
    assert set(map(package_of, foreign)) - declared - IN_AN_ENVIRONMENT_OF_ITS_OWN == set()


@pytest.mark.full
@pytest.mark.parametrize("python", ["3.11", "3.13"])
def test_the_vllm_extra_resolves_under_the_constraints(python):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--constraint=constraints.txt"]
    command += ["--extra=vllm", "--extra=tracing", f"--python-version={python}"]
    done = subprocess.run(
        [*command, "--python-platform=x86_64-manylinux_2_34"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "\nvllm==" in done.stdout and "\nvllm-bnb-plugin==" in done.stdout


def test_no_test_file_imports_another():
    files = list((ROOT / "tests").rglob("*.py"))
    assert files
    assert [path for path in files if re.search(r"^\s*(from|import) tests[\w.]*\.test_", path.read_text(), re.M)] == []
