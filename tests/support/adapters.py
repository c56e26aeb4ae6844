"""A LoRA adapter for SmolLM2 with random weights, in peft's form and in llama.cpp's."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import save_file

from tests.support.needs import SMOLLM2

RANK, ALPHA = 20, 40  # above vLLM's default limit on the rank
_LAYERS, _WIDTH, _VALUE_WIDTH = 30, 576, 192


def _matrices(width):
    random = np.random.default_rng(0)
    for layer in range(_LAYERS):
        yield (
            layer,
            *(random.normal(0, 0.05, shape).astype("float32") for shape in ((RANK, width), (_VALUE_WIDTH, RANK))),
        )


def write_adapter(folder, width=_WIDTH, scale=1, root="model", with_queries=False, **settings):
    """With another width, it is an adapter of another model. With another root, it matches no module."""
    folder.mkdir(exist_ok=True)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": ["v_proj", *["q_proj"] * with_queries],
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    tensors = {
        f"base_model.model.{root}.layers.{layer}.self_attn.v_proj.lora_{side}.weight": matrix * scale
        for layer, *pair in _matrices(width)
        for side, matrix in zip("AB", pair, strict=True)
    }
    if with_queries:  # they change nothing, but SGLang ignores an adapter of v_proj alone
        zeros = {"A": np.zeros((RANK, width), "float32"), "B": np.zeros((_WIDTH, RANK), "float32")}
        tensors |= {name.replace("v_proj", "q_proj"): zeros[name.split("lora_")[1][0]] for name in tensors}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def write_gguf_adapter(path):
    import gguf

    out = gguf.GGUFWriter(path, "llama")
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, ALPHA)
    for layer, *pair in _matrices(_WIDTH):
        for side, matrix in zip("ab", pair, strict=True):
            out.add_tensor(f"blk.{layer}.attn_v.weight.lora_{side}", matrix)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return str(path)


@cache
def _base_model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")


def peft_logprobs(folder, ids):
    """The logprobs of the next token after each id: with the adapter, and without."""
    import torch
    from peft import PeftModel

    model = PeftModel.from_pretrained(_base_model(), folder)
    with torch.inference_mode():
        tuned = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return tuned, model.unload()(torch.tensor([ids])).logits[0].log_softmax(-1)
