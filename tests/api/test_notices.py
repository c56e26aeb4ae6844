"""Which requests of real SDKs get `parameter_ignored`. test_fields.py searches for the fields that lack it."""

import json
import re

import anthropic
import openai
import pytest
from huggingface_hub import InferenceClient
from pydantic import BaseModel

from gateway.api.http.no_effect import NO_EFFECT
from tests.support.needs import ROOT
from tests.support.process import one_model, user

CALL = 'Let me see.\n<tool_call>\n{"name": "Look", "arguments": {"at": "plum"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"fruit": {"enum": ["plum"]}}, "required": ["fruit"]}


class Look(BaseModel):
    at: str


def notices_of(response):
    assert response.status_code == 200
    return response.headers.get("x-gateway-notice")


def test_the_docs_show_the_list_of_fields_with_no_effect():
    section = (ROOT / "docs/api.md").read_text().partition("## Fields with no effect")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.*) \| (`.*`) \| (.*) \|$", section, re.MULTILINE)
    shown = [(tuple(apis.split(", ")), re.sub("[`,]", "", fields), reason) for apis, fields, reason in rows]
    assert shown == list(NO_EFFECT)


@pytest.mark.parametrize("as_sent_back", [lambda each: each, lambda each: each.model_dump()], ids=["object", "dump"])
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
class TestAnOrdinaryToolLoopHasNoNotice:
    def test_chat(self, gateway, engine, as_sent_back):
        engine.say(CALL)
        chat, request = (
            gateway.client.chat.completions,
            {"model": "chat", "tools": [openai.pydantic_function_tool(Look)]},
        )
        with chat.stream(messages=user("Hi"), **request) as stream:
            streamed = stream.get_final_completion()
        for reply in (
            chat.create(messages=user("Hi"), **request),
            chat.parse(messages=user("Hi"), **request),
            streamed,
        ):
            message = reply.choices[0].message
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Ripe."}
            messages = [*user("Hi"), as_sent_back(message), result]
            assert notices_of(chat.with_raw_response.create(messages=messages, **request)) is None

    def test_responses(self, gateway, engine, as_sent_back):
        engine.say(CALL)
        responses, request = gateway.client.responses, {"model": "chat", "input": "Hi"}
        with responses.stream(tools=[openai.pydantic_function_tool(Look)], **request) as stream:
            streamed = stream.get_final_response()
        request["tools"] = list(map(as_sent_back, streamed.tools))
        for reply in (responses.create(**request), streamed):
            result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "Ripe."}
            items = [*user("Hi"), *map(as_sent_back, reply.output), result]
            assert notices_of(responses.with_raw_response.create(**request | {"input": items})) is None

    def test_messages(self, gateway, engine, as_sent_back):
        engine.say(CALL)
        client = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0).messages
        tools = [{"name": "Look", "input_schema": Look.model_json_schema(), "cache_control": {"type": "ephemeral"}}]
        request = {"model": "chat", "max_tokens": 99, "tools": tools}
        with client.stream(messages=user("Hi"), **request) as stream:
            streamed = stream.get_final_message()
        for reply in (client.create(messages=user("Hi"), **request), streamed):
            result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Ripe.", "is_error": False}
            turn = {"role": "assistant", "content": list(map(as_sent_back, reply.content))}
            messages = [*user("Hi"), turn, *user([result])]
            assert notices_of(client.with_raw_response.create(messages=messages, **request)) is None


@pytest.mark.parametrize(
    ("thinking", "effort", "is_ignored"),
    [("adaptive", "none", True), ("disabled", "high", True), ("disabled", "none", False), ("adaptive", "high", False)],
)
def test_thinking_and_an_effort_that_contradict_have_a_notice(gateway, thinking, effort, is_ignored):
    fields = {"thinking": {"type": thinking}, "output_config": {"effort": effort}}
    notices = notices_of(gateway.post("/v1/messages", messages=user("Hi"), max_tokens=9, **fields))
    assert ("parameter_ignored" in (notices or "")) == is_ignored


def test_the_schema_of_hugging_faces_client_is_enforced(gateway, engine):
    engine.say('{"fruit": "plum"}')
    client = InferenceClient(gateway.url, token="none")
    format_ = {"type": "json_schema", "json_schema": {"name": "Fruit", "schema": SCHEMA}}
    reply = client.chat_completion(user("Hi"), model="chat", response_format=format_)
    assert reply.choices[0].message.content == '{"fruit": "plum"}'
    assert "plum" in json.dumps(engine.requests[-1]["structured_outputs"])


def test_only_a_requests_own_unread_template_variable_has_a_notice(start_engine, start_gateway, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ mood }}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    settings = {"chat_template": str(template), "defaults": {"chat_template_kwargs": {"unread": 1}}}
    gateway = start_gateway(one_model(start_engine().backend(), **settings))
    assert notices_of(gateway.post(chat_template_kwargs={"mood": "Calm. "})) is None
    assert notices_of(gateway.post(chat_template_kwargs={"unread": 1})) == "parameter_ignored"
