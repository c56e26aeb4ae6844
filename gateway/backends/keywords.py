"""The keywords of a schema that an engine's grammar would ignore."""

import re
from collections.abc import Callable, Iterable, Iterator

from gateway.backends.base import Refusal
from gateway.grammar.schemas import BOUNDS, PORTABLE_FORMATS, subschemas
from gateway.types.generation import Schema

_VALUE_KEYWORDS = (*BOUNDS, "minLength", "maxLength", "pattern", "format", "minItems", "maxItems")

_ESCAPE = r"\\[dw.+*?()|/-]"
_RANGE = r"[a-z]-[a-z]|[A-Z]-[A-Z]|[0-9]-[0-9]"
_CLASS = rf"\[-?(?:{_RANGE}|{_ESCAPE}|[\w @:,#%&=/.+*?()|])++-?\]"
_PLAIN_PATTERN = re.compile(rf"\^?(?:{_CLASS}|{_ESCAPE}|[\w @:,#%&=/+*?()|{{}}-])*+\$?")


def ignored_keyword(schema: Schema | None, engine: str, ignored: Callable[[Schema], Iterable[str]]) -> Refusal | None:
    """An engine that skips a keyword would write JSON that breaks the schema, and call it done."""
    for part in subschemas(schema):
        for keyword in (*_lost_without_llguidance(part), *ignored(part)):
            if keyword in part:
                return Refusal("schema", f"{engine}'s grammar cannot enforce `{keyword}` here")
    return None


def _lost_without_llguidance(part: Schema) -> Iterator[str]:
    """The other grammars choose one rule for each subschema, and never intersect two."""
    yield from ("allOf", "multipleOf", "patternProperties")
    if not part.keys().isdisjoint(("$ref", "anyOf", "oneOf")):
        yield from (*_VALUE_KEYWORDS, "properties", "required", "items", "enum", "const")
    if "type" not in part:
        yield from _VALUE_KEYWORDS
    if "pattern" in part or "format" in part:
        yield from ("minLength", "maxLength")
    required, named = part.get("required"), part.get("properties")
    if isinstance(required, list) and not set(map(str, required)) <= set(named if isinstance(named, dict) else ()):
        yield "required"


def lost_in_pasting(part: Schema) -> Iterator[str]:
    """TGI and llama.cpp paste a pattern between quotes, so one that can match a quote, as `.` can, breaks the JSON."""
    yield from ("minProperties", "maxProperties")
    if part.get("format") not in PORTABLE_FORMATS:
        yield "format"
    if not is_plain_pattern(part.get("pattern")):
        yield "pattern"


def is_plain_pattern(pattern: object) -> bool:
    """Whether it surely matches no character that JSON escapes."""
    return isinstance(pattern, str) and bool(_PLAIN_PATTERN.fullmatch(pattern))
