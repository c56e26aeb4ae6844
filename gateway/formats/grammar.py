"""The schemas under which a model names a tool and writes its arguments. They are plain JSON, for every engine."""

from collections.abc import Iterable

from gateway.types.generation import Schema

NO_ARGUMENTS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}


def name_schema(names: Iterable[str]) -> Schema:
    return NO_ARGUMENTS | {"properties": {"name": {"type": "string", "enum": list(names)}}, "required": ["name"]}


def arguments_schema(schema: Schema) -> Schema:
    """Tools rarely say that they take nothing else, and a grammar would let the model invent arguments."""
    if schema in ({}, {"type": "object"}):
        return NO_ARGUMENTS
    closed = {"type": "object", "additionalProperties": False} | schema if "properties" in schema else schema
    is_empty = closed.get("properties") == {} and closed["additionalProperties"] is False
    return NO_ARGUMENTS if is_empty and "patternProperties" not in closed else closed
