"""Constraints as grammars: llguidance's form, and the parts of a schema."""

import json
import re
from collections.abc import Iterator
from urllib.parse import unquote

from gateway.types.generation import Sampling, Schema

# Unbounded whitespace lets a model spend its whole budget on blank lines.
GUIDANCE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": False,
}

_HOLDS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
PORTABLE_FORMATS = ("date", "time", "date-time", "uuid")  # which every engine enforces


def for_guidance(schema: Schema) -> Schema:
    return schema | {"x-guidance": GUIDANCE_OPTIONS}


def regex_of(sampling: Sampling) -> str | None:
    """The sampling's regex, or its choices as one, using only escapes that every engine supports."""
    if not sampling.choice:
        return sampling.regex
    return "(" + "|".join(re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", each) for each in sampling.choice) + ")"


def guidance_source(sampling: Sampling) -> tuple[str, str]:
    """The arguments of llguidance's `grammar_from`, for a constrained sampling."""
    if sampling.schema is not None:
        return "json_schema", json.dumps(for_guidance(sampling.schema))
    return ("grammar", sampling.grammar) if sampling.grammar else ("regex", regex_of(sampling) or "")


def subschemas(schema: object) -> Iterator[Schema]:
    """The schema and all those inside it, but not values such as `enum` that only look like one."""
    if isinstance(schema, dict):
        yield schema
        for _, child in children(schema):
            yield from subschemas(child)


def children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas directly inside this one, each with the keyword that holds it."""
    for keyword, value in schema.items():
        if keyword in _HOLDS_SCHEMAS:
            held = value if isinstance(value, list) else [value]
        elif keyword in _HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
            held = list(value.values())
        else:
            continue
        yield from ((keyword, each) for each in held if isinstance(each, dict))


def resolve(root: Schema, pointer: str) -> Schema | None:
    """What a `$ref` within the schema points at."""
    target: object = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None
