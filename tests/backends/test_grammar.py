"""A schema is enforced whole or refused. Each case has a value that breaks it."""

import json
import re

import pytest

from gateway.backends import create_backend
from gateway.backends.base import BackendContext
from gateway.backends.tgi_grammar import for_tgi
from gateway.config.schema import BackendConfig
from gateway.types.generation import Sampling
from tests.support.tgi_rules import Grammar, TgiError, grammar_regex, regex_as_early_outlines

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NESTED = [{'b"': [1.5, None, {"c": "d"}]}, {}, [], [[]], "e", True]
INTO_A = "#/properties/a/properties/%22"
ALL = ("tgi", "llamacpp", "vllm-http")
# The schema of one value, JSON that breaks it, and the backends that refuse it.
CASES = {
    "integer bounds": (INTEGER | {"minimum": 5}, "1", ("tgi",)),
    "number bounds": ({"type": "number", "maximum": 7}, "9.5", ("tgi", "llamacpp")),
    "multipleOf": (INTEGER | {"multipleOf": 7}, "9", ALL),
    "length": (STRING | {"maxLength": 2}, '"abc"', ()),
    "long string": (STRING | {"maxLength": 50}, "1", ("tgi",)),
    "long least length": (STRING | {"minLength": 200}, '"a"', ("tgi",)),
    "long pattern": (STRING | {"pattern": "^[a-z]{1,200}$"}, '"1"', ("tgi",)),
    "nested pattern": (STRING | {"pattern": "^(a{9}b){9}$"}, '"1"', ("tgi",)),
    "many items": ({"type": "array", "items": INTEGER, "maxItems": 100}, "1", ("tgi",)),
    "few short strings": ({"type": "array", "items": {"$ref": "#/$defs/short"}, "maxItems": 2}, '["a", "b", "c"]', ()),
    "bounds that multiply": ({"type": "array", "items": {"$ref": "#/$defs/short"}, "maxItems": 10}, "1", ("tgi",)),
    "pattern": (STRING | {"pattern": r"^\+?[\d -]{3,}$"}, '"abc"', ()),
    "unanchored pattern": (STRING | {"pattern": "[a-c]+"}, '"z"', ("llamacpp",)),
    "pattern that matches a quote": (STRING | {"pattern": "^a.c$"}, '"a"c"', ("tgi", "llamacpp")),
    "pattern and length": (STRING | {"pattern": "^a+$", "maxLength": 2}, '"z"', ALL),
    "date": (STRING | {"format": "date"}, '"z"', ()),
    "ipv4": (STRING | {"format": "ipv4"}, '"z"', ("tgi", "llamacpp")),
    "maxItems": ({"type": "array", "items": INTEGER, "maxItems": 1}, "[1, 2]", ()),
    "maxItems of anything": ({"type": "array", "maxItems": 1}, "[1, 2]", ("llamacpp",)),
    "maxProperties": ({"type": "object", "maxProperties": 1}, '{"a": 1, "b": 1}', ("tgi", "llamacpp")),
    "required but not described": ({"type": "object", "required": ["b"]}, "{}", ALL),
    "optional": ({"anyOf": [STRING, {"type": "null"}], "default": None}, "1", ()),
    "beside anyOf": ({"anyOf": [STRING, INTEGER], "maxLength": 1}, '"abc"', ALL),
    "$ref": ({"$ref": "#/$defs/text", "description": "A name"}, "1", ()),
    "beside $ref": ({"$ref": "#/$defs/text", "maxLength": 1}, '"abc"', ALL),
    "recursion": ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "1", ("tgi",)),
    "an object in an enum": ({"enum": [{"b": 1}]}, '{"b": 2}', ()),
    "an array as a constant": ({"const": [1]}, "[1, 1]", ()),
    "an escape in a $ref": ({"$ref": "#/$defs/a~1b"}, '"a"', ()),
    "a $ref to nothing": ({"$ref": "#name"}, "1", ("tgi",)),
    "an empty enum": ({"enum": []}, "", ("tgi",)),
    "items of any value": ({"type": "array", "items": True}, "1", ("tgi",)),
    "lazy pattern": (STRING | {"pattern": "^a+?$"}, '"z"', ("tgi",)),
    "alternatives": (STRING | {"pattern": "^yes|no$"}, '"yes', ()),
    "two types": ({"type": ["string", "null"], "maxLength": 2}, '"abc"', ()),
    "date-time": (STRING | {"format": "date-time"}, '"20261-01-01T00:00:00Z"', ()),
    "any value": ({}, "", ("tgi",)),
    "a keyword as a name": ({"type": "object", "properties": {"minimum": INTEGER}}, '{"minimum": "a"}', ()),
}


