import openai
import pydantic
import pytest

from tests.support.process import stream_events
from tests.support.replies import error_of, tool

PATH = "/v1/responses"
WEATHER = {"type": "function", **tool("weather", city={"type": "string"})["function"]}
CALLS = 'Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    "extra", [{}, {"max_output_tokens": 12}, {"tools": [WEATHER]}, {"top_logprobs": 1, "metadata": {"a": "b"}}]
)
def test_events_are_numbered_in_order(gateway, engine, extra):
    engine.say(CALLS)
    events = stream_events(gateway.post(PATH, input="Hi", stream=True, **extra))
    assert events[0]["type"] == "response.created"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_text_with_instructions(gateway, engine):
    response = gateway.client.responses.create(model="chat", input="Hi", instructions="Be brief.")
    assert (response.output_text, response.status, response.usage.output_tokens) == ("Hello.", "completed", 3)
    assert engine.last_prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<")


def test_a_cut_is_incomplete_and_explained(gateway, engine):
    engine.say(" tide", ends=False)
    request = {"model": "chat", "input": "Describe tides.", "max_output_tokens": 16}
    *_, last = gateway.client.responses.create(**request, stream=True)
    assert last.type == "response.incomplete"
    for response in (last.response, gateway.client.responses.create(**request)):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.incomplete_details.truncation == {"cause": "request_limit", "cut": "text", "limit": 16}


def test_a_call_is_streamed_and_can_be_answered(gateway, engine):
    engine.say(CALLS)
    with gateway.client.responses.stream(model="chat", input="Weather?", tools=[WEATHER]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        message, call = stream.get_final_response().output
    assert (message.content[0].text, call.name) == ("Looking.", "weather")
    assert call.arguments == "".join(deltas) == '{"city": "Oslo"}'
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    history = [{"role": "user", "content": "Weather?"}, message, call, result]
    gateway.client.responses.create(model="chat", input=history, tools=[WEATHER])
    assert f"assistant\n{CALLS}<|im_end|>\n<|im_start|>user\n<tool_response>\nRain\n" in engine.last_prompt


def test_structured_output(gateway, engine):
    class City(pydantic.BaseModel):
        name: str

    engine.say('{"name": "Oslo"}')
    assert gateway.client.responses.parse(model="chat", input="A city", text_format=City).output_parsed.name == "Oslo"
    assert '"required":["name"]' in engine.requests[-1]["structured_outputs"]["structural_tag"]


def test_input_tokens_counts_the_prompt_that_the_engine_gets(gateway, engine):
    responses = gateway.client.responses
    first = responses.create(model="chat", input="Hi")
    tools = [{"type": "function", "name": "look", "parameters": {"type": "object"}}]
    request = {"model": "chat", "input": "Go on", "instructions": "Be brief.", "tools": tools}
    count = responses.input_tokens.count(**request, previous_response_id=first.id)
    assert (count.object, len(engine.requests)) == ("response.input_tokens", 1)
    responses.create(**request, previous_response_id=first.id)
    assert count.input_tokens == len(engine.requests[-1]["prompt"])


def test_compact_says_that_it_is_not_served(gateway):
    with pytest.raises(openai.BadRequestError, match="compact is not served"):
        gateway.client.responses.compact(model="chat", input="Hi")


def test_a_failure_in_the_stream_raises_in_the_sdk(gateway, engine):
    engine.say('{"a": 1}', fault="error", fault_after=2)
    request = {"input": "Hi", "text": {"format": {"type": "json_object"}}, "stream": True}
    with pytest.raises(openai.APIError, match="cannot be resumed"):
        list(gateway.client.responses.create(model="chat", **request))
    *_, error, failed = stream_events(gateway.post(PATH, **request))
    assert error["code"] == "backend_failed"
    assert failed["response"]["status"] == "failed"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(gateway, body, param):
    assert error_of(gateway.post(PATH, **{"input": "Hi"} | body))["param"] == param
