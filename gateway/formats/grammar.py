"""The schemas under which a model names a tool and writes its arguments. They are plain JSON, for every engine."""

import json
from collections.abc import Iterable
from functools import cache
from typing import Any

from gateway.formats.values import options_of, properties_of
from gateway.grammar.schemas import for_guidance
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


def conforms(arguments: str, schema: Schema) -> bool:
    """Whether the schema's grammar allows these arguments. The schema must have passed its trial."""
    from llguidance import LLMatcher

    try:
        text = json.dumps(_in_schema_order(json.loads(arguments), [schema], schema), ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    matcher = LLMatcher(_bytes_as_tokens(), LLMatcher.grammar_from_json_schema(for_guidance(schema)), log_level=0)
    return bool(matcher.consume_tokens(list(text)) and matcher.is_accepting())


@cache
def _bytes_as_tokens() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _in_schema_order(value: Any, schemas: list[Any], root: Schema) -> Any:
    """A grammar takes an object's keys only in the schema's order. JSON gives their order no meaning."""
    options = [option for schema in schemas for option in options_of(schema, root)]
    if isinstance(value, list):
        return [_in_schema_order(each, [option.get("items") for option in options], root) for each in value]
    if not isinstance(value, dict):
        return value
    properties = properties_of(options)
    keys = [key for key in properties | value if key in value]
    return {key: _in_schema_order(value[key], [properties.get(key)], root) for key in keys}
