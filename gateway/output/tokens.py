"""Describes single tokens, for the clients that ask for logprobs or for a list of tokens."""

import codecs
import math

from gateway.model.vocabulary import Vocabulary
from gateway.types.generation import Logprobs
from gateway.types.update import TokenLogprob

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for what JSON cannot hold


def describe(vocabulary: Vocabulary, id_: int, text: str, logprobs: Logprobs | None, alternatives: int) -> TokenLogprob:
    def token(id_: int, text: str, logprob: float, others: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        is_special = id_ in vocabulary.special_ids
        return TokenLogprob(id_, vocabulary.bytes_of(id_), text, is_special, logprob, others)

    if logprobs is None:
        return token(id_, text, math.nan)
    best = sorted(logprobs.top, key=lambda entry: -entry[1])[:alternatives]
    others = tuple(token(other, vocabulary.decode([other]), finite(logprob)) for other, logprob in best)
    return token(id_, text, finite(logprobs.chosen), others)


def describe_prompt(
    vocabulary: Vocabulary, ids: list[int], scores: list[Logprobs] | None, alternatives: int
) -> list[TokenLogprob]:
    """Nothing comes before the first token, so it has no logprob."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    texts = [decode(vocabulary.bytes_of(id_)) for id_ in ids]
    if vocabulary.adds_space:
        texts[0] = texts[0].removeprefix(" ")
    return [
        describe(vocabulary, id_, texts[at], scores[at - 1] if scores and at else None, alternatives)
        for at, id_ in enumerate(ids)
    ]


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
