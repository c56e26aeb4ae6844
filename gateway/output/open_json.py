"""Whether a text ends inside JSON, where no grammar says that it is JSON."""

import re

import msgspec

_FENCE = re.compile(r"^[ \t]*```+[ \t]*(\w*)[^`\n]*\n", re.MULTILINE)
_AT_LINE_START, _OBJECT = re.compile(r"^[{\[]", re.MULTILINE), re.compile(r'(?:\[\s{0,64})?\{\s{0,64}"')
_CITATION = re.compile(r"\[\w+")  # as likely the start of "[1]" or "[note]" as of a list
_SPACES = str.maketrans("\n\r\t", "   ")  # models write these raw in strings
_read = msgspec.json.Decoder(msgspec.Raw).decode


def is_whole_json(text: str) -> bool:
    try:
        _read(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def ends_inside_json(text: str) -> bool:
    """Bare, after some prose, or in a code fence."""
    if fences := list(_FENCE.finditer(text)):
        text = text[fences[-1].end() :]
        language = fences[-1][1].lower() if len(fences) % 2 else ""
        if language.startswith("json") and text.count("{") + text.count("[") > text.count("}") + text.count("]"):
            return True  # it says so itself, even if it has comments
        if language and not language.startswith("json"):
            return False
    text = text.lstrip()
    lines, first_object = [match.start() for match in _AT_LINE_START.finditer(text)], _OBJECT.search(text)
    starts = {*lines[:1], *lines[-1:], *([first_object.start()] if first_object else [])}
    return any(_is_start_of_json(text[start:]) for start in starts)


def _is_start_of_json(text: str) -> bool:
    if _CITATION.fullmatch(text):
        return False
    try:
        _read(text.translate(_SPACES).rstrip("-+.eE"))  # half a number would be malformed
    except msgspec.DecodeError as error:
        return "truncated" in str(error)
    except RecursionError:
        return True
    return False
