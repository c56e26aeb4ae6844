"""Whether a text ends inside JSON, where no grammar says that it is JSON."""

import re

import msgspec

_FENCE = re.compile(r"^[ \t]*```+[ \t]*(\w*)[^`\n]*\n", re.MULTILINE)
_OPENING = re.compile(rb'^[{\[]|(?:\[\s{0,64})?\{\s{0,64}"|(?<=: )\[\s{0,64}"', re.MULTILINE)
_PLACE = re.compile(r"\(byte (\d+)\)")  # in msgspec's errors
_CITATION = re.compile(rb"\[[\w\x80-\xff]+")  # as likely the start of "[1]" or "[note]" as of a list
_SPACES = bytes.maketrans(b"\n\r\t", b"   ")  # models write these raw in strings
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
    return _ends_inside_a_value(text.lstrip().rstrip("-+.eE"))  # half a number would be malformed


def _ends_inside_a_value(text: str) -> bool:
    """Reads on from where each value ends or stops being JSON, so the text is read once."""
    lines = text.encode(errors="replace")
    flat, at = memoryview(lines.translate(_SPACES)), 0
    while opening := _OPENING.search(lines, at):
        try:
            _read(flat[opening.start() :])
            return False
        except msgspec.DecodeError as error:
            if "truncated" in str(error):
                return not _CITATION.fullmatch(lines, opening.start())
            place = _PLACE.search(str(error))
            at = opening.start() + max(1, int(place[1]) - 1 if place else 0)
        except RecursionError:
            return True
    return False
