"""Real vLLM engines inside the gateway's process."""

import signal
from itertools import islice

import pytest

from tests.support.engines import FRANCE, PARIS, endless, is_alive, process_tree, text_of, vllm_worker, with_vllm
from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model, user, wait_until

pytestmark = pytest.mark.full


def engine_cores(gateway):
    """In the order in which they started."""
    children = filter(is_alive, process_tree(gateway.process.pid)[1:])
    return sorted((child for child in children if "EngineCor" in child.name()), key=lambda child: child.create_time())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    config = one_model(*(vllm_worker(name=name, max_concurrency=1) for name in "ab"))
    with Gateway(tmp_path_factory.mktemp("pair"), config, **with_vllm()) as gateway:
        gateway.wait_for_states("ready", "ready", seconds=400)
        yield gateway


def test_two_workers_serve_at_once(pair):
    with pair.chat(**endless(), stream=True) as first:
        second = pair.post(messages=user(FRANCE), temperature=0)
        assert second.json()["choices"][0]["message"]["content"] == PARIS
        assert {first.response.headers["x-gateway-backend"], second.headers["x-gateway-backend"]} == {"a", "b"}
        assert text_of(islice(first, 4)).startswith(" red green blue")
    wait_until(lambda: not any(replica["in_flight"] for replica in pair.replicas()))


def test_a_killed_engine_loses_no_stream_and_comes_back(pair):
    cores = dict(zip((event["backend"] for event in pair.events("replica_ready")), engine_cores(pair), strict=True))
    stream = pair.chat(**endless(), max_tokens=60, stream=True, stream_options={"include_usage": True})
    chunks = list(islice(stream, 5))
    victim = stream.response.headers["x-gateway-backend"]
    remains = process_tree(cores[victim].pid)
    cores[victim].kill()
    chunks += stream

    assert text_of(chunks) == " red green blue" * 20
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 60)
    assert [event["backend"] for event in pair.events("backend_failed")] == [victim]
    assert pair.wait_for_event("replica_ready", 400, count=3)["backend"] == victim
    assert not any(map(is_alive, remains))
    test_two_workers_serve_at_once(pair)


def test_sigterm_leaves_no_engine_behind(pair):
    processes = process_tree(pair.process.pid)
    assert len(engine_cores(pair)) == 2
    pair.process.send_signal(signal.SIGTERM)
    assert pair.process.wait(120) == 0
    wait_until(lambda: not any(map(is_alive, processes)), 10, "the engines to be gone")


def test_sigterm_during_start_up_leaves_no_engine_behind(start_gateway):
    gateway = start_gateway(one_model(vllm_worker()), ready=False, **with_vllm())

    def engine_is_spawned():
        processes = process_tree(gateway.process.pid)
        return any("spawn_main" in " ".join(p.cmdline()) for p in processes if is_alive(p)) and processes

    processes = wait_until(engine_is_spawned, 300)
    gateway.process.send_signal(signal.SIGTERM)
    try:
        assert gateway.process.wait(120) == 0
        wait_until(lambda: not any(map(is_alive, processes)), 10, "the engine to be gone")
    finally:
        for process in filter(is_alive, processes):
            process.kill()
    assert not gateway.events("replica_ready")


def test_the_weights_reveal_another_models_tokenizer(start_gateway, tmp_path):
    """The engine loads the same wrong tokenizer, so no comparison of ids could tell."""
    config = one_model(vllm_worker(), tokenizer=str(model_folder(tmp_path, "llama2", "Qwen2.5")))
    gateway = start_gateway(config, ready=False, **with_vllm())
    assert gateway.wait_for_event("replica_quarantined", 400)["problem"].startswith("weights: ")
    assert not gateway.events("replica_ready")
