"""Real vLLM engines inside the gateway's process."""

import os
import signal
import subprocess
from itertools import islice

import pytest
import yaml

from tests.support.engines import (
    FRANCE,
    PARIS,
    VLLM_ON_CPU,
    endless,
    is_alive,
    process_tree,
    text_of,
    vllm_environment,
    vllm_worker,
    with_vllm,
)
from tests.support.folders import model_folder
from tests.support.needs import ROOT, SMOLLM2
from tests.support.process import Gateway, one_model, wait_until
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
KEYS = {name: f"secret-{name}" for name in ("TEAM_A_KEY", "TEAM_B_KEY", "OPS_KEY", "TGI_KEY")}
CACHE_KEYS = """
import sys
from pathlib import Path
from gateway.backends.base import BackendContext
from gateway.backends.vllm_arguments import engine_arguments
from gateway.server.config_file import load_config
from gateway.model.load import read_model_files
from vllm.engine.arg_utils import AsyncEngineArgs

(model,) = load_config(Path(sys.argv[1])).models
workers = [engine_arguments(BackendContext(each, model, read_model_files(model), None)) for each in model.backends[:2]]
workers += [each | {"additional_config": {}} for each in workers]
configs = [AsyncEngineArgs(**each).create_engine_config() for each in workers]
print(*[c.compute_hash() if hasattr(c, "compute_hash") else hash(repr(c.compile_factors())) for c in configs])
"""


def engine_cores(gateway):
    """In the order in which they started."""
    children = filter(is_alive, process_tree(gateway.process.pid)[1:])
    return sorted((child for child in children if "EngineCor" in child.name()), key=lambda child: child.create_time())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The preset of two A100s and an overflow TGI, with a small model and room for one request on each worker."""
    config = yaml.safe_load((ROOT / "config/a100-tgi-overflow.yaml").read_text())
    config["server"]["host"] = "127.0.0.1"
    (model,) = config["models"]
    model["model"] = SMOLLM2
    *workers, overflow = model["backends"]
    for worker in workers:
        del worker["max_concurrency"]
        worker["engine_args"] = VLLM_ON_CPU | {"max_num_seqs": 1}
    options = with_vllm()
    options["command"].insert(0, "setsid")  # a process group of its own, as a shell gives it
    # On a CPU, `devices` are NUMA nodes. With this variable present, they need not exist.
    options["env"] = options["env"] | KEYS | {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with TgiServer(api_key=KEYS["TGI_KEY"]) as tgi:
        overflow["url"] = tgi.url
        with Gateway(tmp_path_factory.mktemp("pair"), config, key=KEYS["OPS_KEY"], **options) as gateway:
            gateway.wait_for_states("ready", "ready", "ready", seconds=400)
            yield gateway


def backend_of(stream):
    return stream.response.headers["x-gateway-backend"]


def wait_until_idle(gateway):
    wait_until(lambda: not any(replica["in_flight"] for replica in gateway.replicas()))


def test_two_workers_serve_at_once(pair):
    with pair.chat(**endless(), stream=True) as first, pair.chat(FRANCE, temperature=0, stream=True) as second:
        assert text_of(second) == PARIS
        assert {backend_of(first), backend_of(second)} == {"gpu0", "gpu1"}
        assert text_of(islice(first, 4)).startswith(" red green blue")
    wait_until_idle(pair)


def test_the_workers_have_their_own_devices_and_compile_cache_keys(pair):
    devices = {event["backend"]: event["devices"] for event in pair.events("engine_loaded")}
    assert devices == {"gpu0": ["cpu:0"], "gpu1": ["cpu:1"]}
    command = [with_vllm()["command"][0], "-c", CACHE_KEYS, pair.config_path]
    keys = subprocess.check_output(command, env=vllm_environment() | KEYS, text=True).splitlines()[-1].split()
    assert keys[0] != keys[1]
    assert keys[2] == keys[3], "vLLM now tells devices apart by itself"


def test_tgi_takes_what_the_workers_have_no_slot_for(pair):
    with pair.chat(**endless(), stream=True) as first, pair.chat(**endless(), stream=True) as second:
        third = pair.chat(stream=True)
        assert (backend_of(third), text_of(third)) == ("overflow", "Hello.")
        for worker in map(backend_of, (first, second)):
            assert pair.metric("gateway_capacity_requests", backend=worker) == 1
            assert 0 < pair.metric("gateway_kv_cache_usage_ratio", backend=worker) < 1
            assert pair.metric("gateway_preemptions_total", backend=worker) == 0
    wait_until(lambda: pair.metric("gateway_kv_cache_usage_ratio") == 0)
    wait_until_idle(pair)


def test_a_cut_is_counted_under_its_worker(pair):
    stream = pair.chat(FRANCE, temperature=0, max_tokens=3, stream=True)
    assert text_of(stream) == "The capital of"
    cuts = {name: pair.metric("gateway_truncations_total", backend=name) for name in ("gpu0", "gpu1")}
    assert (cuts.pop(backend_of(stream)), *cuts.values()) == (1, 0)


def test_a_killed_engine_loses_no_stream_and_comes_back(pair):
    cores = dict(zip((event["backend"] for event in pair.events("engine_loaded")), engine_cores(pair), strict=True))
    stream = pair.chat(**endless(), max_tokens=60, stream=True, stream_options={"include_usage": True})
    chunks = list(islice(stream, 5))
    victim = backend_of(stream)
    remains = process_tree(cores[victim].pid)
    cores[victim].kill()
    chunks += stream

    assert text_of(chunks) == " red green blue" * 20
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 60)
    assert [event["backend"] for event in pair.events("backend_failed")] == [victim]
    assert pair.wait_for_event("replica_ready", 400, count=4)["backend"] == victim
    assert not any(map(is_alive, remains))
    test_two_workers_serve_at_once(pair)


def test_ctrl_c_lets_open_streams_finish_and_leaves_no_engine_behind(pair):
    processes = process_tree(pair.process.pid)
    assert len(engine_cores(pair)) == 2
    failures = pair.events("backend_failed")
    streams = [pair.chat(**endless(), max_tokens=90, stream=True) for _ in range(2)]
    assert set(map(backend_of, streams)) == {"gpu0", "gpu1"}
    os.killpg(pair.process.pid, signal.SIGINT)  # as a terminal does
    pair.wait_for_event("draining")
    assert pair.metric("gateway_in_flight_requests") == 2

    assert list(map(text_of, streams)) == [" red green blue" * 30] * 2
    assert pair.process.wait(120) == 0
    assert pair.events("backend_failed") == failures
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


def test_a_failed_start_names_its_cause(start_gateway):
    worker = vllm_worker(engine_args=VLLM_ON_CPU | {"kv_cache_memory_bytes": 2**23})
    gateway = start_gateway(one_model(worker), ready=False, **with_vllm())
    problem = gateway.wait_for_event("replica_down", 400)["problem"]
    assert "KV cache" in problem and "See root cause above" not in problem


def test_bitsandbytes_without_its_plugin_names_the_plugin(start_gateway):
    options = with_vllm()
    options["env"] = options["env"] | {"VLLM_PLUGINS": ""}  # loads none, whatever is installed
    gateway = start_gateway(one_model(vllm_worker(quantization="bitsandbytes-nf4")), ready=False, **options)
    assert "pip install vllm-bnb-plugin" in gateway.wait_for_event("replica_down", 300)["problem"]
