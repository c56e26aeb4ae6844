"""From both sides' replies to figures and a verdict. These are also the shapes of the command's JSON."""

import math
import re
import statistics
from collections.abc import Sequence
from os.path import commonprefix
from typing import Literal

from msgspec import Struct

from gateway.cli.compare.sides import Reply

_Z = 1.96  # intervals hold 95%
_CHANCE = 0.05 / 3  # three shares are tested
# In nats a token. The last two bounds lie between the figures that docs/explaining.md gives.
_SIZES = ((0.001, "none"), (0.1, "small"), (0.7, "clear"), (math.inf, "large"))
_FEWEST_REQUESTS = 10  # below this, an interval that rests on their spread means little
_EXAMPLES, _SHOWN_CHARACTERS = 5, 60
_OPEN_WORD = re.compile(r"\w+\Z")  # an example shows the whole word in which the replies part
Verdict = Literal["alike", "different", "undecided"]


class Pair(Struct, frozen=True):
    """What became of one request."""

    id: str
    a: Reply
    b: Reply
    gaps: list[float]  # between the sides' logprobs, for each token of A's reply


class Estimate(Struct, frozen=True):
    value: float
    low: float
    high: float


class Shares(Struct, frozen=True):
    a: Estimate
    b: Estimate
    only_a: int  # requests
    only_b: int
    is_b_worse: bool  # by more than chance


class Logprobs(Struct, frozen=True):
    """The mean of the requests' mean absolute differences, in nats a token."""

    difference: Estimate
    size: str
    requests: int
    tokens: int


class Parting(Struct, frozen=True):
    share: Estimate  # of the greedy replies that both sides gave
    median: float | None  # where they first part, in those that do
    unit: Literal["token", "word"]


class Example(Struct, frozen=True):
    id: str
    difference: float | None
    parts_at: int | None
    shared: str  # the end of what both wrote
    a: str
    b: str


class Figures(Struct, frozen=True):
    verdict: Verdict
    reason: str
    requests: int
    logprobs: Logprobs | None
    parting: Parting
    shares: dict[str, Shares]
    examples: list[Example]


def figures_of(pairs: Sequence[Pair], max_difference: float, *, by_token: bool) -> Figures:
    answered = [pair for pair in pairs if not (pair.a.error or pair.b.error)]
    places = [at for pair in answered if (at := _parts_at(pair, by_token)) is not None]
    median = statistics.median(places) if places else None
    parting = Parting(_share(len(places), len(answered)), median, "token" if by_token else "word")
    shares = {
        "failed": _shares([(bool(pair.a.error), bool(pair.b.error)) for pair in pairs]),
        "cut": _shares([(pair.a.is_cut, pair.b.is_cut) for pair in answered]),
        "invalid_calls": _shares([(pair.a.has_invalid_call, pair.b.has_invalid_call) for pair in answered]),
    }
    logprobs = _logprobs([pair.gaps for pair in pairs if pair.gaps])
    verdict, reason = _verdict(logprobs, parting, shares, max_difference, len(answered))
    unlike = [
        pair
        for pair in pairs
        if (pair.a.text, pair.a.error) != (pair.b.text, pair.b.error) or _mean_gap(pair) >= _SIZES[0][0]
    ]
    worst = sorted(unlike, key=_badness, reverse=True)[:_EXAMPLES]
    return Figures(verdict, reason, len(pairs), logprobs, parting, shares, [_example(pair, by_token) for pair in worst])


def _verdict(
    logprobs: Logprobs | None, parting: Parting, shares: dict[str, Shares], most: float, answered: int
) -> tuple[Verdict, str]:
    if worse := [name.replace("_", " ") for name, each in shares.items() if each.is_b_worse]:
        return "different", f"B has a larger share than A of: {', '.join(worse)}"
    if (logprobs.requests if logprobs else answered) < _FEWEST_REQUESTS:
        return "undecided", f"it takes at least {_FEWEST_REQUESTS} requests that both sides answer"
    if logprobs and logprobs.difference.low > most:
        return "different", f"their logprobs differ by more than {most:g}"
    if shares["failed"].only_b:
        return "undecided", "B failed some requests that A answered"
    if logprobs is None:
        if parting.share.value:
            return "undecided", "some greedy replies part, and there are no logprobs to tell how much that means"
        return "alike", "all greedy replies are the same"
    if logprobs.difference.high > most:
        return "undecided", f"the interval of the logprobs' difference holds {most:g}. More requests would narrow it"
    return "alike", f"their logprobs differ by at most {most:g}"


def _logprobs(gaps: list[list[float]]) -> Logprobs | None:
    """Tokens of one reply are not independent, so the interval is over requests."""
    if not gaps:
        return None
    means = list(map(statistics.fmean, gaps))
    mean, count = statistics.fmean(means), len(means)
    student = _Z + 2.6 / (count - 1) if count > 1 else 0  # within 1% of Student's t from 10 requests on
    margin = student * statistics.stdev(means) / math.sqrt(count) if count > 1 else mean
    size = next(name for bound, name in _SIZES if mean < bound)
    return Logprobs(Estimate(mean, max(0, mean - margin), mean + margin), size, count, sum(map(len, gaps)))


def _share(hits: int, count: int) -> Estimate:
    """With Wilson's interval."""
    if not count:
        return Estimate(0, 0, 1)
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return Estimate(hits / count, max(0, middle - margin), min(1, middle + margin))


def _shares(outcomes: list[tuple[bool, bool]]) -> Shares:
    """Both sides had the same requests, so only those on which they differ count: McNemar's exact test."""
    only_a, only_b = outcomes.count((True, False)), outcomes.count((False, True))
    chance = sum(math.comb(only_a + only_b, fewer) for fewer in range(only_a + 1)) / 2 ** (only_a + only_b)
    both, count = outcomes.count((True, True)), len(outcomes)
    return Shares(_share(both + only_a, count), _share(both + only_b, count), only_a, only_b, chance < _CHANCE)


def _parts_at(pair: Pair, by_token: bool) -> int | None:
    """Counted from 1."""
    a, b = (reply.ids if by_token else reply.text.split() for reply in (pair.a, pair.b))
    return (
        None
        if a == b
        else next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))) + 1
    )


def _mean_gap(pair: Pair) -> float:
    return statistics.fmean(pair.gaps or [0])


def _shared_length(pair: Pair) -> int:
    return len(commonprefix([pair.a.text, pair.b.text]))  # noqa: RUF071 (these are not paths)


def _badness(pair: Pair) -> tuple[bool, bool, bool, float, int]:
    a, b = pair.a, pair.b
    return (
        bool(a.error) != bool(b.error),
        b.has_invalid_call > a.has_invalid_call,
        b.is_cut > a.is_cut,
        _mean_gap(pair),
        -_shared_length(pair),
    )


def _example(pair: Pair, by_token: bool) -> Example:
    at = _shared_length(pair)
    if pair.a.text != pair.b.text and (word := _OPEN_WORD.search(pair.a.text, max(0, at - 20), at)):
        at = word.start()
    a, b = (f"Error: {r.error}" if r.error else r.text[at : at + _SHOWN_CHARACTERS] for r in (pair.a, pair.b))
    parts_at = None if pair.a.error or pair.b.error else _parts_at(pair, by_token)
    shared = pair.a.text[max(0, at - _SHOWN_CHARACTERS) : at]
    return Example(pair.id, _mean_gap(pair) if pair.gaps else None, parts_at, shared, a, b)
