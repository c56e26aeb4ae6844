import json

import pytest

from gateway.output.conformance import breaks_schema, call_fault, conforms
from gateway.types.deadline import Deadline, TooSlowError, current_deadline
from gateway.types.generation import TextConstraint


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


INTEGER = {"type": "integer"}
PAIR = closed(a=INTEGER, b=INTEGER)
NESTED = {
    "anyOf": [{"$ref": "#/$defs/a"}],
    "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}, INTEGER]}, "b": PAIR},
}
TOOLS = {
    "add": {"properties": {"a": INTEGER, "tags": {"type": "array", "uniqueItems": True}}, "required": ["a"]},
    "tick": {},
    "odd": {"properties": {"a": {"not": INTEGER}}},
    "huge": {"properties": {"a": {"type": "array", "minItems": 10**9}}},
}


@pytest.mark.parametrize(
    ("constraint", "whole", "broken"),
    [
        (PAIR, '{\n  "b": 2,\n  "a": 1\n}\n', '{"a": 1}'),
        (PAIR, '{"a":1,"b":2}', '{"a":1,"b":2} and so on'),
        ({"type": "object", "required": ["a", "b"]}, '{"c": 3, "b": 2, "a": 1}', '{"b": 2}'),
        ({"type": "object", "additionalProperties": PAIR}, '{"x": {"b": 2, "a": 1}}', '{"x": {"b": 2}}'),
        ({"type": "array", "prefixItems": [PAIR]}, '[{"b": 2, "a": 1}]', '[{"b": 2}]'),
        ({"anyOf": [closed(a=INTEGER, c=INTEGER), closed(c=INTEGER, d=INTEGER)]}, '{ "a": 1, "c": 2}', '{"c": 2}'),
        ({"allOf": [{"properties": {key: INTEGER}} for key in "abc"]}, '{"c": 1, "a": 2, "b": 3}', '{"b": "x"}'),
        ({"type": "number", "minimum": 0}, " 0.0000001", "-1e-7"),
        ({"type": "number", "maximum": 10**4}, "1e3", "1e5"),
        ({"type": "number", "minimum": 0.01, "maximum": 99.99}, "99.9", "99.991"),
        ({"type": "number", "minimum": -0.25}, "-0.2", "-0.3"),
        ({"type": "number", "minimum": 0}, "-0.0", "-0.1"),
        ({"type": "number", "multipleOf": 0.01}, " 0.30", "0.301"),
        (INTEGER | {"multipleOf": 2}, "-4", "-3"),
        ({"items": {"anyOf": [{"type": "number", "maximum": 0.95}, {"type": "null"}]}}, "[0.9, -0.5]", "[0.9, 1]"),
        (INTEGER, "1.0", "1.5"),
        ({"enum": [1.0, 2.5]}, "1.0", "2.0"),
        ({"enum": [1.0, 2.5]}, "2.50", "2.51"),
        ({"const": {"a": 1, "b": 2}}, '{"b": 2, "a": 1}', '{"b": 1, "a": 2}'),
        (NESTED, '{"b": 2, "a": 1}', '{"b": 2}'),
        ({"type": "number"}, "1e999", "NaN"),
        ({"type": "string", "maxLength": 2}, '"\\u00e9\\ud83d\\ude00"', '"abc"'),
        ({"type": "string"}, '"\x7f"', '"\n"'),
        (TextConstraint("regex", r"\d+-é"), "12-é", "12-"),
        (TextConstraint("regex", "a+"), "a" * 5000, "a" * 5000 + "b"),
        (TextConstraint("choice", ("a.b", "c")), "a.b", "axb"),
        (TextConstraint("grammar", 'root ::= "(" root ")" | "x"'), "((x))", "((x)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_fits_in_any_spelling_conforms_and_a_near_miss_does_not(constraint, whole, broken):
    for _ in ("compiled", "kept"):
        assert conforms(whole, constraint)
        assert not conforms(broken, constraint)
        assert not conforms(whole[:-1] + "\0", constraint)


def test_only_a_known_grammar_is_read_on_the_event_loop():
    schema = closed(on_the_loop=INTEGER)

    def on_the_loop(check, *arguments):
        before = current_deadline.set(Deadline(1))
        try:
            return check(*arguments)
        except TooSlowError:
            return "thread"
        finally:
            current_deadline.reset(before)

    assert on_the_loop(breaks_schema, '{"on_the_loop": 1}', schema) == "thread"
    assert not breaks_schema('{"on_the_loop": 1}', schema)
    assert on_the_loop(breaks_schema, '{"on_the_loop": 2}', schema) is False
    assert on_the_loop(breaks_schema, '{"on_the_loop": "2"}', schema) == "thread"
    assert on_the_loop(conforms, '{"on_the_loop": 3}', schema) is True


@pytest.mark.full
def test_a_schema_that_would_crash_the_compiler_is_not_compiled_here():
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(20_000)} | {"20000": INTEGER}
    assert not breaks_schema('"a"', {"$ref": "#/$defs/0", "$defs": chain})
    assert breaks_schema('"a"', {"$ref": "#/$defs/19999", "$defs": {"19999": chain["19999"], "20000": INTEGER}})


def test_what_the_check_cannot_follow_is_not_called_broken():
    assert conforms(json.dumps("a" * 120_000), {"type": "string", "maxLength": 200_000})
    assert conforms("a" * 8000 + "b", TextConstraint("grammar", 'root ::= root root | "a"'))  # cubic in the length
    assert conforms("<think>x", TextConstraint("grammar", 'start: <think> "x"'))


@pytest.mark.parametrize(
    ("name", "arguments", "fault"),
    [
        ("add", '{"tags": [], "why": "more than it asks for", "a": 1}', None),
        ("add", '{"a": 1,}', "invalid_json"),
        ("add", "", "invalid_json"),
        ("add", "[" * 100_000, "invalid_json"),
        ("subtract", '{"a": 1}', "unknown_tool"),
        ("add", '{"a": "1"}', "schema"),
        ("add", "{}", "schema"),
        ("tick", "{}", None),
        ("tick", "[]", "schema"),
        ("odd", '{"a": "x"}', None),
        pytest.param("huge", '{"a": []}', None, marks=pytest.mark.full),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_calls_fault(name, arguments, fault):
    assert call_fault(TOOLS, name, arguments) == fault