def whole(value):
    definitions = {"text": STRING, "a/b": INTEGER, "short": STRING | {"maxLength": 10}}
    return {"type": "object", "properties": {"a": value}, "required": ["a"], "$defs": definitions}


@pytest.mark.parametrize("kind", ALL)
async def test_what_each_backend_refuses(kind):
    backend = create_backend(BackendContext(BackendConfig(type=kind, url="http://127.0.0.1:1"), None, None, None))
    refused = {name for name, (value, _, _) in CASES.items() if backend.refusal(Sampling(schema=whole(value)))}
    await backend.close()
    assert refused == {name for name, (_, _, kinds) in CASES.items() if kind in kinds}


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.full)])
def to_regex(request):
    return request.getfixturevalue("tgi_outlines").to_regex if request.param == "real" else regex_as_early_outlines


@pytest.fixture
def tgi_allows(to_regex):
    def allows(value, text, rewrite=for_tgi):
        return re.fullmatch(grammar_regex(Grammar("json", rewrite(whole(value))), to_regex), f'{{"a": {text}}}')

    return allows


@pytest.mark.parametrize("name", [name for name, (_, _, kinds) in CASES.items() if "tgi" not in kinds])
def test_tgis_grammar_library_enforces_what_is_not_refused(name, tgi_allows):
    value, broken, _ = CASES[name]
    assert not tgi_allows(value, broken)


@pytest.mark.parametrize(
    ("value", "allowed"),
    [
        ({"type": ["string", "null"]}, ["x", None]),
        ({"type": ["string", "null"], "enum": ["x", None]}, ["x", None]),
        ({"type": ["object", "null"], "properties": {"b": {"type": ["integer", "boolean"]}}}, [{"b": True}, None]),
        ({"type": ["array", "null"], "items": {"type": ["string", "null"], "pattern": "^b$"}}, [["b", None], None]),
        ({"type": "object", "properties": {'b"\\\n': INTEGER}, "required": ['b"\\\n']}, [{'b"\\\n': 1}]),
        (STRING | {"pattern": "^yes|no$"}, ["yes", "no"]),
        (STRING | {"pattern": "^yes"}, ["yes"]),
        ({"enum": NESTED}, NESTED),
        ({"type": "object", "properties": {"b": INTEGER}, "const": {"b": 1}}, [{"b": 1}]),
        ({"$ref": "#/$defs/a~1b"}, [1]),
        ({"$ref": "#/$defs/a%7E1b"}, [1]),
        ({"type": ["object", "null"], "properties": {'"': INTEGER, "c": {"$ref": INTO_A}}}, [{'"': 1, "c": 2}]),
        ({"anyOf": [INTEGER, {"type": "array", "items": {"$ref": "#/properties/a/anyOf/0"}}]}, [1, [2]]),
        (STRING | {"format": "date-time"}, ["2026-12-31T23:59:59.5+01:00", "2026-01-01T00:00:00Z"]),
    ],
)
def test_tgi_gets_a_schema_in_a_form_that_allows_its_values(value, allowed, tgi_allows):
    assert [each for each in allowed if tgi_allows(value, json.dumps(each))] == allowed


@pytest.mark.parametrize("value", [{"type": ["string", "null"]}, {"enum": [{"b": 1}]}, {"$ref": "#/$defs/a~1b"}])
def test_the_test_server_refuses_what_tgi_does(value, to_regex):
    with pytest.raises(TgiError) as caught:
        grammar_regex(Grammar("json", whole(value)), to_regex)
    assert "cannot compile regex from schema" in caught.value.body["error"]


@pytest.mark.parametrize(
    ("value", "broken"),
    [
        ({"type": "object", "properties": {'b"c': INTEGER}}, '{"b"c": 1}'),
        (STRING | {"format": "date-time"}, '"20261-01-01T00:00:00Z"'),
        (STRING | {"pattern": "^yes|no$"}, '"yes'),
    ],
)
@pytest.mark.parametrize("to_regex", [pytest.param("real", marks=pytest.mark.full)], indirect=True)
def test_tgi_breaks_these_schemas_unless_they_are_rewritten(value, broken, tgi_allows):
    assert tgi_allows(value, broken, rewrite=dict) and not tgi_allows(value, broken)


def test_the_test_server_writes_no_newline_in_a_string(tgi_allows):
    assert tgi_allows(STRING, json.dumps('"')) and not tgi_allows(STRING, json.dumps("\n"))
