"""The log's `message` and `param` name fields, and hold no other text of a request."""

import json

import pytest

from tests.api.bodies import CHAT, COMPLETION, MESSAGES, RESPONSES, TGI
from tests.support.process import Gateway, one_model, user
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.full
WORD = "zqsecret"
SCHEMAS = [
    {"type": WORD},
    {"$ref": f"#/{WORD}"},
    {"type": "string", "pattern": f"({WORD}"},
    {"type": "object", "properties": {WORD: False}, "required": [WORD]},
    {"type": "integer", "minimum": WORD},
]
SETTINGS = {"fail_on_notice": ["unverified"], "reasoning_effort": "low", "stop": ["a"], "tool_choice": "auto"}
PLAIN = {"model": "chat", "messages": user("Hi")}
TWINS = [{"name": WORD, "input_schema": {"type": "object"}}] * 2
BODIES = {
    "/v1/chat/completions": [
        CHAT | SETTINGS | {"response_format": {"type": "text"}},
        CHAT | {"tool_choice": {"type": "function", "function": {"name": WORD}}},
        PLAIN | {"tools": [{"type": "function", "function": {"name": WORD}}] * 2},
        PLAIN | {"logit_bias": {WORD: 1}},
        PLAIN | {"guided_regex": f"({WORD}"},
        PLAIN | {"guided_grammar": f"start: {WORD}"},
        PLAIN | {"guided_grammar": f'root ::= "{WORD}'},
        *(PLAIN | {"guided_json": schema} for schema in SCHEMAS),
        *(
            PLAIN | {"tool_choice": "required", "tools": [{"type": "function", "name": WORD, "parameters": schema}]}
            for schema in SCHEMAS
        ),
    ],
    "/v1/completions": [COMPLETION],
    "/v1/responses": [
        RESPONSES | {"truncation": "auto", "text": {"format": {"type": "text"}}},
        {"model": "chat", "input": "Hi", "previous_response_id": WORD},
        {"model": "chat", "input": [{"type": "item_reference", "id": WORD}]},
    ],
    "/v1/messages": [MESSAGES | {"thinking": {"type": "disabled"}}, MESSAGES | {"tools": TWINS}],
    "/generate": [TGI, {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": f"({WORD}"}}}],
}


def marked(value):
    """With the word in place of the value, and then of each value inside it."""
    yield WORD
    if isinstance(value, dict):
        yield from (value | {key: each} for key in value for each in marked(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], each, *value[at + 1 :]] for at in range(len(value)) for each in marked(value[at]))


def test_no_refusal_puts_a_value_in_the_log(tmp_path):
    with ScriptedEngine() as engine, Gateway(tmp_path, one_model(engine.backend())) as gateway:
        quoted = 0
        for path, bodies in BODIES.items():
            for body in (*bodies, *marked(bodies[0])):
                response = gateway.http.post(path, json=body)
                quoted += response.status_code >= 400 and WORD in response.text
        gateway.line_of(response)
        lines = [json.loads(line) for line in gateway.log_path.read_text().splitlines() if WORD in line]
    assert quoted > 30 and not {line.get("message") or str(line) for line in lines}
