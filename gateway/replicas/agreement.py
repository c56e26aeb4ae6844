"""Compares a model's replicas with each other whenever their scores change."""

from collections.abc import Sequence

from gateway.replicas.replica import Replica
from gateway.verify.agreement import MEASURES, Scored, judge


class Agreement:
    def __init__(self) -> None:
        self._judged: object = None

    def review(self, replicas: Sequence[Replica], *, required: bool) -> None:
        """A replica that is down keeps its vote, so that an outage cannot make the odd one the majority."""
        voters = {
            replica: Scored(_name(replica), replica.config.quantization, result.scores)
            for replica in replicas
            if (result := replica.evidence.results.get("agreement")) and result.scores
        }
        if self._judged == (voters, required):
            return
        self._judged = (voters, required)
        judgements = {}
        if len(voters) > 1:
            judged = judge([*voters.values()], required=required, measure=MEASURES[replicas[0].tokenizer.files.task])
            judgements = dict(zip(voters, judged, strict=True))
        for replica in replicas:
            replica.evidence.agreement, replica.divergence = judgements.get(replica, (None, None))
            replica.update_status()


def _name(replica: Replica) -> str:
    return f"{replica.name} at {replica.config.url}" if replica.config.discover else replica.name
