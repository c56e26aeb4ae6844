"""A model of one layer that gives every chat the same reply, so that a real engine is fast and can be checked."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from bench.text import END_OF_TURN, MODEL, Written, tokenizer

_WIDTH = 64
_PROJECTIONS = [*(f"self_attn.{name}_proj" for name in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_NORMS = ("model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm", "model.norm")


def write_reciter(folder: Path, tokens: int) -> Written:
    """Its layer adds nothing, so each token follows from the one before. Gives the greedy reply."""
    vocabulary = tokenizer(MODEL).get_vocab()
    words = sorted(
        id_ for piece, id_ in vocabulary.items() if piece[0] == "Ġ" and piece[1:].isalpha() and piece[1:].isascii()
    )
    ids = [*words[1000 : 1000 + tokens - 1], vocabulary[END_OF_TURN]]
    random = np.random.default_rng(0)
    codes = random.choice([-1, 1], (tokens, _WIDTH)).astype("float32")
    embeddings = np.tile(codes[0], (len(vocabulary), 1))  # after any other token comes the first word
    embeddings[ids[:-1]] = codes[1:]
    head = np.zeros_like(embeddings)
    head[ids] = codes * random.uniform(0.15, 0.17, (tokens, 1))  # each word has a logprob of its own
    weights = {"model.embed_tokens": embeddings, "lm_head": head}
    weights |= {f"model.layers.0.{name}": np.zeros((_WIDTH, _WIDTH), "float32") for name in _PROJECTIONS}
    weights |= {name: np.ones(_WIDTH, "float32") for name in _NORMS}
    save_file({f"{name}.weight": values for name, values in weights.items()}, folder / "model.safetensors")

    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    config = json.loads((folder / "config.json").read_text())
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), _WIDTH)
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    pieces = [tokenizer(MODEL).decode([id_]) for id_ in ids]
    return Written(ids, pieces, ["content"] * tokens)
