from types import SimpleNamespace

import pytest

from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model
from tests.support.scripted import ScriptedEngine


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return str(model_folder(tmp_path_factory.mktemp("qwen"), "qwen3", "Qwen3-0.6B"))


@pytest.fixture(scope="module")
def qwen(qwen_folder, tmp_path_factory):
    """A model that reasons and calls tools, under two names and for two keys."""
    with ScriptedEngine(qwen_folder) as engine:
        config = one_model(engine.backend(), model=qwen_folder)
        config["models"].append(config["models"][0] | {"name": "other"})
        config["keys"] = [{"name": name, "key": f"{name}-0123456789abcdef", "admin": True} for name in ("ann", "bob")]
        with Gateway(tmp_path_factory.mktemp("gateway"), config, key="ann-0123456789abcdef") as gateway:
            yield SimpleNamespace(gateway=gateway, engine=engine)
