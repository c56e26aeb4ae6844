"""The weights behind the TGI test server: SmolLM2 in bitsandbytes nf4, sampled as TGI's shard samples."""

import asyncio
import math
from functools import cache

import torch
import transformers
from llguidance import LLMatcher, LLTokenizer

from tests.support.needs import SMOLLM2
from tests.support.scripted import load_tokenizer


@cache
def load_model():
    torch.set_num_threads(1)  # the gateway under test needs a core too
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM2, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
    )
    # bitsandbytes expands the 4-bit weights for each token. Once gives the same values, sooner.
    return model.dequantize()


@cache
def _grammar_index():
    tokenizer = load_tokenizer(SMOLLM2)
    return LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("<|im_end|>"))


def prefill_logprobs(ids):
    with torch.inference_mode():
        logprobs = load_model()(torch.tensor([ids])).logits[0].log_softmax(-1)
    return [float(logprobs[at, id_]) for at, id_ in enumerate(ids[1:])]


async def model_tokens(prompt, parameters, regex, seed):
    """Yields an id, its logprob and the top ones, without end. Logprobs follow penalties and warping."""
    grammar = regex and LLMatcher(_grammar_index(), LLMatcher.grammar_from_regex(regex), log_level=0)
    if grammar and grammar.is_error():
        raise ValueError(grammar.get_error())
    processors, random = _processors(parameters), torch.Generator().manual_seed(seed)
    ids, past = list(prompt), transformers.DynamicCache()

    @torch.inference_mode()
    def step():
        unseen = torch.tensor([ids[past.get_seq_length() :]])
        scores = load_model()(unseen, past_key_values=past, logits_to_keep=1).logits[:, -1]
        if parameters.frequency_penalty:  # unlike OpenAI's, it counts the prompt and divides by the length
            seen, counts = torch.tensor(ids).unique(return_counts=True)
            scores[0, seen] -= parameters.frequency_penalty * counts / len(ids)
        if grammar:
            scores[0, torch.frombuffer(bytearray(grammar.compute_logit_bias()), dtype=torch.uint8) == 0] = -math.inf
        for processor in processors:
            scores = processor(torch.tensor([ids]), scores)
        logprobs = scores[0].log_softmax(-1)
        id_ = int(torch.multinomial(logprobs.exp(), 1, generator=random) if parameters.samples else logprobs.argmax())
        if grammar:
            grammar.consume_token(id_)
        ids.append(id_)
        values, top = logprobs.topk(parameters.top_n_tokens or 0)
        return id_, float(logprobs[id_]), list(zip(top.tolist(), values.tolist(), strict=True))

    while True:
        yield await asyncio.to_thread(step)


def _processors(parameters):
    kinds = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    return [kind(getattr(parameters, name)) for name, kind in kinds.items() if getattr(parameters, name)]
