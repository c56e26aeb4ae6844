"""What agents put in a conversation, through each protocol that can carry it."""

import base64
import json

import pytest

from tests.support.process import user
from tests.support.replies import error_of, notices_of

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HEADER = "x-anthropic-billing-header: cc_version=2.1; cch=%s;"
PDF = "data:application/pdf;base64,JVBERg=="
NOTES = "data:text/plain;base64," + base64.b64encode("Plums are süß.".encode()).decode()
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
WEIGH = {"name": "weigh", "description": "Weighs a plum.", "input_schema": {"type": "object"}, "defer_loading": True}
REFERENCE = {"type": "tool_reference", "tool_name": "weigh"}


def text(words):
    return {"type": "text", "text": words}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def send(gateway, path, messages, **fields):
    body = {"input": messages} if path == RESPONSES else {"messages": messages, "max_tokens": 99}
    return gateway.post(path, **body, **fields)


def with_result(path, content, **fields):
    """A question, a call and its result."""
    function = {"name": "search", "arguments": "{}"}
    if path == CHAT:
        turn = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
        return [*user("Hi"), turn, {"role": "tool", "tool_call_id": "a", "content": content}]
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "a", "output": content}
        return [*user("Hi"), {"type": "function_call", "call_id": "a", **function}, result]
    turn = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
    return [*user("Hi"), turn, *user([{"type": "tool_result", "tool_use_id": "a", "content": content, **fields}])]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("system", "left"),
    [
        ([text(HEADER % "a1"), text("Be brief.")], "Be brief."),
        ([text("Be brief."), text(HEADER % "a1")], "Be brief."),
        (HEADER % "b2" + "\nBe brief.", "Be brief."),
        (HEADER % "c3", None),
    ],
)
def test_the_billing_header_is_left_out(gateway, engine, path, system, left):
    response = send(gateway, path, [{"role": "system", "content": system}, *user("Hi")])
    assert notices_of(response) == "billing_header_dropped"
    assert not notices_of(send(gateway, path, [{"role": "system", "content": left}] * bool(left) + user("Hi")))
    assert engine.requests[0]["prompt"] == engine.requests[1]["prompt"]


@pytest.mark.parametrize(("path", "field"), [(MESSAGES, "system"), (RESPONSES, "instructions")])
def test_the_billing_header_is_left_out_of_instructions_but_not_of_a_users_text(gateway, engine, path, field):
    send(gateway, path, user(HEADER % "quoted"), **{field: HEADER % "nonce" + "\n\nBe brief."})
    assert f"system\nBe brief.<|im_end|>\n<|im_start|>user\n{HEADER % 'quoted'}" in engine.last_prompt


@pytest.mark.parametrize("failed", [{"is_error": True}, {"status": "failed"}])
def test_the_model_sees_that_a_tool_failed(gateway, engine, failed):
    send(gateway, MESSAGES, with_result(MESSAGES, "3", is_error=False))
    assert "failed" not in engine.last_prompt
    assert "parameter_ignored" not in notices_of(send(gateway, MESSAGES, with_result(MESSAGES, "3", **failed)))
    assert "The tool call failed.\n3" in engine.last_prompt


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "file", "file": {"file_data": PDF, "filename": "a.pdf"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
        (RESPONSES, {"type": "input_file", "file_data": PDF}),
        (RESPONSES, {"type": "input_file", "file_data": "data:text/plain;base64,/w=="}),
        (RESPONSES, {"type": "input_image", "file_id": "file_1"}),
        (MESSAGES, {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JQ=="}}),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file_1"}}),
        (MESSAGES, {"type": "browser_state", "tabs": []}),
        (MESSAGES, REFERENCE),
    ],
)
def test_what_the_model_cannot_read_is_a_note_in_a_result_and_refused_from_a_user(gateway, engine, path, part):
    assert "content_dropped" in notices_of(
        send(gateway, path, with_result(path, [text("Before"), part, text("After")]))
    )
    assert "Before\n[This result had a part of the type " in engine.last_prompt
    assert "It is left out.]\nAfter" in engine.last_prompt
    assert "[0].content[0]" in error_of(send(gateway, path, user([part])))["message"]


