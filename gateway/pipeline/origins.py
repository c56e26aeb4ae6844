"""Says of each token of a prompt where it came from. Only a request that asks for that pays for it.

A kept turn is found by its ids, and the request's texts by searching the prompt from its end. What is left is the
template's.
"""

import json
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal

from gateway.prompt.tokenizer import ModelTokenizer
from gateway.types.conversation import Conversation, Message, Tool, is_instruction
from gateway.types.prompt import Prompt

Origin = Literal["user", "template", "model", "gateway"]
Run = tuple[int, int]  # a start and an end, in tokens

_CONTROL = "\ud800"  # stands for a control token. No request can have it
_PARTING = "\u200b"  # what keeps a typed marker text, for a backend that takes text
_NEAR = 4096  # characters: more than a template writes between two messages
_MAX_CANDIDATES = _MAX_PASSES = 64  # they keep the search linear


class PromptText:
    """A prompt's tokens as one text. `texts` are as `Vocabulary.joined_texts` gives them."""

    def __init__(self, ids: list[int], texts: list[str | None], tokenizer: ModelTokenizer) -> None:
        self._ids, self._texts, self._tokenizer = ids, texts, tokenizer
        controls = tokenizer.marker_ids
        shown = [_CONTROL if id_ in controls else _unparted(text or "") for id_, text in zip(ids, texts, strict=True)]
        self._text, self._starts = "".join(shown), list(accumulate(map(len, shown), initial=0))
        self._searched = 0  # characters, for texts that were not near

    def typed_markers(self) -> list[Run]:
        """Where ordinary tokens spell one of the model's control tokens."""
        return [self._run_of(*match.span()) for match in self._tokenizer.markers.pattern.finditer(self._text)]

    def origins(self, prompt: Prompt, conversation: Conversation, opening: str) -> list[Origin]:
        """`opening` is what the gateway has written at the prompt's end."""
        origins: list[Origin] = ["template"] * len(self._ids)

        def mark(run: Run, origin: Origin) -> None:
            origins[run[0] : run[1]] = [origin] * (run[1] - run[0])

        end, results, kept = len(self._text), list(prompt.turns), self._kept_runs(prompt)
        for message in reversed(conversation.messages):
            texts = _texts_of(message)
            is_kept = message["role"] == "assistant" and bool(results) and results.pop() in ("exact", "backend")
            if is_kept and (found := next(kept, None)):
                run, prefilled = found
                mark(run, "model")
                end, texts = self._starts[run[0]], [message["content"][:prefilled]]
            for text in reversed(texts):
                span = self._find(text, end)
                if span is None and is_instruction(message):  # a template may move it to a later turn
                    span = self._find(text, len(self._text))
                if span:
                    mark(self._run_of(*span), "user")
                    end = min(end, span[0])
        end = len(self._text)
        for text in reversed(self._texts_of_tools(conversation.tools or [])):
            if span := self._find(text, end):
                mark(self._run_of(*span), "user")
                end = span[0]
        mark((self._start_of_ending(opening), len(origins)), "gateway")
        for at, joined in enumerate(self._texts):
            if joined is None:  # it shares a character with the token before it
                origins[at] = origins[at - 1]
            elif joined == _PARTING and "markers_neutralized" in prompt.notices:
                origins[at] = "gateway"
        return origins

    def _kept_runs(self, prompt: Prompt) -> Iterator[tuple[Run, int] | None]:
        """From the last to the first, each with the characters that the client wrote before it. None if respelt."""
        ids, controls = "".join(map(chr, self._ids)), self._tokenizer.marker_ids
        end, after = (prompt.settled, []) if self._ids == prompt.ids else (len(ids), prompt.pieces or [])
        for before, turn in reversed(prompt.earlier):
            for _ in after[1::2]:
                end = next((at for at in reversed(range(end)) if self._ids[at] in controls), 0)
            own = "".join(map(chr, turn.ids))
            if (start := ids.rfind(own, 0, end)) < 0:
                after = []
                yield None
            else:
                end, after = start, before
                yield (start, start + len(own)), turn.prefilled

    def _texts_of_tools(self, tools: list[Tool]) -> list[str]:
        """Most templates write each as its JSON."""
        whole = [json.dumps(tool, ensure_ascii=False) for tool in tools]
        if whole and whole[-1] in self._text:
            return whole
        return [tool["function"].get(name) or "" for tool in tools for name in ("name", "description")]

    def _find(self, text: str, end: int) -> tuple[int, int] | None:
        if not (text := _unparted(text).strip()):
            return None
        forms = _forms_of(text)
        span = self._best(forms, max(0, end - _NEAR - max(map(len, forms))), end)
        if span is None and self._searched <= _MAX_PASSES * len(self._text):
            self._searched += end
            return self._best(forms, 0, end)
        return span

    def _best(self, forms: list[str], start: int, end: int) -> tuple[int, int] | None:
        """A short text also stands inside the template's words, so the place that is most like a message's wins."""
        for form in forms:
            found = [self._text.rfind(form, start, end)]
            while found[-1] >= 0 and len(found) <= _MAX_CANDIDATES:
                found.append(self._text.rfind(form, max(0, found[0] - _NEAR), found[-1] + len(form) - 1))
            if spans := [(at, at + len(form)) for at in found if at >= 0]:
                return max(spans, key=self._fit)
        return None

    def _fit(self, span: tuple[int, int]) -> tuple[bool, bool, bool]:
        """Whether it is whole words, ends before a marker, and begins a line."""
        before, after = self._text[max(0, span[0] - 1) : span[0]], self._text[span[1] : span[1] + 8]
        is_last = not after or after.lstrip().startswith((_CONTROL, "<", "["))
        return not (before.isalnum() or after[:1].isalnum()), is_last, before == "\n"

    def _run_of(self, start: int, end: int) -> Run:
        """The tokens that have any of these characters."""
        return bisect_right(self._starts, start) - 1, bisect_left(self._starts, end)

    def _start_of_ending(self, ending: str) -> int:
        at, left = len(self._ids), len(ending)
        while at and left > 0:
            at -= 1
            left -= len(self._texts[at] or "")
        return at


def _unparted(text: str) -> str:
    return text.replace(_PARTING, "")


def _forms_of(text: str) -> list[str]:
    """As it is, as a template may quote it, and as a tokenizer may normalize it."""
    quoted = (json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (False, True))
    return [*dict.fromkeys([text, *quoted, unicodedata.normalize("NFC", text), unicodedata.normalize("NFKC", text)])]


def _texts_of(message: Message) -> list[str]:
    """In the order in which templates write them."""
    content = message["content"]
    cuts = [0, *(image.offset for image in message.get("images", ())), len(content)]
    texts = [message.get("reasoning_content") or "", *map(content.__getitem__, map(slice, cuts, cuts[1:]))]
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        values = arguments.values() if isinstance(arguments, dict) else [arguments]
        texts += [name, *(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values)]
    return texts
