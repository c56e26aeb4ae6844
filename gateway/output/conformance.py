"""Whether a finished answer or call fits its schema or grammar. The work grows with the text, so it needs a thread."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec

from gateway.formats.values import (
    item_schemas,
    mapping_at,
    options_of,
    other_key_schemas,
    properties_of,
    property_schemas,
)
from gateway.grammar.relaxing import beyond_every_grammar, relaxed
from gateway.grammar.schemas import for_guidance, guidance_source
from gateway.grammar.trial import first_problem
from gateway.types.generation import Constraint, Sampling, Schema, TextConstraint
from gateway.types.update import CallFault

_STEP_BYTES = 512  # llguidance lets no other thread run while it reads
# With no exponent, which a grammar for a range of numbers lacks.
_read = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(format(Decimal(repr(float(text))), "f"))).decode


def call_fault(tools: Mapping[str, Schema], name: str, arguments: str) -> CallFault | None:
    """Why a whole call cannot be run, if it cannot. `tools` has the parameters of each tool, by its name."""
    try:
        _read(arguments)
    except (msgspec.DecodeError, RecursionError):
        return "invalid_json"
    if name not in tools:
        return "unknown_tool"
    schema = relaxed({"type": "object"} | tools[name], beyond_every_grammar)
    with suppress(OSError, RuntimeError):  # a schema that cannot be tried says nothing against the call
        if not first_problem([for_guidance(schema)]) and not conforms(arguments, schema):
            return "schema"
    return None


def conforms(text: str, constraint: Constraint) -> bool:
    """The constraint must have passed its trial. JSON may have any white space, and its keys in any order."""
    from llguidance import LLMatcher, grammar_from

    kind, source = guidance_source(Sampling().under(constraint))
    matcher = LLMatcher(_bytes_as_tokens(), grammar_from(kind, source), log_level=0)  # type: ignore[arg-type]
    if _accepts(matcher.deep_copy(), text.encode()):
        return True
    if isinstance(constraint, TextConstraint):
        return False
    try:
        plain = msgspec.json.encode(_in_schema_order(_read(text), [constraint], constraint))
    except (msgspec.DecodeError, RecursionError):
        return False
    return _accepts(matcher, plain.replace(b"\x7f", rb"\u007f"))  # the grammar takes DEL only as an escape


def _accepts(matcher: Any, text: bytes) -> bool:
    """Also if it cannot tell: the text is beyond its limits, or the grammar names tokens of the model's own."""
    steps = (list(text[start : start + _STEP_BYTES]) for start in range(0, len(text), _STEP_BYTES))
    is_whole = all(matcher.try_consume_tokens(step) == len(step) for step in steps) and matcher.is_accepting()
    return bool(is_whole or matcher.is_error())


@cache
def _bytes_as_tokens() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _in_schema_order(value: Any, schemas: list[Any], root: Schema) -> Any:
    """A grammar takes an object's keys only in the schema's order. JSON gives their order no meaning."""
    if not isinstance(value, list | dict):
        return value
    options = list({id(option): option for schema in schemas for option in options_of(schema, root)}.values())
    if isinstance(value, list):
        return [_in_schema_order(each, item_schemas(options, at), root) for at, each in enumerate(value)]
    # Alternatives may list the keys that they share in different orders.
    options = [each for each in options if value.keys() <= mapping_at(each, "properties").keys()] or options
    required = [key for each in options if isinstance(keys := each.get("required"), list) for key in keys]
    return {
        key: _in_schema_order(value[key], property_schemas(options, key) or other_key_schemas(options), root)
        for key in properties_of(options) | dict.fromkeys(required) | value
        if key in value
    }
