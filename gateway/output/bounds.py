"""Finds the values that end exactly at their schema's bound, where a grammar closes them unasked."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from gateway.formats.values import item_schemas, listed_values, options_for, other_key_schemas, property_schemas
from gateway.types.deadline import require_thread
from gateway.types.generation import Constraint, Schema, TextConstraint

_BOUNDS: dict[type, tuple[str, str]] = {
    str: ("minLength", "maxLength"),
    list: ("minItems", "maxItems"),
    dict: ("minProperties", "maxProperties"),
}
_LENGTH_PATTERN = re.compile(r"\^(?:\.|\\\w|\[(?:[^\]\\]|\\.)+\])\{(?:(\d{0,9}),)?(\d{1,9})\}\$")  # such as ^.{1,20}$
_BOUND_KEYWORD = re.compile(rb'"(?:maxLength|maxItems|maxProperties|pattern)":')
_FIXED_FORMATS = ("date", "uuid")
_MAX_PATH = 200


def fields_at_bound(text: str, constraint: Constraint) -> set[str]:
    """Their paths, such as `$.items[].name`. These hold only the schema's words, so they may be logged."""
    if isinstance(constraint, TextConstraint):
        pattern = "^" + str(constraint.value).removeprefix("^").removesuffix("$") + "$"
        return {"$"} if constraint.kind == "regex" and _is_at_bound(text, [{"pattern": pattern}]) else set()
    if not _BOUND_KEYWORD.search(msgspec.json.encode(constraint)):
        return set()
    require_thread()
    try:
        return {path[:_MAX_PATH] for path in _walk(json.loads(text), [constraint], constraint, "$")}
    except (ValueError, RecursionError):
        return set()


def _walk(value: Any, schemas: list[Any], root: Schema, path: str) -> Iterator[str]:
    if type(value) not in _BOUNDS:
        return
    options = options_for(value, schemas, root)
    # A bound may also stand beside a reference, or beside alternatives.
    if _is_at_bound(value, [*options, *(each for each in schemas if isinstance(each, dict))]):
        yield path
    if options and isinstance(value, list):
        for at, item in enumerate(value):
            yield from _walk(item, item_schemas(options, at), root, f"{path}[]")
    elif options and isinstance(value, dict):
        for key, item in value.items():
            named = property_schemas(options, key)
            yield from _walk(item, named or other_key_schemas(options), root, f"{path}.{key if named else '*'}")


def _is_at_bound(value: Any, options: list[Schema]) -> bool:
    """A fixed size is no cut, and nor is a value that the schema lists."""
    least, most = _BOUNDS[type(value)]
    sizes = [(option.get(least), option.get(most)) for option in options]
    for option in options:
        if value in listed_values(option):
            return False
        if isinstance(value, str) and option.get("format") in _FIXED_FORMATS:
            return False
        if isinstance(value, str) and (pattern := _LENGTH_PATTERN.fullmatch(str(option.get("pattern")))):
            sizes.append((int(pattern.groups(default=pattern[2])[0] or 0), int(pattern[2])))
    size = len(value)
    return size > 0 and any(high == size for _, high in sizes) and all(low != size for low, _ in sizes)
