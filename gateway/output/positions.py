"""Where each token stands in the text that the parser reads, and so to which part of the reply it belongs."""

from bisect import bisect_left, bisect_right
from collections import deque

from gateway.types.update import TokenLogprob


class Positions:
    def __init__(self) -> None:
        self.ends = [0]  # where each token begins, and so where the one before it ends
        self._unplaced: deque[tuple[int, int, TokenLogprob]] = deque()  # tokens that may yet be part of the answer

    def tokens_before(self, offset: int) -> int:
        return bisect_left(self.ends, self.ends[bisect_right(self.ends, offset) - 1])

    def tokens_in(self, spans: list[list[int]]) -> int:
        """A span that is still open has no end."""
        ends = self.ends
        lasts = (bisect_left(ends, span[1]) if len(span) == 2 else len(ends) - 1 for span in spans)
        return sum(last - bisect_left(ends, span[0]) for span, last in zip(spans, lasts, strict=True))

    def of_answer(self, latest: TokenLogprob | None, spans: list[tuple[int, int]]) -> list[TokenLogprob]:
        """The tokens that the new spans of the answer cover. The parser may take a few more tokens to know them."""
        if latest:
            start, end = self.ends[-2:]
            self._unplaced.append((start, max(end, start + 1), latest))  # a part of a character has no length
        tokens = []
        for start, end in spans:
            while self._unplaced and self._unplaced[0][0] < end:
                _, token_end, token = self._unplaced.popleft()
                if token_end > start:
                    tokens.append(token)
        spans.clear()
        return tokens
