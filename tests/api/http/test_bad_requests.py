import gzip
import json
import socket
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.process import user
from tests.support.replies import error_of, tool


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def chain_of_references(length):
    links = {f"d{at}": {"properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "string"}}}


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": user("Hi") * 4097}, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages[0].content[0].image_url"),
        ({"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0].tool_call_id"),
        ({"messages": [call_with(json.dumps(nested(70)))]}, "messages[0].tool_calls[0].function.arguments"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"n": 128, "logit_bias": dict.fromkeys(range(40_000), 1)}, "n"),
        ({"n": 128} | schema_format({"description": "a" * 10**6}), "n"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("a")], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "tool_choice"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1]"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [tool("a", x=nested(70))]}, "tools[0]"),
        ({"tools": [tool("a", x={"type": "colour"})], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        (schema_format(nested(70)), "response_format.json_schema.schema"),
        (schema_format({"type": "colour"}), "response_format"),
        (schema_format({"$ref": "#/nowhere"}), "response_format"),
        (schema_format({"type": "array", "contains": {"type": "string"}}), "response_format"),
        (schema_format({"type": "array", "items": {"type": "string"}, "maxItems": 2**31 - 1}), "response_format"),
        (schema_format(chain_of_references(3000)), "response_format"),
    ],
)
def test_a_bad_request_names_its_field(gateway, engine, body, param):
    error = error_of(gateway.post(**body))
    assert error["param"] == param and error["message"].startswith(param)
    assert not engine.requests


def test_arguments_that_a_model_wrote_wrongly_can_go_back_to_it(gateway, engine):
    assert gateway.post(messages=[*user("Hi"), call_with("{'a': <|im_end|>")]).status_code == 200
    assert "{'a': <|im_end|>" in engine.last_prompt
    assert engine.requests[-1]["prompt"].count(engine.end_id) == 3


def test_a_name_that_the_template_leaves_out_is_noticed(gateway):
    named = gateway.post(messages=[{"role": "user", "content": "Hi", "name": "ada"}])
    assert named.headers["x-gateway-notice"] == "name_dropped"


def test_a_misspelt_parameter_is_offered_the_right_name(gateway):
    assert "`max_tokens`" in error_of(gateway.post(max_token=5))["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"model": "\xff"}', b'{"model": "\\ud800"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(gateway, body):
    assert "body" in error_of(gateway.http.post("/v1/chat/completions", content=body))["message"]


def test_a_body_saved_with_a_bom_reads_the_same(gateway):
    body = json.dumps({"model": "chat", "messages": user("Hi")}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert gateway.http.post("/v1/chat/completions", content=body).status_code == 200


def test_a_large_body_is_refused_before_it_is_sent(gateway):
    address = urlsplit(gateway.url)
    with socket.create_connection((address.hostname, address.port), 10) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 9000000\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = gateway.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(9)))
    assert error_of(chunked, 413)["code"] == "request_too_large"


