"""`python -m bench.loops.generate SET smollm2|granite greedy|sampled` adds a model's replies to a set.

A prompt is a question, or {ask, start, grammar}: `start` is put in the model's mouth, and `grammar` binds the rest.
"""

import gzip
import sys
import zlib
from functools import cache
from itertools import count
from typing import Any

import llguidance
import msgspec
import torch
import yaml
from torch.ao.quantization import quantize_dynamic
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from bench.loops.corpus import FOLDER, GENERATIONS, MODELS, Generation
from bench.report import progress

_MAX_TOKENS = 320
_TEMPERATURES = {"greedy": 0, "sampled": 0.5}
# Without the templates' default system prompts, which every row would have to read.
_TURNS = {
    "smollm2": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "granite": "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
}
# Like many engines' JSON grammars, these allow any amount of whitespace.
_JSON = r"""
value: object | "[" WS? (value WS? ("," WS? value WS?)*)? "]" | STRING | /-?[0-9]+/ | "true" | "false" | "null"
object: "{" WS? (STRING WS? ":" WS? value WS? ("," WS? STRING WS? ":" WS? value WS?)*)? "}"
person: "{" WS? "\"name\"" WS? ":" WS? STRING WS? "," WS? "\"age\"" WS? ":" WS? /[0-9]+/ WS? "}"
strings: "[" WS? STRING WS? ("," WS? STRING WS?)* "]"
STRING: /"([^"\\\x00-\x1f]|\\["\\nt])*"/
WS: /[ \t\r\n]+/
"""


@cache
def _tokenizer(model: str) -> Any:
    return AutoTokenizer.from_pretrained(MODELS[model])


@cache
def _vocabulary(model: str) -> llguidance.LLTokenizer:
    tokenizer = _tokenizer(model)
    return llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=tokenizer.eos_token_id)


class Row:
    """One generation of a batch."""

    def __init__(self, name: str, model: str, prompt: dict[str, str], temperature: float) -> None:
        self.name, self.temperature, self.end = name, temperature, _tokenizer(model).eos_token_id
        self.ids: list[int] = _tokenizer(model).encode(_TURNS[model].format(prompt["ask"]) + prompt.get("start", ""))
        self.prompt_tokens = len(self.ids)
        self._random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        root = prompt.get("grammar")
        self._grammar = root and llguidance.LLMatcher(_vocabulary(model), f"start: WS? {root}{_JSON}")

    def sample(self, logits: torch.Tensor) -> bool:
        """True if the generation is over."""
        if self._grammar:
            allowed = torch.frombuffer(bytearray(self._grammar.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: len(logits)] == 0, -torch.inf)
        if self.temperature:
            cumulative = (logits / self.temperature).softmax(0).cumsum(0)
            id_ = int(torch.searchsorted(cumulative, torch.rand(1, generator=self._random) * cumulative[-1]))
        else:
            id_ = int(logits.argmax())
        if self._grammar and not self._grammar.consume_token(id_):
            raise RuntimeError(self._grammar.get_error())
        self.ids.append(id_)
        return id_ == self.end or len(self.ids) - self.prompt_tokens == _MAX_TOKENS


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **given: Any
) -> tuple[torch.Tensor, None]:
    """Reads the cache in place. transformers' own copies it at each step, which takes longer than all the rest."""
    rows, at = len(query), given["at"]
    keys, values = given["kv"][module.layer_idx, :, :rows, :, : at + 1]
    keys[:, :, at:], values[:, :, at:] = key, value
    scores = query.reshape(rows, key.shape[1], -1, key.shape[3]) @ keys.mT * given["scaling"]
    return (scores.softmax(-1) @ values).reshape(rows, 1, -1), None


@torch.inference_mode()
def run(model: Any, batch: list[Row]) -> None:
    """All rows take one token a step, of their prompts too, so that none needs padding."""
    config, rows = model.config, list(batch)
    length = max(row.prompt_tokens for row in rows) + _MAX_TOKENS
    width = config.hidden_size // config.num_attention_heads
    kv = torch.empty(config.num_hidden_layers, 2, len(rows), config.num_key_value_heads, length, width)
    for at in count():
        ids = torch.tensor([[row.ids[at]] for row in rows])
        logits = model(ids, position_ids=torch.tensor([[at]]), use_cache=False, kv=kv, at=at).logits[:, 0]
        for index in reversed(range(len(rows))):
            if len(rows[index].ids) == at + 1 and rows[index].sample(logits[index]):
                rows[index], kv[:, :, index] = rows[-1], kv[:, :, len(rows) - 1]
                rows.pop()
        if not rows:
            return
        if at % 50 == 0:
            progress(f"Token {at}: {len(rows)} generations are running")


def _load(model: str) -> Any:
    """Linear layers get weights of 16 bits, which are faster on a CPU. One at a time, to spare memory."""
    AttentionInterface.register("in_place", _attend)
    weights = AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.bfloat16, attn_implementation="in_place")
    for layer in (*weights.model.layers, weights):
        quantize_dynamic(layer.float(), {torch.nn.Linear}, torch.float16, inplace=True)
    return weights


def main(part: str, model: str, manner: str) -> None:
    kinds = yaml.safe_load((FOLDER / part / "prompts.yaml").read_text("utf-8"))
    prompts = {
        f"{part}-{model}-{kind}-{number}-{manner}": {"ask": prompt} if isinstance(prompt, str) else prompt
        for kind in kinds
        for number, prompt in enumerate(kinds[kind], 1)
    }
    batch = [Row(name, model, prompt, _TEMPERATURES[manner]) for name, prompt in prompts.items()]
    run(_load(model), batch)
    written = [Generation(row.name, model, row.ids[-1] != row.end, row.ids[row.prompt_tokens :]) for row in batch]
    with (FOLDER / part / GENERATIONS).open("ab") as file:
        file.write(gzip.compress(msgspec.json.Encoder().encode_lines(written), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
