"""What a reload does to the replicas that it keeps, and to the requests that run on those that it replaces."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.process import Gateway, one_model, wait_until
from tests.support.reloads import reload
from tests.support.scripted import Script, ScriptedEngine


class Babbler(ScriptedEngine):
    """Fails `weights`."""

    def _script_for(self, request, body):
        self.requests.append(body)
        return Script("zq zq zq")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with ScriptedEngine() as first, Gateway(tmp_path_factory.mktemp("reloads"), one_model(first.backend())) as started:
        yield started


def test_a_failure_that_is_no_longer_accepted_stops_the_traffic_at_once(gateway, cleanup):
    backend = cleanup.enter_context(Babbler()).backend()
    reload(gateway, one_model(backend, accept=["weights"]))
    assert gateway.post().status_code == 200
    reload(gateway, one_model(backend))
    assert gateway.post().status_code == 503
    assert gateway.replicas()[0]["problem"].startswith("weights: ")
    assert gateway.metric("gateway_tokenizer_verified") == 0


@pytest.mark.full
def test_accepting_a_failure_does_not_wait_for_the_next_try(start_gateway, cleanup):
    engine = cleanup.enter_context(Babbler())
    gateway = start_gateway(one_model(engine.backend()), ready=False)
    wait_until(lambda: len(engine.requests) == 3 * 6, 60)  # after the sixth try, the next is 16 s away
    reload(gateway, one_model(engine.backend(), accept=["weights"]))
    gateway.wait_for_states("ready", seconds=8)
    assert gateway.post().status_code == 200


@pytest.mark.parametrize(
    "edits",
    [
        [({"api_key": "new"}, {})],
        [({"name": "renamed"}, {})],
        [({}, {"adapters": [{"name": "sql"}]})],
        [({"api_key": "second"}, {}), ({"api_key": "third"}, {})],
        pytest.param(
            [({}, {"chat_template": "chatml"}), ({"api_key": "new"}, {"chat_template": "chatml"})],
            marks=pytest.mark.full,
        ),
    ],
    ids=["key", "name", "adapters", "twice", "template"],
)
def test_running_requests_count_across_a_reload(gateway, start_engine, edits):
    engine = start_engine()
    engine.adapters, engine.script = ["sql"], Script(fault="hang", fault_after=1)
    reload(gateway, one_model(engine.backend(max_concurrency=2)))
    streams = [gateway.chat(stream=True) for _ in range(2)]
    engine.script = Script()
    for backend, model in edits:
        reload(gateway, one_model(engine.backend(max_concurrency=2, **backend), **model))
    assert [replica["in_flight"] for replica in gateway.replicas()] == [2]
    with ThreadPoolExecutor() as pool:
        later = [pool.submit(gateway.post) for _ in range(2)]
        wait_until(lambda: gateway.metric("gateway_queued_requests") == 2)
        assert len(engine.requests) == 2
        streams[0].close()
        assert [each.result().status_code for each in later] == [200, 200]
    streams[1].close()
    wait_until(lambda: [replica["in_flight"] for replica in gateway.replicas()] == [0])
