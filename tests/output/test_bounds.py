import json

import pytest

from gateway.output.bounds import fields_at_bound
from gateway.types.generation import TextConstraint

TWO = {"type": "string", "maxLength": 2}
TAGGED = {
    "anyOf": [
        {"properties": {"kind": {"const": kind}, "a": string}}
        for kind, string in (("short", TWO), ("long", {"minLength": 2}))
    ]
}
DEEP = {"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/b"}]}, "b": TWO}}


@pytest.mark.parametrize(
    ("schema", "value", "fields"),
    [
        (TWO, "é😀", {"$"}),
        (TWO, "a", set()),
        (TWO | {"minLength": 2}, "ab", set()),
        (TWO | {"enum": ["ab", "c"]}, "ab", set()),
        ({"maxLength": 10, "format": "date"}, "2020-01-01", set()),
        ({"pattern": "^[a-z]{1,3}$"}, "abc", {"$"}),
        ({"pattern": "^[a-z]{3}$"}, "abc", set()),
        (TWO | {"pattern": "^[A-Z]{2}$"}, "US", set()),
        (TAGGED, {"kind": "short", "a": "ab"}, {"$.a"}),
        (TAGGED, {"kind": "long", "a": "ab"}, set()),
        (DEEP, "ab", {"$"}),
        ({"anyOf": [*({"const": at} for at in range(40)), TWO]}, "ab", {"$"}),
        ({"maxItems": 2, "items": TWO}, ["a", "bc"], {"$", "$[]"}),
        ({"maxItems": 2, "minItems": 2}, [1, 2], set()),
        ({"maxItems": 0}, [], set()),
        ({"prefixItems": [{}, TWO]}, ["ab", "c"], set()),
        ({"prefixItems": [{}, TWO]}, ["a", "bc"], {"$[]"}),
        ({"properties": {"a": {"anyOf": [TWO, {"type": "null"}]}}}, {"a": "ab"}, {"$.a"}),
        ({"properties": {"a": {"items": {"$ref": "#/$defs/t"}}}, "$defs": {"t": TWO}}, {"a": ["ab"]}, {"$.a[]"}),
        ({"properties": {"a": {"$ref": "#/$defs/t", "maxLength": 2}}, "$defs": {"t": {}}}, {"a": "ab"}, {"$.a"}),
        ({"additionalProperties": TWO, "maxProperties": 1}, {"the model's words": "ab"}, {"$", "$.*"}),
    ],
)
def test_only_a_bound_that_may_have_cut_is_named(schema, value, fields):
    assert fields_at_bound(json.dumps(value), schema) == fields


@pytest.mark.parametrize(
    ("regex", "fields"), [("[a-z]{1,3}", {"$"}), ("^.{0,3}$", {"$"}), ("[a-z]{3}", set()), ("[a-z]{1,4}", set())]
)
def test_a_regex_has_a_bound_as_a_pattern_does(regex, fields):
    assert fields_at_bound("abc", TextConstraint("regex", regex)) == fields
