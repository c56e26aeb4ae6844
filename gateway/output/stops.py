"""Stop strings, matched on text, so across tokens and inside them."""

from collections.abc import Sequence


def unfinished_match(text: str, needles: Sequence[str]) -> int:
    """How many characters at the end of the text may turn out to begin a needle."""
    longest = 0
    for needle in needles:
        at = text.find(needle[0], max(0, len(text) - len(needle) + 1))
        while at >= 0 and not needle.startswith(text[at:]):
            at = text.find(needle[0], at + 1)
        if at >= 0:
            longest = max(longest, len(text) - at)
    return longest


def first_match(text: str, needles: Sequence[str]) -> tuple[int, str] | None:
    """The needle that is complete first, so that the answer does not depend on how the text arrived."""
    found = [(at + len(needle), at, needle) for needle in needles if (at := text.find(needle)) >= 0]
    return min(found)[1:] if found else None


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def feed(self, text: str) -> str:
        """The text that is certain to come before any stop."""
        text, self._held = self._held + text, ""
        if match := first_match(text, self._stops):
            self.matched = True
            return text[: match[0]]
        certain = len(text) - unfinished_match(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
