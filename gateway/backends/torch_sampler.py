"""One request's sampling, as a logits processor for transformers' `generate()`.

`generate()` samples from torch's shared generator, so concurrent requests would disturb each other's
seeds. This draws from a generator of its own, and leaves `generate()` one token to take.

Every float tensor here names its type, because torch's default type changes while another engine loads.
"""

import math
import threading
from typing import Any

import torch
import transformers
from llguidance import LLMatcher, LLTokenizer, grammar_from

from gateway.backends.base import RejectedError
from gateway.backends.threaded import Run
from gateway.grammar.schemas import guidance_source
from gateway.model.vocabulary import Vocabulary
from gateway.types.generation import Logprobs, Sampling


class SamplerFactory:
    """Keeps llguidance's index of the vocabulary, which is slow to build and needed only for a grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def for_run(self, run: Run) -> "Sampler":
        if not run.generation.sampling.is_constrained:
            return Sampler(run, None)
        with self._lock:
            if self._index is None:
                ends = sorted(run.generation.stop_ids)
                self._index = LLTokenizer(self._vocabulary.spec.to_json(), eos_token=ends)
        grammar = grammar_from(*guidance_source(run.generation.sampling))  # type: ignore[arg-type]
        return Sampler(run, LLMatcher(self._index, grammar, log_level=0))


class Sampler:
    def __init__(self, run: Run, grammar: LLMatcher | None) -> None:
        self._run = run
        self._sampling = sampling = run.generation.sampling
        self._grammar = grammar
        self._processors = _processors(sampling)
        self._written: list[int] = []
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)

    def __call__(self, ids: Any, logits: Any) -> Any:
        raw = logits.float().cpu()
        scores, ids = self._adjusted(raw), ids.cpu()
        for processor in self._processors:
            scores = processor(ids, scores)
        if self._sampling.temperature == 0:
            token = int(scores.argmax())
        else:
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))
        # A grammar that has failed allows only the end token, which would pass for a finished reply.
        if self._grammar and (not self._grammar.consume_token(token) or self._grammar.is_error()):
            raise RejectedError("the grammar cannot go on", self._grammar.get_error().partition("\n")[0])
        self._written.append(token)
        alternatives = self._sampling.logprobs
        self._run.emit(token, None if alternatives is None else logprobs_of(raw[0], token, alternatives))
        only = torch.full_like(logits, -math.inf)
        only[0, token] = 0
        return only

    def _adjusted(self, raw: Any) -> Any:
        """OpenAI's bias and penalties, which transformers lacks, and the masks of `min_tokens` and the grammar."""
        sampling, scores = self._sampling, raw.clone()
        if sampling.logit_bias:
            scores[0, list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        if self._written and (sampling.frequency_penalty or sampling.presence_penalty):
            seen, counts = torch.tensor(self._written).unique(return_counts=True)
            scores[0, seen] -= counts.float() * sampling.frequency_penalty + sampling.presence_penalty
        if len(self._written) < sampling.min_tokens:
            scores[0, list(self._run.generation.stop_ids | sampling.stop_token_ids)] = -math.inf
        if self._grammar:
            mask = bytearray(self._grammar.compute_logit_bias().ljust(scores.shape[1], b"\0"))
            scores[0, torch.frombuffer(mask, dtype=torch.uint8)[: scores.shape[1]] == 0] = -math.inf
        return scores


def logprobs_of(logits: Any, token: int, alternatives: int) -> Logprobs:
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(alternatives)
    return Logprobs(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def _processors(sampling: Sampling) -> list[Any]:
    kinds = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    values = {name: getattr(sampling, name) for name in kinds if sampling.uses(name)}
    return [kinds[name](value) for name, value in values.items() if value]
