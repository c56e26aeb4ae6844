"""Replicas with the same weights give fixed inputs about the same logprobs, vectors or scores."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gateway.backends.base import BackendError, RejectedError
from gateway.prompt.prompter import Prompter
from gateway.prompt.text_form import text_form
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError
from gateway.types.generation import Generation, Sampling
from gateway.types.prompt import Prompt
from gateway.verify.live import Result, Subject
from gateway.verify.pooling import cosine
from gateway.verify.report import Finding, Status

# In nats a token. On SmolLM2, a change of precision gives 0.04, and the smallest change of weights 0.3.
TOLERANCE = 0.1
_LOWEST = -50.0  # a logprob may be infinite
# In ASCII, since llama.cpp gives no logprob for a part of a character. A base model differs most on the turn markers.
_TURNS = (
    ("user", "The ferry left late, so we ate plums on the pier. Wie weit ist es bis zum Hafen?"),
    ("assistant", "Etwa zwei Kilometer. The Danube passes ten countries before it reaches the Black Sea."),
    ("user", "Fix this:\ndef mean(xs):\n    return sum(xs) / len(x)"),
    ("assistant", "Write `len(xs)`. An empty list would still raise ZeroDivisionError."),
)
_FIX = (
    "Load the same model and revision on every replica. If this one is quantized, say so in its backend's "
    "`quantization`. To allow the difference, add `agreement` to `accept`."
)
_reference_ids: WeakKeyDictionary[Prompter, list[int]] = WeakKeyDictionary()  # a template may write today's date


class Scored:
    """One replica's vote."""

    def __init__(self, name: str, quantization: str | None, numbers: list[float]) -> None:
        self.name, self.quantization, self.numbers = name, quantization, numbers
        # Each new vote has all the others judged again.
        self.distances: WeakKeyDictionary[Scored, float] = WeakKeyDictionary()


class Judgement(NamedTuple):
    finding: Finding
    divergence: float

    @property
    def is_in_majority(self) -> bool:
        return self.finding.status == "passed"


async def score_reference_chat(replica: Subject, prompter: Prompter) -> Result:
    """The replica's logprobs for a fixed chat. Raises RejectedError if it cannot score a prompt."""
    if prompter.files.is_encoder_decoder:
        raise RejectedError("an encoder-decoder model gives its prompt no logprobs")
    backend, ids = replica.backend, _reference_chat(prompter)[: replica.window.max_prompt_tokens]
    form = text_form(prompter, Prompt(ids)) if backend.takes_text else None
    if backend.takes_text and form is None:
        raise RejectedError("it takes only text, and no text gives the tokens of the chat")
    sampling = Sampling(temperature=0, prompt_logprobs=0)
    logprobs = await backend.score(
        Generation(ids=ids, text=form.text if form else None, max_tokens=1, sampling=sampling)
    )
    if len(logprobs) != len(ids) - 1:
        raise BackendError(f"it gave {len(logprobs)} logprobs for {len(ids)} tokens")
    return Result([Finding("agreement", "not checked", "no other replica has given its logprobs")], scores=logprobs)


def _reference_chat(prompter: Prompter) -> list[int]:
    if prompter not in _reference_ids:
        messages = [{"role": role, "content": content} for role, content in _TURNS]
        try:
            prompt = prompter.from_conversation(Conversation(messages, add_generation_prompt=False))
        except ApiError:
            prompt = prompter.from_text("\n".join(content for _, content in _TURNS))
        _reference_ids[prompter] = prompt.ids
    return _reference_ids[prompter]


def divergence(first: Sequence[float], second: Sequence[float]) -> float:
    """The mean absolute difference over the shorter list: a replica with a short context scores only the start."""
    return fmean(abs(max(_LOWEST, a) - max(_LOWEST, b)) for a, b in zip(first, second, strict=False))


class Measure(NamedTuple):
    between: Callable[[Sequence[float], Sequence[float]], float]
    tolerance: float
    sentence: str  # with a place for the distance

    def agree(self, first: Scored, second: Scored) -> bool:
        return self.distance(first, second) <= self.tolerance

    def distance(self, first: Scored, second: Scored) -> float:
        if (known := second.distances.get(first)) is None:
            known = second.distances[first] = self.between(first.numbers, second.numbers)
        return known

    def describe(self, distance: float, other: Scored) -> str:
        return f"{self.sentence.format(distance)} from those of {other.name}"


# By task. Unrelated texts can have a cosine of 0.7, so vectors need a tight bound.
MEASURES = {
    "generate": Measure(divergence, TOLERANCE, "its logprobs differ by {:.2f} a token"),
    "embed": Measure(lambda a, b: max(0, 1 - cosine(a, b)), 0.001, "its vectors are at a cosine distance of {:.4f}"),
    "rerank": Measure(divergence, 0.25, "its logits differ by {:.2f}"),
}


def judge(replicas: Sequence[Scored], *, required: bool, measure: Measure = MEASURES["generate"]) -> list[Judgement]:
    """Gives a judgement for each replica. Pass them in the configuration's order: in a tie, the earlier one wins."""
    kinds: dict[str | None, list[Scored]] = {}
    for replica in replicas:
        kinds.setdefault(replica.quantization, []).append(replica)
    largest = {kind: _largest_side(peers, measure) for kind, peers in kinds.items()}
    baseline, _ = largest.get(None, next(iter(largest.values())))
    return [
        _judge(each, kinds[each.quantization], *largest[each.quantization], baseline, required, measure)
        for each in replicas
    ]


def _largest_side(peers: list[Scored], measure: Measure) -> tuple[Scored, set[Scored]]:
    """The replica that most others agree with, and all of those."""
    reference, best = peers[0], set[Scored]()
    for one in peers:
        side = {peer for peer in peers if peer is one or measure.agree(peer, one)}
        if len(side) > len(best):
            reference, best = one, side
        if 2 * len(best) > len(peers):
            break
    return reference, best


def _judge(
    replica: Scored,
    peers: list[Scored],
    reference: Scored,
    side: set[Scored],
    baseline: Scored,
    required: bool,
    measure: Measure,
) -> Judgement:
    agrees, has_majority = replica in side, 2 * len(side) > len(peers)
    if agrees and has_majority:
        distance = measure.distance(replica, baseline)
        if replica.quantization != baseline.quantization:
            summary = (
                f"{measure.describe(distance, baseline)}, which is not judged, since that has another quantization"
            )
        elif len(peers) > 1:
            summary = "most replicas of its quantization agree, and it is one of them"
        else:
            summary = "it is the only replica of its quantization, and the others' figures are measured from it"
        return Judgement(Finding("agreement", "passed", summary), distance)
    other = next(peer for peer in peers if peer not in side) if agrees else reference
    distance = measure.distance(replica, other)
    summary = f"{measure.describe(distance, other)}, and the same weights give at most {measure.tolerance}"
    cause = "It has other weights than most replicas, or a quantization that is not declared."
    if not has_majority:
        cause = "The replicas hold different weights, and none has a majority."
        if required:
            cause += f" Those that agree with {reference.name} serve: no side is larger, or listed earlier."
    status: Status = "failed" if not agrees and (has_majority or required) else "warning"
    return Judgement(Finding("agreement", status, summary, cause=cause, fix=_FIX), distance)