@pytest.mark.parametrize(
    ("path", "part", "shown"),
    [
        (CHAT, {"type": "file", "file": {"file_data": NOTES, "filename": "a.txt"}}, "File: a.txt\nPlums are süß."),
        (RESPONSES, {"type": "input_file", "file_data": NOTES}, "Plums are süß."),
        (
            MESSAGES,
            {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "Ripe."}},
            "Title: A\nContext: B\nRipe.",
        ),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}}, "A\nB"),
        (
            MESSAGES,
            {"type": "search_result", "title": "A", "source": "b.md", "content": [text("Ripe.")]},
            "Title: A\nSource: b.md\nRipe.",
        ),
    ],
)
def test_a_block_that_is_only_text_is_served(gateway, engine, path, part, shown):
    for history in (user, lambda content: with_result(path, content)):
        assert notices_of(send(gateway, path, history([part]))) == notices_of(send(gateway, path, history(shown)))
        assert engine.requests[-2]["prompt"] == engine.requests[-1]["prompt"]


def test_the_summary_of_a_compaction_is_the_assistants_text(gateway, engine):
    turn = {"role": "assistant", "content": [{"type": "compaction", "content": "Of plums."}, text("So.")]}
    assert not notices_of(send(gateway, MESSAGES, [*user("Hi"), turn, *user("Go on")]))
    assert "assistant\nOf plums.\nSo." in engine.last_prompt


def test_a_deferred_tool_is_shown_where_it_is_found_and_can_then_be_called(gateway, engine):
    engine.say(call("search"))
    tools = [SEARCH, WEIGH]
    content, first = send(gateway, MESSAGES, user("Weigh it"), tools=tools).json()["content"], engine.last_prompt
    assert "Weighs a plum." not in first

    engine.say(call("weigh"))
    result = {"type": "tool_result", "tool_use_id": content[0]["id"], "content": [REFERENCE, REFERENCE]}
    history = [*user("Weigh it"), {"role": "assistant", "content": content}, *user([result])]
    response = send(gateway, MESSAGES, history, tools=tools)
    assert engine.last_prompt.startswith(first) and engine.last_prompt.count("Weighs a plum.") == 2
    assert (response.json()["content"][0]["name"], notices_of(response)) == ("weigh", "")

    engine.say('{"name": "weigh"}')
    forced = send(gateway, MESSAGES, history, tools=tools, tool_choice={"type": "tool", "name": "weigh"})
    assert forced.json()["content"][0]["name"] == "weigh" and engine.last_prompt.startswith(first)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEIGH]},
        {"tools": [SEARCH, WEIGH, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}]},
        {"tools": [SEARCH, WEIGH], "tool_choice": {"type": "tool", "name": "weigh"}},
    ],
)
def test_a_deferred_tool_is_shown_at_once_if_no_search_can_load_it(gateway, engine, fields):
    engine.say('{"name": "weigh"}')
    assert send(gateway, MESSAGES, user("Hi"), **fields).status_code == 200
    assert "Weighs a plum." in engine.last_prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_search_loads_a_tool_through_responses(gateway, engine, stream):
    def output(**request):
        request |= {"model": "chat", "tools": [{"type": "tool_search", "execution": "client", "description": "Finds."}]}
        if not stream:
            return gateway.client.responses.create(**request)
        with gateway.client.responses.stream(**request) as events:
            return events.get_final_response()

    engine.say(call("tool_search", query="scales"))
    searched, first = output(input="Weigh it"), engine.last_prompt
    (search,) = searched.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "scales"})

    engine.say(call("box__weigh"))
    weigh = {"type": "function", "name": "weigh", "description": "Weighs a plum.", "defer_loading": True}
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client"}
    found["tools"] = [{"type": "namespace", "name": "box", "tools": [weigh]}]
    (called,) = output(input=[found], previous_response_id=searched.id).output
    assert (called.type, called.namespace, called.name) == ("function_call", "box", "weigh")
    assert engine.last_prompt.startswith(first + call("tool_search", query="scales"))
    assert "Weighs a plum." in engine.last_prompt and "defer_loading" not in engine.last_prompt
    assert not notices_of(
        gateway.post(
            RESPONSES, input=[found], previous_response_id=searched.id, tools=[{"type": "function", "name": "other"}]
        )
    )
