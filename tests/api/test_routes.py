"""What follows from the one route table, and from the one way to make a prompt."""

import json
import re

import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import run_command, user
from tests.support.replies import error_of, tool

TOOLS = [tool("weather", city={"type": "string"}), tool("tick")]
CHATS = {
    "hidden tools": {"tools": TOOLS, "tool_choice": "none"},
    "allowed tools": {
        "tools": TOOLS,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}},
    },
    "sampling": {"temperature": 0.2, "max_tokens": 9, "user": "u", "response_format": {"type": "json_object"}},
    "trimmed": {
        "trim_history": True,
        "messages": [*user("7" * 9000), {"role": "assistant", "content": "7"}, *user("a")],
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_tokenize_gives_the_ids_that_the_engine_gets(gateway, engine, name):
    body = {"messages": user("Weather?")} | CHATS[name]
    assert gateway.post(**body).status_code == 200
    assert gateway.post("/tokenize", **body).json()["tokens"] == engine.requests[-1]["prompt"]


def test_the_command_counts_the_tokens_that_the_engine_gets(gateway, engine, tmp_path):
    body = {"model": "chat", "messages": user("Weather?")} | CHATS["hidden tools"]
    (tmp_path / "chat.json").write_text(json.dumps(body))
    gateway.post(**body)
    shown = run_command("tokens", "--model", SMOLLM2, "--messages", tmp_path / "chat.json").stdout
    assert f"\n{len(engine.requests[-1]['prompt'])} tokens" in shown


def test_openapi_lists_routes_that_answer_and_the_hint_names_them(gateway):
    document = gateway.http.get("/openapi.json").json()
    assert {"/v1/chat/completions", "/v1/models/{name}", "/tokenize", "/healthz"} <= document["paths"].keys()
    hint = error_of(gateway.http.get("/v1/nothing"), 404)["message"]
    for path, operations in document["paths"].items():
        if "{" not in path:
            assert all(gateway.http.request(method, path).status_code in (200, 400, 422) for method in operations), path
            assert not path.startswith("/v1/") or path.removeprefix("/v1") in hint
    for reference in re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)):
        assert reference in document["components"]["schemas"]


def test_a_base_url_without_v1_serves_the_same(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    assert all(paths[path].keys() == paths[path[3:]].keys() for path in paths if path.startswith("/v1/"))
    client = gateway.client.with_options(base_url=gateway.url)
    assert client.chat.completions.create(model="chat", messages=user("Hi")).choices[0].message.content == "Hello."
    assert client.responses.retrieve(client.responses.create(model="chat", input="Hi").id).output_text == "Hello."
    assert client.models.retrieve("capped/é").id == "capped/é"
    assert gateway.http.get("/key").json()["name"] is None
