"""JSON schemas as grammars: llguidance's form, and the keywords that other engines would ignore."""

from collections.abc import Callable, Iterator

from gateway.backends.base import Refusal, Schema

# Unbounded whitespace lets a model spend its whole budget on blank lines.
GUIDANCE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": False,
}

_HOLDS_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def for_guidance(schema: Schema) -> Schema:
    return schema | {"x-guidance": GUIDANCE_OPTIONS}


def compile_problem(schema: Schema) -> str | None:
    """Why no grammar can enforce this schema, if none can."""
    from llguidance import LLMatcher

    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(for_guidance(schema))) or None
    except ValueError as error:
        return str(error)


def subschemas(schema: object) -> Iterator[Schema]:
    """The schema and all those inside it, but not values such as `enum` that only look like one."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLDS_SCHEMAS:
                yield from subschemas(value)
            elif keyword in _HOLDS_SCHEMAS_BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))


def ignored_keyword(schema: Schema | None, engine: str, ignored: Callable[[Schema], tuple[str, ...]]) -> Refusal | None:
    """An engine that skips a keyword would write JSON that breaks the schema, and call it done."""
    for part in subschemas(schema):
        for keyword in ignored(part):
            if keyword in part:
                return Refusal("schema", f"{engine}'s grammar cannot enforce `{keyword}` here")
    return None
