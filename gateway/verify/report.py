"""What a check found."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.schema import CheckName
from gateway.model.vocabulary import Vocabulary

Status = Literal["passed", "warning", "failed", "accepted", "not checked"]
# The other warnings have no effect and are not logged, so there is nothing to accept.
_ACCEPTED_WARNINGS = ("grammar", "adapters", "agreement", "engine_template")


class Token(Struct, frozen=True):
    id: int
    piece: str
    text: str | None  # as `Vocabulary.joined_texts` gives it


class Difference(Struct, frozen=True):
    """Two sequences of ids, both shown in our vocabulary."""

    index: int  # of the first token that differs
    expected: list[Token]
    actual: list[Token]

    @classmethod
    def between(cls, vocabulary: Vocabulary, expected: Sequence[int], actual: Sequence[int]) -> "Difference":
        pairs = enumerate(zip(expected, actual, strict=False))
        index = next((at for at, (left, right) in pairs if left != right), min(len(expected), len(actual)))
        left, right = (
            list(map(Token, ids, map(vocabulary.piece, ids), vocabulary.joined_texts(ids)))
            for ids in (expected, actual)
        )
        return cls(index, left, right)


class Finding(Struct, frozen=True, omit_defaults=True):
    check: CheckName
    status: Status
    summary: str
    input: str | None = None
    difference: Difference | None = None
    cause: str | None = None
    fix: str | None = None


def with_accepted(findings: Iterable[Finding], accept: Sequence[CheckName]) -> list[Finding]:
    def is_accepted(finding: Finding) -> bool:
        can_be_accepted = finding.status == "warning" and finding.check in _ACCEPTED_WARNINGS
        return finding.check in accept and (can_be_accepted or finding.status == "failed")

    return [replace(finding, status="accepted") if is_accepted(finding) else finding for finding in findings]


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "failed"]
