"""Compares a model's replicas with each other, and holds a new one back until the comparison can be trusted."""

import time
from collections import Counter
from collections.abc import Sequence

from gateway.replicas.replica import Replica
from gateway.verify.agreement import MEASURES, Judgement, Scored, judge

# A replica waits this long for its own scores, and as long again for the others'.
VOTE_SECONDS = 10


class Agreement:
    def __init__(self) -> None:
        self.deadline: float | None = None  # when to review again, since a replica will have waited long enough
        self._votes: dict[Replica, Scored] = {}
        self._required = False
        self._judgements: dict[Replica, Judgement] = {}
        self._admitted: set[Replica] = set()

    def review(self, replicas: Sequence[Replica], *, required: bool, expects_more: bool = False) -> list[Replica]:
        """Gives the replicas whose standing has changed."""
        self._judge(replicas, required)
        undecided, now = self._undecided(replicas, expects_more), time.monotonic()
        changed, admitted, deadlines = [], set(), []
        for replica in replicas:
            evidence, waits = replica.evidence, False
            if replica.config.quantization in undecided and "agreement" not in replica.model.accept:
                deadline = evidence.verified_at + VOTE_SECONDS
                waits = not evidence.is_verified or (replica not in self._admitted and now < deadline)
                if waits and evidence.is_verified:
                    deadlines.append(deadline)
            if evidence.is_verified and not waits:
                admitted.add(replica)
            finding, divergence = self._judgements.get(replica, (None, None))
            if waits and not evidence.agreement:  # the first few votes may all be odd ones
                finding = divergence = None
            if (finding, divergence, waits) != (evidence.agreement, replica.divergence, evidence.awaits_votes):
                evidence.agreement, replica.divergence, evidence.awaits_votes = finding, divergence, waits
                replica.update_status()
                changed.append(replica)
        self._admitted, self.deadline = admitted, min(deadlines, default=None)
        return changed

    def _judge(self, replicas: Sequence[Replica], required: bool) -> None:
        """A replica that is down keeps its vote, so that an outage cannot make the odd one the majority."""
        votes = {}
        for replica in replicas:
            if (result := replica.evidence.results.get("agreement")) and result.scores:
                vote = self._votes.get(replica)
                if vote is None or (vote.numbers is not result.scores and vote.numbers != result.scores):
                    vote = Scored(_name(replica), replica.config.quantization, result.scores)
                votes[replica] = vote
        if ([*votes.values()], required) == ([*self._votes.values()], self._required):
            return
        self._votes, self._required, self._judgements = votes, required, {}
        if len(votes) > 1:
            judged = judge([*votes.values()], required=required, measure=MEASURES[replicas[0].tokenizer.files.task])
            self._judgements = dict(zip(votes, judged, strict=True))

    def _undecided(self, replicas: Sequence[Replica], expects_more: bool) -> set[str | None]:
        """The quantizations in which votes that are on their way could still shut a replica out."""
        if expects_more:
            return {replica.config.quantization for replica in replicas}
        owed = {replica.config.quantization for replica in replicas if replica.evidence.owes_vote}
        if not owed:
            return owed
        voters = Counter(r.config.quantization for r in replicas if r.evidence.owes_vote or r in self._votes)
        agreed = Counter(r.config.quantization for r, each in self._judgements.items() if each.is_in_majority)
        fewest = 2 if self._required else 3
        return {kind for kind in owed if voters[kind] >= max(fewest, 2 * agreed[kind])}


def _name(replica: Replica) -> str:
    return f"{replica.name} at {replica.config.url}" if replica.config.discover else replica.name
