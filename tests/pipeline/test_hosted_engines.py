"""Real `llama-server` and `vllm serve`, standing for a hosted model."""

import json

import openai
import pytest

from tests.support.engines import FRANCE, PARIS, llama_server, process_tree, text_of, vllm_server
from tests.support.needs import ROOT
from tests.support.process import Gateway, user

pytestmark = pytest.mark.full
# SmolLM2's own has no tools, and llama.cpp's Jinja cannot map a filter.
TEMPLATE = (ROOT / "tests/support/templates/qwen2.5.jinja").read_text().replace("map('tojson') | join('\\n')", "tojson")
RESPONSE_ID = "7639"  # the token `response`
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": CITY}}]
SERVERS = {
    "llama-server": lambda folder: llama_server(folder, "smollm2.gguf", "--jinja", "--chat-template", TEMPLATE),
    "vllm-serve": lambda folder: vllm_server(
        folder,
        *("--served-model-name", "theirs", "--chat-template", TEMPLATE),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
    ),
}


@pytest.fixture(scope="module", params=SERVERS)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with SERVERS[request.param](folder) as server:
        model = {"name": "chat", "upstream": {"url": f"{server.url}/v1", "model": "theirs"}}
        with Gateway(folder, {"models": [model | {"defaults": {"temperature": 0}}]}) as gateway:
            yield gateway, server.wait()


def test_a_chat_streamed_and_not(pair):
    gateway, _ = pair
    reply = gateway.chat(FRANCE, logprobs=True, top_logprobs=2, max_tokens=7)
    chunks = list(gateway.chat(FRANCE, stream=True, stream_options={"include_usage": True}, max_tokens=7))
    assert reply.choices[0].message.content == text_of(chunks) and text_of(chunks).startswith(PARIS)
    assert "".join(token.token for token in reply.choices[0].logprobs.content).startswith(PARIS)
    assert reply.notices == chunks[-1].notices == ["unverified"]
    assert reply.usage.total_tokens == chunks[-1].usage.total_tokens > 15


def test_a_call_and_its_result(pair):
    gateway, server = pair
    forced = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    if server.kind == "llamacpp":  # it lets text come before the call, and the model would write <tool_response>
        forced = {"tool_choice": "required", "logit_bias": {RESPONSE_ID: -100}}
    # So small a model calls a tool only after an example.
    example = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    turn = [*user("Call weather for Paris."), {"role": "assistant", "content": None, "tool_calls": [example]}]
    messages = [*turn, {"role": "tool", "tool_call_id": "a", "content": "Rain"}] * 2 + turn[:1]
    asked = {"model": "chat", "messages": messages, "tools": TOOLS, "max_tokens": 40}
    with gateway.client.chat.completions.stream(**asked, **forced, parallel_tool_calls=False) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert gateway.chat(**asked | {"messages": [*asked["messages"], choice.message, result], "max_tokens": 4}).choices


def test_a_cut_is_explained(pair):
    gateway, _ = pair
    schema = {"type": "json_schema", "json_schema": {"name": "City", "schema": CITY}}
    choice = gateway.chat(FRANCE, max_tokens=3, response_format=schema).choices[0]
    assert choice.truncation == {"cause": "request_limit", "cut": "json", "limit": 3}


def test_a_completion_is_not_cut_by_the_hosts_default_of_16(pair):
    reply = pair[0].client.completions.create(model="chat", prompt="1, 2, 3, 4,", stop=" 12,")
    assert reply.choices[0].finish_reason == "stop" and reply.usage.completion_tokens > 16


def test_a_limit_beyond_the_hosts_context_is_served(pair):
    assert pair[0].chat(FRANCE, max_tokens=10**6, stop=" of").choices[0].message.content == "The capital"


def test_a_refusal(pair):
    with pytest.raises(openai.BadRequestError) as refusal:
        pair[0].chat("word " * 3000)
    assert refusal.value.code == "context_length_exceeded"


def test_a_host_that_dies_in_mid_stream_gives_an_error(pair):
    gateway, server = pair
    stream = gateway.client.completions.create(model="chat", prompt="1, 2, 3, 4,", max_tokens=800, stream=True)
    next(stream)
    for process in process_tree(server.process.pid):
        process.kill()
    with pytest.raises(openai.APIError, match="backend failed"):
        list(stream)
