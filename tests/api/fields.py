"""Every way to set one field of a request, from the types of an SDK or from the gateway's own."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, Union, get_args, get_origin

import msgspec
from typing_extensions import get_type_hints, is_typeddict

from tests.support.vision import as_url, picture

UNKNOWN = "zq_unknown"
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
BLUE = as_url(picture(colour="blue"))
# For the fields of which not every value of their type is valid, or would show.
_SAMPLES = {
    **dict.fromkeys(("schema", "json", "guided_json", "value", "parameters", "input_schema"), SCHEMA),
    **dict.fromkeys(("url", "image_url"), BLUE),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"), 70),
    **dict.fromkeys(("grammar", "guided_grammar"), 'root ::= "a"'),
    **dict.fromkeys(("max_reasoning_tokens", "thinking_token_budget"), 4),  # fewer leave no reasoning to show
    "data": BLUE.partition(",")[2],
    "file_data": "data:text/plain;base64,RmlnLg==",
    "tool_name": "look",
    "text": "Fig.",
    "logit_bias": {"5": 1},
    "truncate_prompt_tokens": 4,
    "top_n": 1,
    "input_type": "query",
    "chat_template_kwargs": {UNKNOWN: 1},
}
_NEEDED = ("schema", "image_url", "call_id", "input_schema", "name", "file_data")
_BY_TYPE = {str: "plum", int: 2, float: 0.5, Any: "plum", object: "plum"}


class Case(NamedTuple):
    name: str  # the field's path, without indexes
    setup: tuple  # edits that make the object in which it stands. An edit is a path and a value
    path: tuple
    values: list


def edited(request, edits):
    request = copy.deepcopy(request)
    for (*parents, last), value in edits:
        place = request
        for step in parents:
            place = place[step]
        if isinstance(place, list):
            place[last : last + 1] = [copy.deepcopy(value)]
        else:
            place[last] = copy.deepcopy(value)
    return request


def _options(hint):
    """The members of a union, without their wrappers."""
    origin = get_origin(hint)
    if origin in (Annotated, Required, NotRequired):
        return _options(get_args(hint)[0])
    if origin in (Union, UnionType):
        return [option for member in get_args(hint) for option in _options(member)]
    return [] if hint is NoneType else [hint]


def _element(hint):
    origin = get_origin(hint)
    is_list = isinstance(origin, type) and not issubclass(origin, Mapping) and issubclass(origin, Iterable)
    return get_args(hint)[0] if is_list or getattr(origin, "__name__", "") == "SequenceNotStr" else None


@cache
def _fields(shape):
    """Each field's type, and whether it is required. None unless the shape is an object's."""
    if is_typeddict(shape):
        hints = get_type_hints(shape, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    if dataclasses.is_dataclass(shape):
        hints = get_type_hints(shape)
        return {name: (hint, NoneType not in get_args(hint)) for name, hint in hints.items()}
    if isinstance(shape, type) and issubclass(shape, msgspec.Struct):
        fields = {field.encode_name: (field.type, field.required) for field in msgspec.structs.fields(shape)}
        for name, inner in getattr(shape, "read_as", {}).items():
            hint, is_required = fields[name]
            kinds = Union[tuple(inner.values()) if isinstance(inner, dict) else inner]  # noqa: UP007
            fields[name] = (list[kinds] if any(map(_element, _options(hint))) else kinds), is_required
        return fields | dict.fromkeys(getattr(shape, "ignored", ()), (Any, False))
    return None


def _values(name, hint, is_full=False):
    if name == "model":  # the SDKs list hundreds
        return ["plum"]
    values = []
    for option in _options(hint):
        if get_origin(option) is Literal:
            values += get_args(option)
        elif option is bool:
            values += [True, False]
        elif _fields(option):
            values.append(_example(option, is_full))
        elif name in _SAMPLES:
            values.append(_SAMPLES[name])
        elif element := _element(option):
            values += [[value] for value in _values(name, element, is_full)]
        elif name == "tools":  # those of `allowed_tools`, which have no type of their own
            values.append({"type": "function", "function": {"name": "plum"}})
        else:
            values.append(_BY_TYPE.get(option, {"plum": "fig"}))
    return [value for at, value in enumerate(values) if value not in values[:at]]


def _example(shape, is_full):
    """With its required fields. A full one also has those that a type leaves optional though some kind needs them."""
    fields = _fields(shape).items()
    wanted = {name: hint for name, (hint, is_required) in fields if is_required or (is_full and name in _NEEDED)}
    return {name: _values(name, hint, is_full)[0] for name, hint in wanted.items()}


def _is_a(value, shape):
    if not isinstance(value, dict):
        return False
    for name, (hint, is_required) in _fields(shape).items():
        if name in ("type", "role") and all(get_origin(option) is Literal for option in _options(hint)):
            if value[name] not in _values(name, hint) if name in value else is_required:
                return False
        elif is_required and name not in value:
            return False
    return True


def cases(shape, value, is_served, path=(), setup=()):
    """Passes over what is inside an object of which `is_served` says that it is refused or left out as a whole."""
    prefix = "".join(f"{step}." for step in path if isinstance(step, str))
    yield Case(prefix + UNKNOWN, setup, (*path, UNKNOWN), ["plum"])
    for name, (hint, _) in _fields(shape).items():
        here, present = (*path, name), value.get(name)
        if values := [each for each in _values(name, hint) if each not in (present, {})]:
            yield Case(prefix + name, setup, here, values)
        for inner, place, found, edits in _objects(hint, present, here, lambda edits: is_served(setup + edits)):
            yield from cases(inner, found, is_served, place, setup + edits)


def _objects(hint, present, path, is_served):
    """For each shape of object that a field can hold: those that the request has, and a new one of each other type."""
    for option in _options(hint):
        element = _element(option)
        if not element:
            there, place = {path: present}, path
        else:
            there = {(*path, at): each for at, each in enumerate(present if isinstance(present, list) else ())}
            place = (*path, len(there))
        for shape in filter(_fields, _options(element) if element else [option]):
            found = {at: each for at, each in there.items() if _is_a(each, shape)}
            yield from ((shape, at, each, ()) for at, each in found.items())
            for kind in _kinds(shape):
                if not any(each.get("type") in (None, kind.get("type", each.get("type"))) for each in found.values()):
                    examples = [_example(shape, is_full) | kind for is_full in (False, True)]
                    setups = [(new, ((path, [new]) if element and not there else (place, new),)) for new in examples]
                    yield from islice(((shape, place, new, edits) for new, edits in setups if is_served(edits)), 1)


def _kinds(shape):
    hint, _ = _fields(shape).get("type", (None, False))
    kinds = [kind for option in _options(hint) if get_origin(option) is Literal for kind in get_args(option)]
    return [{"type": kind} for kind in kinds] or [{}]
