"""Replies that are whole and yet wrong: they break the engine's grammar, or hold a call that cannot be run."""

import pytest

from tests.api.protocols import PROTOCOLS, ask
from tests.support.replies import in_both_modes, notices_of, tool
from tests.support.scripted import Script

LOOK = tool("look", at={"type": "string"})
KINDS = ("invalid_json", "unknown_tool", "schema")
both_ways = pytest.mark.parametrize("stream", [False, True])


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def counted(gateway):
    """Gives the invalid calls since the test began, by kind."""

    def now():
        return {kind: gateway.metric("gateway_invalid_calls_total", model="chat", kind=kind) for kind in KINDS}

    before = now()
    return lambda: {kind: count - before[kind] for kind, count in now().items() if count > before[kind]}


@both_ways
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_protocol_tells_of_a_broken_schema(gateway, engine, protocol, stream):
    for said, notices in (('{"at": 1}', {"schema_broken"}), ('{ "at": "plum" }', set())):
        engine.say(said)
        assert ask(gateway, protocol, stream, schema=LOOK["function"]["parameters"]).notices == notices


@both_ways
@pytest.mark.parametrize(
    "constraint", [{"guided_regex": r"\d+"}, {"guided_choice": ["12", "13"]}, {"guided_grammar": "root ::= [0-9]+"}]
)
def test_a_text_constraint_is_checked_too(gateway, engine, constraint, stream):
    for said, notice in (("12 or so", "schema_broken"), ("12", "")):
        engine.say(said)
        assert notices_of(gateway.post(**constraint, stream=stream)) == notice


def test_a_forced_call_that_breaks_its_schema_is_told_and_counted(gateway, engine, counted):
    engine.say('{"at": 1}')
    body = {"tools": [LOOK], "tool_choice": "required", "parallel_tool_calls": False}
    assert [notices_of(gateway.post(**body, stream=stream)) for stream in (False, True)] == ["schema_broken"] * 2
    assert counted() == {"schema": 2}


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("look", '{"at": "plum",}', "invalid_json"),
        ("burn", '{"at": "plum"}', "unknown_tool"),
        ("look", '{"at": 1}', "schema"),
        ("look", '{"why": "ripe", "at": "plum"}', None),
    ],
)
def test_a_call_that_nothing_constrained_arrives_as_written_and_is_counted(
    gateway, engine, counted, name, arguments, kind
):
    engine.say(call("look", '{"at": "fig"}') + "\n" + call(name, arguments))
    assert in_both_modes(gateway, tools=[LOOK])["calls"][1:] == [[name, arguments]]
    assert counted() == ({kind: 2} if kind else {})
    assert notices_of(gateway.post(tools=[LOOK])) == ""


def test_a_call_that_the_model_breaks_off_is_invalid_and_one_that_is_cut_is_not(gateway, engine, counted):
    engine.say(said := call("look", '{"at": "plum"}').rpartition("um")[0])
    assert in_both_modes(gateway, tools=[LOOK], max_tokens=len(engine.encode(said)))["calls"] == [
        ["look", '{"at": "pl']
    ]
    assert in_both_modes(gateway, tools=[LOOK], stop_token_ids=engine.encode(said)[-1:])["truncation"]
    assert counted() == {}
    assert in_both_modes(gateway, tools=[LOOK])["finish"] == "stop"
    assert counted() == {"invalid_json": 2}


@pytest.mark.parametrize("arguments", ['{"at": "plum",}', '{"at": 1}'])
def test_strict_mends_an_invalid_call(gateway, engine, counted, arguments):
    def script(body):
        if "structured_outputs" in body:
            return Script('{"at": "plum"}')
        return Script("" if "plum" in engine.last_prompt else call("look", arguments))

    engine.script = script
    strict = {"type": "function", "function": LOOK["function"] | {"strict": True}}
    assert in_both_modes(gateway, tools=[strict])["calls"] == [["look", '{"at": "plum"}']]
    assert counted() == {}


@both_ways
def test_a_bare_call_under_tool_choice_none_gets_a_notice(gateway, engine, stream):
    body = {"tools": [LOOK], "tool_choice": "none", "stream": stream}
    engine.say(said := '{"name": "look", "arguments": {"at": "plum"}}')
    assert notices_of(gateway.post(**body)) == "unexplained_marker"
    assert notices_of(gateway.post(**body, response_format={"type": "json_object"})) == ""
    engine.say(said.replace("arguments", "address"))
    assert notices_of(gateway.post(**body)) == ""
