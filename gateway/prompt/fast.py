"""fastokens, which encodes several times faster than tokenizers does, for the tokenizers that it reads."""

import os
from collections.abc import Callable
from importlib.util import find_spec

from msgspec.structs import replace

from gateway.model.spec import TokenizerSpec, steps

Encode = Callable[[str], list[int]]
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def fast_encoder(spec: TokenizerSpec) -> Encode | None:
    """Its ids are unverified: the caller compares them with the reference's."""
    if find_spec("fastokens") is None:
        return None
    # Each thread of its own pool would keep a word cache of up to 64 MB, and spin while it waits.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    try:
        tokenizer = fastokens.Tokenizer.from_json_str(_with_explicit_split(spec).to_json())
    except ValueError:
        return None
    return lambda text: tokenizer.encode(text).ids


def _with_explicit_split(spec: TokenizerSpec) -> TokenizerSpec:
    """After other steps, ByteLevel's built-in expression is interpreted. As a step of its own it is compiled."""
    *earlier, last = steps(spec.pre_tokenizer) or [{}]
    if not earlier or last.get("type") != "ByteLevel" or last.get("add_prefix_space") or not last.get("use_regex"):
        return spec
    split = {"type": "Split", "pattern": {"Regex": _GPT2_WORDS}, "behavior": "Isolated", "invert": False}
    sequence = [*earlier, split, last | {"use_regex": False}]
    return replace(spec, pre_tokenizer={"type": "Sequence", "pretokenizers": sequence})
