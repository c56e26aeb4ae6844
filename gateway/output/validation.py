"""Checks each delta of any backend before it is used. Nonsense is that replica's failure."""

from itertools import takewhile

from gateway.backends.base import BackendError
from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.generation import Delta, Generation, Logprobs
from gateway.types.image import added_tokens

_MAX_LOGPROB = 0.01  # zero, but for rounding


class DeltaValidator:
    def __init__(self, tokenizer: ModelTokenizer, generation: Generation) -> None:
        self._generation = generation
        self._sampling = generation.sampling
        self._owes_prompt = generation.sampling.prompt_logprobs is not None
        self._id_limit = tokenizer.vocabulary.id_limit
        self._special_ids = tokenizer.vocabulary.special_ids

    def validate(self, delta: Delta) -> None:
        for id_ in delta.ids:
            if not 0 <= id_ < self._id_limit:
                raise BackendError("the reply has a token id that the model does not have", id_)
        if delta.unreported or delta.prompt_tokens or delta.cached_tokens:
            self._validate_counts(delta)
        if self._sampling.logprobs is not None:
            self._validate_logprobs(delta.logprobs, len(delta.ids), self._sampling.logprobs)
        if self._owes_prompt and (delta.ids or delta.finish):
            self._owes_prompt = False
            count = len(self._generation.ids) - 1
            self._validate_logprobs(delta.prompt_logprobs, count, self._sampling.prompt_logprobs or 0)
        if self._sampling.schema is not None and not self._special_ids.isdisjoint(delta.ids):
            self._validate_constrained(delta)

    def _validate_counts(self, delta: Delta) -> None:
        generation = self._generation
        if (
            (delta.prompt_tokens or 0) < 0
            or not 0 <= (delta.cached_tokens or 0) <= len(generation.ids) + added_tokens(generation.images)
            or (delta.unreported and not -len(delta.ids) < delta.unreported <= generation.max_tokens)
        ):
            raise BackendError("the reply has an impossible count of tokens")

    def _validate_logprobs(self, logprobs: list[Logprobs] | None, count: int, alternatives: int) -> None:
        if len(logprobs or ()) != count or not all(self._is_sound(each, alternatives) for each in logprobs or ()):
            raise BackendError("the reply's logprobs are missing or malformed")

    def _is_sound(self, logprobs: Logprobs, alternatives: int) -> bool:
        if logprobs.chosen > _MAX_LOGPROB or (alternatives and not logprobs.top):
            return False
        return not any(logprob > _MAX_LOGPROB or not 0 <= id_ < self._id_limit for id_, logprob in logprobs.top)

    def _validate_constrained(self, delta: Delta) -> None:
        """Some grammars let a special token pass as the characters of its name, which the model did not mean."""
        # An engine may stop at an end token that the model's files do not name.
        ids = delta.ids[:-1] if delta.finish == "stop" else delta.ids
        if not self._special_ids.isdisjoint(takewhile(lambda id_: id_ not in self._generation.stop_ids, ids)):
            raise BackendError("the model wrote a control token inside its JSON")
