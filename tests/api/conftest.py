import pytest

from tests.support.process import Gateway, one_model
from tests.support.scripted import Script, ScriptedEngine


@pytest.fixture(scope="session")
def _shared_pair(tmp_path_factory):
    with ScriptedEngine(context=2048) as engine:
        config = one_model(engine.backend())
        config["models"].append(config["models"][0] | {"name": "capped/é", "max_output_tokens": 5})
        with Gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


@pytest.fixture
def gateway(_shared_pair, engine):
    """SmolLM2's tokenizer and template on a scripted engine, as "chat" and, with a cap of 5 tokens, "capped/é"."""
    return _shared_pair[0]


@pytest.fixture
def engine(_shared_pair):
    engine = _shared_pair[1]
    engine.script = Script()
    engine.requests.clear()
    return engine
