"""Finds whether a request has a field that the gateway does not read.

An object's struct says what is read: its fields, and two tables that it may have as class variables.
`read_if` has a condition for each field that is not always read. `read_as` has the struct of a field that is kept as
JSON, or one for each `type` of object. A value with no struct, such as a schema, is passed on whole.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, get_args

from msgspec import Struct, structs

from gateway.api.http.no_effect import Api, fields_of

_Object = dict[str, Any]
Condition = Callable[[_Object], object]  # on the object that has the field, whose types may not be checked yet
ReadIf = dict[str, Condition]
Kinds = dict[str | None, type[Struct]]  # an object of another type is refused, or has a notice of its own
ReadAs = dict[str, type[Struct] | Kinds]
_ABSENT: tuple[object, ...] = (None, [], {}, "")
_ANY_TYPE = object()


def where(field: str, *values: object) -> Condition:
    return lambda parent: parent.get(field) in values


def _holds_object(field: str) -> Condition:
    return lambda parent: isinstance(parent[field], dict)


class _Outline(Struct):
    plain: set[str]  # the fields that always pass, with all that is inside them
    conditions: dict[str, list[Condition]]  # each other field that can pass: always if it has none, else if one holds
    inner: dict[str, dict[object, "_Outline"]]  # by field and `type`


def has_unread(document: _Object, shape: type[Struct], api: Api) -> bool:
    return _has_unread([document], _outline(shape, api, ""))


def _has_unread(objects: list[_Object], outline: _Outline) -> bool:
    """Takes all the objects of one place together, so a long history costs a few passes and no call for each."""
    names = set().union(*objects) - outline.plain
    if unknown := names.difference(outline.conditions):
        values = (value for each in objects for name, value in each.items() if name in unknown)
        if any(value not in _ABSENT for value in values):
            return True
    for name in names - unknown:
        if conditions := outline.conditions[name]:
            failing = [each for each in objects if each.get(name) is not None]
            for condition in conditions:
                failing = [each for each in failing if not condition(each)]
            if any(each[name] not in _ABSENT for each in failing):
                return True
        if name in outline.inner and (children := _children(objects, name)):
            for kind, inner in outline.inner[name].items():
                of_kind = children if kind is _ANY_TYPE else [each for each in children if each.get("type") == kind]
                if of_kind and _has_unread(of_kind, inner):
                    return True
    return False


def _children(objects: list[_Object], name: str) -> list[_Object]:
    children = []
    for each in objects:
        if type(value := each.get(name)) is list:
            children += value
        elif type(value) is dict:
            children.append(value)
    return [child for child in children if type(child) is dict]


@cache
def _outline(shape: type[Struct], api: Api, prefix: str) -> _Outline:
    read_if: ReadIf = getattr(shape, "read_if", {})
    read_as: ReadAs = getattr(shape, "read_as", {})
    conditions: dict[str, list[Condition]] = {}
    shapes: dict[str, Any] = {}
    for field in structs.fields(shape):
        name = field.encode_name
        conditions[name] = [read_if[name]] if name in read_if else []
        if inner := read_as.get(name) or next(_structs_in(field.type), None):
            shapes[name] = inner
    for path, value in fields_of(api):
        name, _, below = path.removeprefix("*." if path.startswith("*.") else prefix).partition(".")
        if not path.startswith((prefix, "*.")) or conditions.get(name) == []:
            continue
        if below and name not in conditions:
            conditions[name], shapes[name] = [_holds_object(name)], Struct
        elif not below:
            conditions[name] = [] if value is None else [*conditions.get(name, ()), where(name, value)]
    outlines = {
        name: {
            kind: _outline(each, api, f"{prefix}{name}.")
            for kind, each in (inner if isinstance(inner, dict) else {_ANY_TYPE: inner}).items()
        }
        for name, inner in shapes.items()
    }
    return _Outline({name for name in conditions if not conditions[name]} - outlines.keys(), conditions, outlines)


def _structs_in(hint: object) -> Iterator[type[Struct]]:
    if isinstance(hint, type) and issubclass(hint, Struct):
        yield hint
    for argument in get_args(hint):
        yield from _structs_in(argument)
