"""A schema for xgrammar, the default grammar of `vllm serve` and of SGLang."""

from collections.abc import Iterator

import msgspec

from gateway.backends.keywords import is_plain_pattern
from gateway.grammar.relaxing import relaxed
from gateway.grammar.schemas import subschemas
from gateway.types.generation import Schema
from gateway.types.notice import Notice, Notices


def for_xgrammar(schema: Schema) -> Schema:
    return relaxed(schema, _string_lengths)


def structural_tag(schema: Schema) -> str:
    """The one form in which a request can bound whitespace. A plain schema leaves that to a server flag."""
    format_ = {"type": "json_schema", "json_schema": for_xgrammar(schema), "max_whitespace_cnt": 1}
    return msgspec.json.encode({"type": "structural_tag", "format": format_}).decode()


def schema_notices(schema: Schema | None) -> Notices:
    notices: list[Notice] = []
    for part in subschemas(schema):
        if any(_string_lengths(part)):
            notices.append("schema_relaxed")
        if "pattern" in part and not is_plain_pattern(part["pattern"]):  # under a pattern it writes no escape
            notices.append("schema_narrowed")
    return tuple(dict.fromkeys(notices))


def _string_lengths(part: Schema) -> Iterator[str]:
    """In a string with a length, xgrammar allows no escape, so no quote or newline. And it allows a raw tab."""
    if part.keys().isdisjoint(("enum", "const")):
        if part.get("minLength"):
            yield "minLength"
        if "maxLength" in part:
            yield "maxLength"
