from contextlib import ExitStack

import pytest

from tests.formats.families import CALLS, UNREADABLE, folder_for, source
from tests.support.folders import model_folder
from tests.support.process import Gateway
from tests.support.scripted import ScriptedEngine


def _invented(root, text):
    return folder_for(root, text), "<|fin|>"


@pytest.fixture(scope="session")
def _models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {
        name: (model_folder(root, "qwen3", name), "<|im_end|>") for name in ("Qwen3-0.6B", "Qwen3.5", "Qwen3-Coder")
    }
    folders["gpt-oss"] = model_folder(root, "byte-level", "gpt-oss"), "<|return|>"
    folders |= {"keyed": _invented(root, source(CALLS["keyed"])), "unreadable": _invented(root, source(UNREADABLE))}
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(ScriptedEngine(folder, end=end)) for name, (folder, end) in folders.items()
        }
        listed = [
            {"name": name, "model": str(folders[name][0]), "backends": [engines[name].backend()]} for name in folders
        ]
        gateway = stack.enter_context(Gateway(root, {"models": listed}))
        gateway.wait_for_states(*["ready"] * len(listed))
        yield gateway, engines


@pytest.fixture
def gateway(_models):
    return _models[0]


@pytest.fixture
def engines(_models):
    for engine in _models[1].values():
        engine.requests.clear()
    return _models[1]
