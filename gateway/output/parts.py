"""The parts of one generation, and what holds them back: stop strings, and calls that have yet to be checked."""

from collections import deque
from collections.abc import Sequence
from os.path import commonprefix
from typing import cast

from msgspec.structs import replace

from gateway.formats.parse_options import HeldCall
from gateway.output.stops import StopMatcher
from gateway.types.update import CallArguments, CallStart, Part, Reasoning, Text


class Parts:
    def __init__(self, stops: StopMatcher | None) -> None:
        self.released: list[Part] = []  # all that the client may have
        self.stop_string: str | None = None  # the one that has matched
        self._stops = stops
        self._held: deque[tuple[Part | HeldCall, int]] = deque()  # from a held call on, each with the count of tokens
        self._sent_ahead: Text | Reasoning | None = None  # what a cut let through before the parser released it

    def add(self, parts: Sequence[Part | HeldCall], tokens: int, may_stop: bool) -> None:
        """Stop strings apply to the answer, not to reasoning or to a call's arguments."""
        stops = self._stops
        for part in parts:
            if self.stop_string:
                return
            if not isinstance(part, Text):
                if stops:
                    self.flush(tokens)
                self._append(part, tokens)
            elif stops:
                if text := stops.feed(part.text, may_stop):
                    self._append(Text(text), tokens)
                self.stop_string = stops.matched
            elif part.text:
                self._append(part, tokens)

    def flush(self, tokens: int) -> None:
        """Releases the text that might have begun a stop string."""
        if self._stops and (text := self._stops.flush()):
            self._append(Text(text), tokens)

    def start_after(self, sent: Sequence[Text | Reasoning]) -> None:
        """Forgets the parts so far. They are those of a cut reply, of which the client has got `sent`."""
        for whole in sent:
            if ahead := whole.text[sum(len(part.text) for part in self.released if isinstance(part, type(whole))) :]:
                self._sent_ahead = replace(whole, text=ahead)
        self.released.clear()

    @property
    def written(self) -> list[Part | HeldCall]:
        return [*self.released, *(part for part, _ in self._held)]

    @property
    def answer(self) -> str:
        return "".join([part.text for part in self.written if isinstance(part, Text)])

    @property
    def held_call(self) -> HeldCall | None:
        return cast(HeldCall, self._held[0][0]) if self._held else None

    def release_call(self, id_: str) -> None:
        """With all that follows, up to the next held call."""
        held = cast(HeldCall, self._held.popleft()[0])
        self.released += [CallStart(held.index, id_, held.handover.name), CallArguments(held.index, held.arguments)]
        while self._held and not isinstance(part := self._held[0][0], HeldCall):
            self.released.append(part)
            self._held.popleft()

    def drop_call(self) -> int:
        """With all that follows. Gives the count of tokens at which the call ended."""
        _, tokens = self._held[0]
        self._held.clear()
        return tokens

    def _append(self, part: Part | HeldCall, tokens: int) -> None:
        if ahead := self._sent_ahead:
            self._sent_ahead = None
            if isinstance(part, Text | Reasoning) and type(part) is type(ahead):
                shared = len(commonprefix([ahead.text, part.text]))  # noqa: RUF071 (these are not paths)
                if shared == len(part.text):
                    self._sent_ahead = replace(ahead, text=ahead.text[shared:])
                    return
                part = replace(part, text=part.text[shared:])
        if self._held or isinstance(part, HeldCall):
            self._held.append((part, tokens))
        else:
            self.released.append(part)
