"""Turns a value that a model wrote without quotes into JSON, by the type that the tool's schema gives it."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

import msgspec

from gateway.grammar.schemas import resolve
from gateway.types.generation import Schema

_JSON_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_MAX_OPTIONS = 512  # references and alternatives that are followed for one value
_STRING_OR_KEYWORD = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|([\w-]++)\s*+=|[\w-]++""", re.DOTALL)
_UNKNOWN_KEYWORD = re.compile(r", ?\w++=")
_NOT_PYTHON = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def options_of(schema: Any, root: Schema) -> list[Schema]:
    """The plain schemas that a value may follow, past references and alternatives, which may be circular."""
    options, ahead, seen = list[Schema](), [schema], set[int]()
    while ahead and len(seen) < _MAX_OPTIONS:
        if not isinstance(each := ahead.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        inner = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
        if isinstance(pointer := each.get("$ref"), str):
            inner = [resolve(root, pointer) or {}]
        if isinstance(inner, list):
            ahead += reversed(inner[:_MAX_OPTIONS])
        if "properties" in each or not isinstance(inner, list):
            options.append(each)
    return options or ([{}] if seen else [])  # a mere circle allows anything


def options_for(value: Any, schemas: list[Any], root: Schema) -> list[Schema]:
    """The options of all these schemas, but for those of a union whose tag an object does not have."""
    options = list({id(option): option for schema in schemas for option in options_of(schema, root)}.values())
    if len(options) > 1 and isinstance(value, dict):
        return [option for option in options if _has_tags_of(option, value)] or options
    return options


def _has_tags_of(option: Schema, value: dict[str, Any]) -> bool:
    tags = {key: listed_values(each) for key, each in mapping_at(option, "properties").items() if key in value}
    return all(value[key] in listed for key, listed in tags.items() if listed)


def listed_values(schema: Any) -> list[Any]:
    """Of a `const` or an `enum`."""
    values = isinstance(schema, dict) and ([schema["const"]] if "const" in schema else schema.get("enum"))
    return values if isinstance(values, list) else []


def properties_of(options: list[Schema]) -> dict[str, Any]:
    named = (option.get("properties") for option in reversed(options))
    return {key: schema for each in named if isinstance(each, dict) for key, schema in each.items()}


def item_schemas(options: list[Schema], at: int) -> list[Any]:
    """Those that a list's item may follow."""
    return [
        first[at] if isinstance(first := option.get("prefixItems"), list) and at < len(first) else option.get("items")
        for option in options
    ]


def property_schemas(options: list[Schema], key: str) -> list[Any]:
    """Those that name this key of an object."""
    return [each[key] for option in options if key in (each := mapping_at(option, "properties"))]


def other_key_schemas(options: list[Schema]) -> list[Any]:
    by_pattern = [each for option in options for each in mapping_at(option, "patternProperties").values()]
    return [*(option.get("additionalProperties") for option in options), *by_pattern]


def mapping_at(option: Schema, keyword: str) -> dict[str, Any]:
    return found if isinstance(found := option.get(keyword), dict) else {}


def types_of(options: list[Schema]) -> set[str]:
    """Has "any" if the schema does not say. A value that the schema does not know at all is a string."""
    types: set[str] = set()
    for schema in options:
        if declared := schema.get("type"):
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
        elif values := listed_values(schema):
            types.update(json_type(value) for value in values)
        else:
            types.add("any")
    return types or {"string"}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)][0]


def typed(text: str, types: set[str]) -> str:
    """JSON as the model wrote it, or else Python's literal of the same, or else a string."""
    bare = text.strip()
    try:
        value = msgspec.json.decode(bare)
    except (msgspec.DecodeError, RecursionError):
        try:
            value = json.loads(bare := _as_json(_literal(_parse_python(bare))))
        except _NOT_PYTHON:
            return quoted(text)
    is_text = "string" in types and (types - {"string"}).isdisjoint((*_JSON_TYPES[type(value)], "any"))
    return quoted(text) if is_text else bare


def python_arguments(text: str) -> str | None:
    """`a=1, b='x'` as a JSON object. The text is parsed, and never run."""
    # As a dictionary, since a parameter may be called `from`, which a call could not say.
    items = _STRING_OR_KEYWORD.sub(lambda match: f"{match[1]!r}:" if match[1] else match[0], text)
    with suppress(*_NOT_PYTHON):
        if isinstance(arguments := _literal(_parse_python(f"{{{items}}}")), dict):
            return _as_json(arguments)
    return None


def unescaped_arguments(text: str, root: Schema) -> str | None:
    """The same, where strings lack their escapes or their quotes. The tool's own keys then tell where a value ends."""
    properties = properties_of(options_of(root, root))
    keys = "|".join(map(re.escape, sorted(properties, key=len, reverse=True))) or "(?!)"
    lead, *pieces = re.split(rf"(?:^|(?<=[,\"']))\s{{0,32}}+({keys})=", text)
    names, values = pieces[::2], [value.removesuffix(",") for value in pieces[1::2]]
    if lead or not names or len(set(names)) < len(names) or any(map(_UNKNOWN_KEYWORD.search, values)):
        return None

    def as_json(name: str, value: str) -> str:
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            return quoted(value[1:-1])
        return typed(value, types_of(options_of(properties[name], root)))

    return "{" + ", ".join(f"{quoted(name)}: {as_json(name, v)}" for name, v in zip(names, values, strict=True)) + "}"


def quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _parse_python(text: str) -> ast.expr:
    with warnings.catch_warnings(action="ignore"):  # about an escape such as \d, which would quote it in the log
        return ast.parse(text, mode="eval").body


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> object:
    return ast.literal_eval(_WithJsonWords().visit(node))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()  # half a character fails here
