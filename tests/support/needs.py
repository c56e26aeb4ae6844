"""What tests need from outside the repository. A missing tool skips a test, and fails it in CI."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TOOLS = ROOT / ".tools"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


def shared(path):
    """A public tokenizer, template or spec, such as "data/tokenizers/qwen3". Only tests of that file ask for it."""
    if not (SHARED / path).exists():
        pytest.skip(f"../shared/{path} is absent")
    return SHARED / path


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing; .ci/install-tools installs it")


def program(name):
    return shutil.which(name, path=f"{TOOLS / 'conda/bin'}{os.pathsep}{os.environ['PATH']}") or missing(name)
