"""Stop strings, matched on text, so across tokens and inside them."""

from collections.abc import Collection, Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str], kept: Collection[str] = ()) -> None:
        # How much of each stop the text so far ends in. A stop is never sought again before that.
        self._begun = dict.fromkeys(stops, 0)
        self._held = ""
        self._kept = kept  # those that stay in the text
        self.matched: str | None = None

    def feed(self, new: str, may_stop: bool = True) -> str:
        """The text that is certain to come before any stop."""
        text = self._held + new
        # Of those that end in the new text, the first to end: so it does not matter how the text arrived.
        found = [
            (at + len(stop), at, stop)
            for stop, begun in self._begun.items()
            if stop[-1] in new and (at := text.find(stop, len(self._held) - begun)) >= 0
        ]
        if found and may_stop:
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self.matched in self._kept else start]
        for stop, begun in self._begun.items():
            self._begun[stop] = _unfinished_match(text[len(self._held) - begun :], stop)
        certain = len(text) - max(self._begun.values())
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        self._begun = dict.fromkeys(self._begun, 0)
        return held


def _unfinished_match(text: str, stop: str) -> int:
    """How many characters at the end of the text may turn out to begin the stop."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) - at if at >= 0 else 0
