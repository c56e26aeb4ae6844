"""Faults of vLLM in process that need GPUs, on a stand-in for its engine."""

import sys
from collections import deque
from dataclasses import make_dataclass
from types import SimpleNamespace as Fields
from unittest.mock import MagicMock

import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from safetensors.numpy import save_file
from structlog.testing import capture_logs

from gateway.backends.base import BackendContext
from gateway.backends.vllm import VllmBackend
from gateway.cli import main
from gateway.config.schema import AdapterConfig, BackendConfig, ModelConfig
from gateway.types.generation import Sampling

CONFIG = BackendConfig(type="vllm")


class Engine:
    """As vLLM's executor does, it asks every worker, and reads their replies only up to the first error."""

    errored = False
    model_config = Fields(max_model_len=64, get_vocab_size=lambda: 1)
    scheduler_config = Fields(max_num_active_seqs=1)
    tokenizer = Fields(get_vocab=dict)

    def __init__(self, workers):
        self.vllm_config = Fields(
            parallel_config=Fields(world_size=workers, data_parallel_size=1), speculative_config=None
        )
        self.replies, self.is_running = [deque() for _ in range(workers)], True

    async def add_lora(self, name):
        for queue in self.replies:
            queue.append(name.startswith("good"))
        if not all(queue.popleft() for queue in self.replies):
            raise RuntimeError("Worker failed")

    def shutdown(self):
        self.is_running = False


@pytest.mark.parametrize(("workers", "starts"), [(1, 1), (4, 3)])
async def test_a_bad_adapter_harms_only_itself(monkeypatch, tmp_path, workers, starts):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").touch()
    adapters = tuple(AdapterConfig(name=name, path=str(tmp_path)) for name in ("good1", "bad1", "good2", "bad2"))
    model = ModelConfig(name="chat", model=str(tmp_path), backends=(CONFIG,), adapters=adapters)
    files = Fields(pooler=None, tokenizer_config={})
    backend, engines = VllmBackend(BackendContext(CONFIG, model, files, None)), []
    monkeypatch.setitem(sys.modules, "vllm.lora.request", Fields(LoRARequest=lambda name, *_: name))
    monkeypatch.setattr(backend, "_load", lambda: engines.append(Engine(workers)) or engines[-1])
    info = await backend.start()
    assert (info.adapters, set(info.adapter_errors)) == ({"good1", "good2"}, {"bad1", "bad2"})
    assert [engine.is_running for engine in engines] == [False] * (starts - 1) + [True]
    assert not any(engines[-1].replies)


def test_what_would_end_the_engine_is_refused():
    refusal = VllmBackend(BackendContext(CONFIG, None, None, None)).refusal
    assert refusal(Sampling(logit_bias=dict.fromkeys(range(1025), 1))).parameter == "logit_bias"
    assert refusal(Sampling(min_tokens=1, stop_token_ids=frozenset(range(128)))).parameter == "stop_token_ids"
    assert not refusal(Sampling(logit_bias=dict.fromkeys(range(1024), 1), stop_token_ids=frozenset(range(128))))


def loaded_with(monkeypatch, tmp_path, weight, settings):
    """What `from_engine_args` gets, from a release whose arguments have these settings."""
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({f"base_model.model.{weight}": np.zeros(1)}, tmp_path / "adapter_model.safetensors")
    adapters = (AdapterConfig(name="tuned", path=str(tmp_path)),)
    model = ModelConfig(name="chat", model=str(tmp_path), backends=(CONFIG,), adapters=adapters)
    vllm = MagicMock()
    vllm.AsyncEngineArgs = make_dataclass("Arguments", settings, bases=(Fields,), init=False)
    for module in ("config", "engine.arg_utils", "usage.usage_lib", "v1.engine.async_llm"):
        monkeypatch.setitem(sys.modules, f"vllm.{module}", vllm)
    monkeypatch.setattr("gateway.backends.vllm.detach_child_processes", lambda: None)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    files = Fields(pooler=None, tokenizer_config={}, commit=None, config={})
    VllmBackend(BackendContext(CONFIG, model, files, None))._load()
    (arguments,), options = vllm.AsyncLLM.from_engine_args.call_args
    assert options["usage_context"] is vllm.UsageContext.OPENAI_API_SERVER
    return vars(arguments)


@pytest.mark.parametrize(
    ("weight", "is_needed"),
    [("lm_head.lora_A.weight", True), ("model.embed_tokens.lora_embedding_A", True), ("v_proj.lora_A.weight", False)],
)
def test_an_adapters_weights_for_embeddings_are_not_left_out(monkeypatch, tmp_path, weight, is_needed):
    setting = "enable_lora_embedding_modules"
    assert loaded_with(monkeypatch, tmp_path, weight, [setting])[setting] is is_needed
    assert setting not in loaded_with(monkeypatch, tmp_path, weight, [])


def share(value, **more):
    return {"engine_args": {"gpu_memory_utilization": value}, **more}


@pytest.mark.parametrize(
    ("first", "second", "full_gpu"),
    [
        ({}, {}, 0),
        ({"devices": [0, 1]}, {"devices": [1, 2]}, 1),
        ({"engine_args": {"tensor_parallel_size": 4}}, {"devices": [3]}, 3),
        (share(0.6), share(0.5), 0),
        (share(0.7), share(0.3), None),
        ({}, {"devices": [1]}, None),
        ({"engine_args": {"kv_cache_memory_bytes": 2**29}}, {}, None),
    ],
    ids=str,
)
def test_check_refuses_workers_that_overfill_a_gpu(tmp_path, first, second, full_gpu):
    models = [
        {"name": name, "model": "org/model", "backends": [{"type": "vllm", **worker}]}
        for name, worker in (("one", first), ("two", second))
    ]
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump({"models": models}))
    result = CliRunner().invoke(main, ["check", "--config", str(tmp_path / "gateway.yaml")])
    if full_gpu is None:
        assert result.exit_code == 0, result.output
    else:
        assert result.exit_code == 2 and f"do not fit on GPU {full_gpu} together: vllm of one takes" in result.output


@pytest.mark.parametrize(
    ("visible", "is_installed", "flags", "kind"),
    [
        ("0", True, ["--model", "org/model"], "vllm"),
        ("", True, ["--model", "org/model"], "transformers"),
        ("0", False, ["--model", "org/model"], "transformers"),
        ("0", True, ["--model", "org/model", "--backend", "transformers"], "transformers"),
        ("0", True, [], "transformers"),
    ],
)
def test_serve_takes_vllm_for_a_model_on_a_gpu(monkeypatch, tmp_path, visible, is_installed, flags, kind):
    monkeypatch.setattr("gateway.backends.gpus._NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr("gateway.backends.gpus.find_spec", lambda _: is_installed)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for name in ("server.process.listen", "telemetry.logs.configure_logging"):
        monkeypatch.setattr(f"gateway.{name}", MagicMock())
    monkeypatch.setattr("gateway.server.process.serve", serve := MagicMock())
    with capture_logs() as events:
        assert CliRunner().invoke(main, ["serve", *flags]).exit_code == 0
    assert serve.call_args.args[0].models[0].backends[0].type == kind
    assert [event["backend"] for event in events if event["event"] == "engine_chosen"] == ["vllm"] * (kind == "vllm")
