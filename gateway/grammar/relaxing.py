"""Leaves out of a schema what ordinary types bring along and a grammar cannot enforce, such as a set's `uniqueItems`.

The value keeps its shape. Any other keyword, such as a bound on a number, is enforced or refused.
"""

import copy
import re
from collections.abc import Callable, Iterator

from gateway.grammar.schemas import PORTABLE_FORMATS, subschemas
from gateway.types.generation import Schema

# The keywords to leave out of one part of a schema.
Relaxation = Callable[[Schema], Iterator[str]]

_GUIDANCE_FORMATS = (*PORTABLE_FORMATS, "duration", "email", "hostname", "ipv4", "ipv6", "uri")
_LOOKS_AROUND = re.compile(r"(?<!\\)(?:\(\?<?[=!]|\\[bB])")


def relaxed(schema: Schema, relaxation: Relaxation) -> Schema:
    """A copy without the relaxation's keywords, or the same object if it has none of them."""
    if not any(keyword in part for part in subschemas(schema) for keyword in relaxation(part)):
        return schema
    schema = copy.deepcopy(schema)
    for part in subschemas(schema):
        for keyword in list(relaxation(part)):
            part.pop(keyword, None)
    return schema


def beyond_every_grammar(part: Schema) -> Iterator[str]:
    yield from ("uniqueItems", "propertyNames")
    if part.get("format") not in _GUIDANCE_FORMATS and part.get("type") not in ("integer", "number"):
        yield "format"
    if isinstance(pattern := part.get("pattern"), str) and _LOOKS_AROUND.search(pattern):
        yield "pattern"


def _lengths_beside_formats(part: Schema) -> Iterator[str]:
    if "format" in part:
        yield from ("minLength", "maxLength")


def _rare_formats(part: Schema) -> Iterator[str]:
    if part.get("format") not in PORTABLE_FORMATS:
        yield "format"


# For a model whose replicas all have weaker grammars than llguidance's: one after the other, until one can serve it.
FOR_WEAKER_GRAMMARS = (_lengths_beside_formats, _rare_formats)
