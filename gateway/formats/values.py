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
_MAX_DEPTH, _MAX_OPTIONS = 3, 16  # of the references and alternatives that are followed: they may be circular
_STRING_OR_KEYWORD = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|([\w-]++)\s*+=|[\w-]++""", re.DOTALL)
_UNKNOWN_KEYWORD = re.compile(r", ?\w++=")
_NOT_PYTHON = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def options_of(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The plain schemas that a value may follow, past references and alternatives."""
    if not isinstance(schema, dict):
        return []
    inner = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(pointer := schema.get("$ref"), str):
        inner = [resolve(root, pointer) or {}]
    if depth == _MAX_DEPTH or not isinstance(inner, list):
        return [schema]
    own = [schema] if "properties" in schema else []
    return own + [each for option in inner[:_MAX_OPTIONS] for each in options_of(option, root, depth + 1)]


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
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if declared := schema.get("type"):
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
        elif isinstance(values, list):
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
