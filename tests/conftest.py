import itertools
import os
import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.process import Gateway
from tests.support.scripted import ScriptedEngine

pytest_plugins = ["tests.support.tgi_fixtures"]

# Seeded, so that a failure here is a failure everywhere.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Container images set this. Every server that a test starts would compile its libraries anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores Ctrl-C, and so would every command that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers share a process: those of one file, or of one backend in the contract suite."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}/{item.path.stem}"))


@pytest.fixture(autouse=True, scope="session")
def _state_outside_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _idle_gateways_hold_nothing():
    """For those that outlive the test. The others are checked as they stop."""
    yield
    for gateway in Gateway.running:
        gateway.assert_holds_nothing()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_engine(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(ScriptedEngine(*arguments, **options))


@pytest.fixture
def start_gateway(cleanup, tmp_path):
    folders = (tmp_path / f"gateway-{number}" for number in itertools.count())
    return lambda config=None, **options: cleanup.enter_context(Gateway(next(folders), config, **options))
