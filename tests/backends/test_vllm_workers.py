"""Faults of vLLM in process that need GPUs, on a stand-in for its engine."""

import sys
from collections import deque
from types import SimpleNamespace as Fields

import pytest

from gateway.backends.base import BackendContext
from gateway.backends.vllm import VllmBackend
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