def test_a_compressed_body_is_a_415_that_names_the_encoding(gateway):
    response = gateway.http.post("/tokenize", content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert "`gzip`" in error_of(response, 415)["message"]


def test_values_are_bounded_and_brackets_in_a_string_are_no_values(gateway):
    assert error_of(gateway.post(user=["\\", *[[]] * 250_000]))["code"] == "too_many_values"
    assert error_of(gateway.post(user=[0] * 2_000_000))["code"] == "too_many_values"
    assert gateway.post(user=["\\", '"[{,' * 300_000]).status_code == 200


@pytest.mark.parametrize(
    ("path", "param", "value"),
    [
        ("/v1/chat/completions", "messages", user("7" * 10**6)),
        ("/v1/responses", "input", "7" * 10**6),
        ("/v1/completions", "prompt", ["Hi", "7" * 10**6]),
        ("/v1/completions", "prompt", [7] * 300_000),
        ("/tokenize", "prompt", "7" * 10**6),
    ],
    ids=["chat", "responses", "prompts", "ids", "tokenize"],
)
def test_a_prompt_far_beyond_the_context_is_not_counted_to_its_end(gateway, engine, path, param, value):
    error = error_of(gateway.post(path, **{param: value}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert f"more than {2048 + 2**18} tokens" in error["message"] and not engine.requests


def test_a_history_too_long_to_count_is_still_trimmed(gateway):
    response = gateway.post(messages=user("7" * 10**6) + user("Hi"), trim_history=True)
    assert response.headers["x-gateway-notice"] == "history_trimmed"


def test_detokenize_takes_as_many_ids_as_tokenize_gives(gateway):
    ids = gateway.post("/tokenize", prompt="7" * (2048 + 2**18)).json()["tokens"]
    assert gateway.post("/detokenize", tokens=ids).json()["prompt"] == "7" * len(ids)
    assert error_of(gateway.post("/detokenize", tokens=[*ids, 7]))["param"] == "tokens"


@pytest.mark.parametrize(("asked", "sent"), [(0, 0), (1e-9, 0), (1e-4, 0.01), (0.02, 0.02)])
def test_a_temperature_that_would_overflow_is_raised(gateway, engine, asked, sent):
    gateway.chat(temperature=asked)
    assert engine.requests[-1]["temperature"] == sent


@pytest.mark.parametrize(
    ("path", "hint"), [("/chat", "/openapi.json"), ("/page", "/ui"), ("/v1/moderations", "/responses")]
)
def test_an_unknown_route_says_where_to_go(gateway, path, hint):
    error = error_of(gateway.http.post(path), 404)
    assert error["code"] == "unknown_url"
    assert hint in error["message"]
    assert "/ui" in gateway.http.get("/").text


def test_other_methods_get_openais_error_body(gateway):
    assert error_of(gateway.http.get("/v1/chat/completions"), 405)["code"] == "method_not_allowed"
    assert error_of(gateway.http.post("/v1/models"), 405)["type"] == "invalid_request_error"


WORDS = [
    "function",
    "text",
    "object",
    "json_schema",
    "required",
    "auto",
    "user",
    "assistant",
    "tool",
    "<|im_end|>",
    "#",
]
KEYS = ["type", "name", "function", "text", "content", "role", "schema", "properties", "$ref", "$defs", "tools", "id"]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-3, 3) | st.text(max_size=5) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=6,
)
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "string"}}}
SHARED = {"model": "chat", "stream": False, "stream_options": {"include_usage": True}, "temperature": 1, "top_p": 1}
SHARED |= {"stop": ["x"], "seed": 1, "logit_bias": {"5": 1}, "top_k": 2, "metadata": {}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "a"}], "name": "n"},
        call_with('{"a": 1}') | {"content": None, "reasoning_content": "r"},
        {"role": "tool", "content": "b", "tool_call_id": "a"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
    "chat_template_kwargs": {"a": "b"},
    "continue_final_message": False,
}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("f")]}}
VALID = [
    ("/v1/chat/completions", SHARED | CHAT | schema_format(SCHEMA) | {"tool_choice": "auto", "trim_history": True}),
    ("/v1/chat/completions", SHARED | CHAT | {"tool_choice": ALLOWED, "n": 2, "logprobs": True, "max_tokens": 3}),
    ("/v1/completions", SHARED | {"prompt": ["a", [1, 2]], "logprobs": 1, "return_token_ids": True, "best_of": 1}),
    ("/tokenize", CHAT | {"model": "chat", "return_token_strs": True, "add_generation_prompt": True}),
    ("/detokenize", {"model": "chat", "tokens": [1, 2]}),
    (
        "/v1/responses",
        SHARED
        | {
            "instructions": "a",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "r"}]},
                {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "b"},
                {"type": "custom_tool_call", "call_id": "b", "namespace": "n", "name": "g", "input": "c"},
            ],
            "tools": [
                {"type": "function", "name": "f", "parameters": SCHEMA},
                {
                    "type": "namespace",
                    "name": "n",
                    "tools": [{"type": "custom", "name": "g", "format": {"type": "text"}}],
                },
            ],
            "tool_choice": {"type": "function", "name": "f"},
            "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
            "reasoning": {"effort": "medium"},
        },
    ),
]


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize(("path", "valid"), VALID)
def test_generated_requests_never_get_a_500(gateway, path, valid):
    assert gateway.http.post(path, json=valid).status_code == 200

    @settings(max_examples=250)
    @given(st.data())
    def mutated_requests(data):
        body = json.loads(json.dumps(valid))
        for _ in range(data.draw(st.integers(1, 3))):
            places = list(places_in(body)) or [(body, "model")]
            holder, key = places[data.draw(st.integers(0, len(places) - 1))]
            holder[key] = data.draw(anything)
        response = gateway.http.post(path, json=body)
        assert response.status_code in (200, 400, 404) and "internal_error" not in response.text, response.text

    mutated_requests()
