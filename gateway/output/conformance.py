"""Whether a finished answer or call fits its schema or grammar. A short one of a known schema needs no thread."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import msgspec

from gateway.formats.values import (
    item_schemas,
    listed_values,
    mapping_at,
    options_for,
    other_key_schemas,
    property_schemas,
    types_of,
)
from gateway.grammar.matching import accepts, is_known_to_accept, require_thread_if_large
from gateway.grammar.relaxing import beyond_every_grammar, relaxed
from gateway.grammar.schemas import for_guidance
from gateway.grammar.trial import first_problem
from gateway.types.deadline import require_thread
from gateway.types.generation import Constraint, Schema, TextConstraint
from gateway.types.update import CallArguments, CallFault, CallStart, Part, Truncation

_read = msgspec.json.Decoder(float_hook=float).decode  # by itself it refuses 1e999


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
        require_thread_if_large(schema)
        schema = relaxed(schema, beyond_every_grammar)
        if not is_known_to_accept(schema, text):
            require_thread()
            return not (first_problem([for_guidance(schema)]) or conforms(text, schema))
    return False


def conforms(text: str, constraint: Constraint) -> bool:
    """The constraint must have passed its trial. JSON may have any white space, and its keys in any order."""
    if is_known_to_accept(constraint, text) or accepts(constraint, text.encode()):
        return True
    if isinstance(constraint, TextConstraint):
        return False
    try:
        plain = msgspec.json.encode(_respelt(_read(text), [constraint], constraint))
    except (msgspec.DecodeError, RecursionError):
        return False
    # A grammar refuses some numbers that fit, such as 99.9 below 99.99, so `_respelt` has judged those.
    shape = relaxed(constraint, lambda _: iter(_NUMBER_TESTS))
    return accepts(shape, plain.replace(b"\x7f", rb"\u007f"))  # the grammar takes DEL only as an escape


def _respelt(value: Any, schemas: list[Any], root: Schema) -> Any:
    """The same value as a grammar would write it, with each object's keys in the schema's order."""
    if type(value) not in (int, float, list, dict):
        return value
    options = options_for(value, schemas, root)
    if isinstance(value, int | float):
        if options and not any(_fits_number(value, option) for option in options):
            return msgspec.Raw(b"NaN")  # which no grammar takes
        return int(value) if value % 1 == 0 else msgspec.Raw(format(Decimal(repr(value)), "f"))
    if same := [each for option in options for each in listed_values(option) if each == value]:
        return same[0]
    if isinstance(value, list):
        return [_respelt(each, item_schemas(options, at), root) for at, each in enumerate(value)]
    # Alternatives may list the keys that they share in different orders.
    options = [each for each in options if value.keys() <= mapping_at(each, "properties").keys()] or options
    required = [key for each in options if isinstance(keys := each.get("required"), list) for key in keys]
    named = [key for each in options for key in mapping_at(each, "properties")]
    return {
        key: _respelt(value[key], property_schemas(options, key) or other_key_schemas(options), root)
        for key in dict.fromkeys([*named, *required, *value])
        if key in value
    }


def _fits_number(number: float, option: Schema) -> bool:
    if listed := listed_values(option):
        return number in listed
    if types_of([option]).isdisjoint(("any", "number", "integer")):
        return False
    limits = ((test, option.get(keyword)) for keyword, test in _NUMBER_TESTS.items())
    return all(test(number, limit) for test, limit in limits if type(limit) in (int, float))


def _is_multiple(number: float, step: float) -> bool:
    return not step or (abs(number) != math.inf and Fraction(str(number)) % Fraction(str(step)) == 0)


_NUMBER_TESTS: dict[str, Callable[[float, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": _is_multiple,
}
