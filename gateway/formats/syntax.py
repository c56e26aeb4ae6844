"""Compiles a format's description into the patterns that the parser looks for.

A marker that has a token of its own is one private character here. The same letters in ordinary tokens stay letters,
so they match no pattern and reach the client as text.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, product

import msgspec
import regex

from gateway.config.reply_format import Block, CallFormat, Marker, ReplyFormat, alternatives, written
from gateway.formats.scanner import END, Pattern, Patterns

PLACEHOLDER = re.compile(r"\{(?:name|id|index|key|type|any)\}")
TOKEN = re.compile("[\ud801-\udfff]")
_SPACE = r"\s{0,32}+"  # models stray from their template's white space
_PLAIN = "[^\\n\ud800-\udfff]"
_GROUPS = {
    "{name}": rf"(?P<name>[\w./-]{{1,256}}+|{_PLAIN}{{1,256}}?)",
    "{id}": r"[\w.:-]{1,128}?",
    "{index}": r"\d{1,6}",
    "{key}": rf"(?P<key>[^/{_PLAIN[2:]}{_PLAIN}{{0,255}}?)",
    "{type}": r"(?P<type>\w{1,16})",
    "{any}": rf"{_PLAIN}{{0,64}}?",
}
_SAME_NAME = "(?P=name)"
_PIECES = re.compile(rf"{PLACEHOLDER.pattern}|\s+|.", re.DOTALL)
_FENCE = Pattern("`{3,32}+")


class Alphabet:
    """The tokens in a format's markers, each with the character that stands for it."""

    def __init__(self, markers: str, added_tokens: Iterable[str]) -> None:
        likely = sorted((text for text in added_tokens if is_marker_token(text) and text in markers), key=len)
        self._tokens = re.compile("|".join(map(re.escape, reversed(likely))) or "(?!)")
        self.characters = {text: chr(0xD801 + number) for number, text in enumerate(likely)}
        self._texts = {ord(character): text for text, character in self.characters.items()}

    def encode(self, text: str) -> str:
        return self._tokens.sub(lambda match: self.characters[match[0]], text)

    def decode(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._texts)


def is_marker_token(text: str) -> bool:
    """Tokenizers also add plain words and runs of spaces, which models write in other ways too."""
    return len(text) > 2 and not re.fullmatch(r"[\w\s▁]+|\W+", text.replace('"', "x"))


