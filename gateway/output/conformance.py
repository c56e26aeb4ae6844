"""Whether a finished answer or call fits its schema or grammar. The work grows with the text, so it needs a thread."""

from collections.abc import Mapping, Sequence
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
from gateway.types.update import CallArguments, CallFault, CallStart, Part, Truncation

_STEP_BYTES = 512  # llguidance lets no other thread run while it reads
# With no exponent, which a grammar for a range of numbers lacks.
_read = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(format(Decimal(repr(float(text))), "f"))).decode


def whole_calls(parts: Sequence[Part], truncation: Truncation | None) -> list[tuple[str, str]]:
    """The name and arguments of each call of a reply, but for one that was cut."""
    calls: dict[int, tuple[str, list[str]]] = {}
    for part in parts:
        if isinstance(part, CallStart):
            calls[part.index] = part.name, []
        elif isinstance(part, CallArguments) and part.index in calls:
            calls[part.index][1].append(part.text)
    found = [(name, "".join(pieces)) for name, pieces in calls.values()]
    return found[:-1] if truncation and truncation.cut == "tool_call" else found


def call_fault(tools: Mapping[str, Schema], name: str, arguments: str) -> CallFault | None:
    """Why a whole call cannot be run, if it cannot. `tools` has the parameters of each tool, by its name."""
    try:
        _read(arguments)
    except (msgspec.DecodeError, RecursionError):
        return "invalid_json"
    if name not in tools:
        return "unknown_tool"
    return "schema" if breaks_schema(arguments, {"type": "object"} | tools[name]) else None


def breaks_schema(text: str, schema: Schema) -> bool:
    """For a schema that has had no trial yet. One that no grammar can enforce says nothing against the text."""
    with suppress(OSError, RuntimeError):
        schema = relaxed(schema, beyond_every_grammar)
        return not (first_problem([for_guidance(schema)]) or conforms(text, schema))
    return False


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