class CallSyntax:
    """The patterns of one form of calls. Inside the methods, a marker's name stands for its regular expression."""

    def __init__(self, form: CallFormat, alphabet: Alphabet) -> None:
        self.form, self._alphabet = form, alphabet
        keys = sorted(self._texts(form.key), key=len, reverse=True)  # one may be the start of another
        key = _any_of(_expression(text) + _optional(text[len(text.rstrip()) :]) for text in keys)
        tail, close = _closing(self._texts(form.tail)), _closing(self._texts(form.close))
        self.tail = Pattern(f"{_SPACE}(?:{tail})") if tail else None
        self.close = Pattern(f"{_SPACE}(?:{close})") if close else None

        # A head counts only where a body begins after it.
        first_of_body = {
            "tags": _unnamed(f"{key}|{tail}" if tail else key),
            "python": r"[\w-]{1,256}+\s{0,8}+=|\)",
        }.get(form.shape, r"\{")
        body = f"{_SPACE}(?P<rest>{first_of_body})"
        self._compile_starts(body, is_closed=bool(tail or close))

        separator = _any_of([_expression(alphabet.encode(form.separator)), "[;,]", ""])
        head = _any_of(map(_expression, self._texts(form.head)))
        if form.shape == "object" and head != "(?:)":  # some models put several objects between one pair of tags
            head = f"(?:{head}|(?P<headless>))"
        self.next = Pattern(f"{_SPACE}{separator}{_SPACE}{head}{body}")

        if form.quote:
            quote = regex.escape(alphabet.encode(form.quote))
            self.quote = Pattern(quote)
            self.string_end = Patterns(Pattern(rf"{quote}(?P<rest>{_SPACE}[,:\]}}])"))
        if form.shape == "tags":
            after_call = _unnamed("|".join(filter(None, [close, f"{separator}{_SPACE}{head}", END])))
            self._compile_tags(key, tail, after_call)

    def _texts(self, marker: Marker) -> list[str]:
        return [self._alphabet.encode(text) for text in alternatives(marker)]

    def _compile_starts(self, body: str, *, is_closed: bool) -> None:
        """The ways in which a first call may begin."""
        heads = self._texts(self.form.head)
        starts = [open_ + head for open_, head in product(self._texts(self.form.open), heads)]
        anchored = [text for text in starts if _is_anchored(text)]
        self.start = _pattern(map(_expression, anchored), body)

        # Models leave out the marker that opens a section, or the first line of a head.
        shortened = [text for text in (*heads, *_later_lines(heads)) if "{name}" in text and _is_anchored(text)]
        shortened = [text for text in shortened if text not in starts]
        self.shortened_start = _pattern(map(_expression, shortened), body)

        # A start in ordinary tokens is text. It is passed over whole, or its later lines would be a shortened start.
        spelt = [self._alphabet.decode(text) for text in anchored if TOKEN.search(text)]
        self.spelt_start = _pattern(map(_expression, spelt if shortened else ()), "")

        # Prose could pass for these, so they count only where a reply or its answer begins.
        bare = [text for text in starts if text not in anchored]
        if self.form.shape == "object" and not is_closed:
            bare.append("")
        self.bare_start = _pattern(map(_expression, bare), body)

    def _compile_tags(self, key: str, tail: str, after_call: str) -> None:
        """A value may quote any of the markers that end it, so each counts only where the call goes on from it."""
        ends = self._texts(self.form.value_end)
        padding = _optional(ends[0][: len(ends[0]) - len(ends[0].lstrip())])
        end = _any_of(map(_expression, ends))
        follows = _unnamed("|".join(filter(None, [key, tail, end if self.form.item else "", END])))
        value_end = Pattern(f"{padding}{end}(?P<rest>{_SPACE}(?:{follows}))")
        # Where the model forgot the closing tag, the next key or the call's tail ends the value.
        early_tail = Pattern(f"{padding}(?P<rest>(?:{tail}){_SPACE}(?:{after_call}))") if tail else None
        self.early_key = Pattern(f"\n(?P<rest>{key})") if "\n" in ends[0] else None
        self.key = Pattern(_SPACE + key)
        self.value_ends = Patterns(value_end, self.early_key, early_tail)


class Syntax:
    """The patterns of a whole reply."""

    def __init__(self, description: ReplyFormat, added_tokens: Iterable[str], *, trailing_calls: bool = False) -> None:
        """`trailing_calls`: the model writes calls with no marker straight after text."""
        self.description = description
        self.alphabet = alphabet = Alphabet(markers_of(description), added_tokens)
        self.calls = [CallSyntax(form, alphabet) for form in description.calls]

        def opening(marker: Marker) -> Pattern | None:
            texts = [alphabet.encode(text) for text in alternatives(marker) if text.strip()]
            # After a word, the space is what tells `all` from `allow`.
            return _pattern(
                (_expression(text) + (r"\s" if re.search(r"[\w:]\s+$", text) else "") for text in texts), ""
            )

        def closing(marker: Marker) -> Pattern | None:
            expression = _closing([alphabet.encode(text) for text in alternatives(marker)], by_line=False)
            return Pattern(expression) if expression else None

        reasoning, answer = description.reasoning or Block(), description.answer or Block()
        self.reasoning_open, self.reasoning_close = opening(reasoning.open), closing(reasoning.close)
        self.answer_open, self.answer_close = opening(answer.open), closing(answer.close)
        if (padding := written(answer.close)).isspace():
            self.answer_close = Pattern(f"{regex.escape(padding)}(?P<rest>{END})")
        # Each part of a reply has a header, so a call begins only once the answer has been closed.
        breaks = {text.strip() for text in (written(reasoning.close), *(form.separator for form in description.calls))}
        close = written(answer.close).strip()
        self.has_headers = close in breaks and bool(TOKEN.match(alphabet.encode(close)))
        self.wraps_answer = bool(self.answer_open or self.answer_close)
        self.starts = {
            pattern: call
            for kind in ("start", "shortened_start", "bare_start")
            for call in self.calls
            if (pattern := getattr(call, kind))
        }
        anywhere = [pattern for pattern, call in self.starts.items() if pattern is not call.bare_start]
        spelt = [call.spelt_start for call in self.calls]
        ends_reasoning = [self.reasoning_close]
        if TOKEN.search(alphabet.encode(written(answer.open))):
            ends_reasoning.append(self.answer_open)
        self.fence = _FENCE
        # Each pair: without tools, and with them.
        self.in_reasoning = Patterns(*ends_reasoning), Patterns(*ends_reasoning, *spelt, *anywhere)
        self.trailing = [call.bare_start for call in self.calls if trailing_calls and call.form.shape == "object"]
        with_tools = Patterns(*spelt, *anywhere, *self.trailing, self.answer_close, _FENCE)
        self.in_answer = Patterns(self.answer_close), with_tools
        self.call_openers = self._call_openers(markers_of(reasoning) + markers_of(answer))

    def _call_openers(self, in_other_parts: str) -> frozenset[str]:
        """The tokens without which no call begins. Empty if one may begin with text, or as another part does."""
        forms, alphabet = self.description.calls, self.alphabet
        starts = [start for form in forms for start in product(alternatives(form.open), alternatives(form.head))]
        firsts = {alphabet.encode("".join(start)).lstrip()[:1] for start in starts}
        are_own = all(TOKEN.match(first) and first not in alphabet.encode(in_other_parts) for first in firsts)
        return frozenset(map(alphabet.decode, firsts) if are_own else ())


def markers_of(description: ReplyFormat | Block) -> str:
    """All its text, in which to look for tokens and tags."""
    return "\n".join(_strings(msgspec.to_builtins(description)))


def _expression(text: str) -> str:
    """White space is optional wherever the marker has some, and around its tokens and tags."""
    parts: list[str] = []
    previous = ""
    for piece in _PIECES.findall(text.strip()):
        is_gap = piece.isspace() or piece == "<" or previous == ">" or TOKEN.search(piece + previous)
        if is_gap and parts and parts[-1] != _SPACE:
            parts.append(_SPACE)
        if piece == "{name}" and _GROUPS[piece] in parts:
            parts.append(_SAME_NAME)
        elif not piece.isspace():
            parts.append(_GROUPS.get(piece) or regex.escape(piece))
        previous = piece
    return "".join(parts)


def _closing(texts: list[str], *, by_line: bool = True) -> str:
    """Models also write only some lines of a closing marker, or end the reply partway through it."""
    texts = sorted(filter(None, map(str.strip, texts)), key=len, reverse=True)
    options = [_expression(text) for text in (*texts, *(_later_lines(texts) if by_line else ()))]
    for text in texts:
        pieces = accumulate(re.split(f"(?<={TOKEN.pattern})|(?=\n)", text))
        starts = [start for start in pieces if start.strip() and start != text]
        options += [f"{_expression(start)}{_SPACE}{END}" for start in starts]
        if by_line and "\n" in text and not TOKEN.search(first := text.partition("\n")[0]):
            options.append(_expression(first) + r"[^\S\n]{0,8}+\n")
    return _unnamed("|".join(options))


def _later_lines(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from (text[match.end() :] for match in re.finditer(r"\n(?=\S)", text))


def _is_anchored(start: str) -> bool:
    """Whether it begins with more than a bracket, and so can be told from prose anywhere in a reply."""
    lead = PLACEHOLDER.split(start)[0].strip()
    return len(lead) > 1 or bool(TOKEN.search(lead))


def _pattern(options: Iterable[str], rest: str) -> Pattern | None:
    listed = list(options)
    return Pattern(_any_of(listed) + rest) if listed else None


def _any_of(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(options))})"


def _optional(space: str) -> str:
    return f"(?:{regex.escape(space)})?" if space else ""


def _unnamed(expression: str) -> str:
    """Without named groups, for use inside a pattern that has groups of those names."""
    return re.sub(r"\(\?P<\w+>", "(?:", expression.replace(_SAME_NAME, _GROUPS["{name}"]))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
