"""On real weights, a greedy reply is the same wherever it is cut, and a tool loop extends itself."""

import json

import anthropic
import pytest

from tests.support.needs import GRANITE, SMOLLM2
from tests.support.process import Gateway, one_model, user
from tests.support.replies import tool
from tests.support.vision import SMOLVLM
from tests.turns.talk import Talk

pytestmark = pytest.mark.full
EMAIL = "Write a short email to my boss asking for a day off."
LENGTH = 14


def _serving(model, folder):
    return Gateway(folder, one_model({"type": "transformers"}, model=model))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with _serving(GRANITE, tmp_path_factory.mktemp("granite")) as gateway:
        yield gateway


def _assert_same_wherever_cut(gateway, question):
    whole = Talk(gateway, question, temperature=0)
    uncut = whole.ask(max_tokens=LENGTH)
    assert len(whole.ids) > 5
    for cut in range(1, len(whole.ids)):
        talk = Talk(gateway, question, temperature=0)
        talk.ask(max_tokens=cut)
        talk.go_on(max_tokens=LENGTH - cut)
        assert (talk.messages[-1], talk.seen) == (uncut, whole.seen), cut


@pytest.mark.parametrize("model", [SMOLLM2, SMOLVLM])
def test_a_cut_reply_continues_as_the_uncut_one(model, tmp_path):
    with _serving(model, tmp_path) as gateway:
        _assert_same_wherever_cut(gateway, EMAIL)


def test_granites_cut_reply_continues_as_the_uncut_one(granite):
    _assert_same_wherever_cut(granite, EMAIL)


def test_granites_tool_loop_extends_itself(granite):
    tools = [tool("get_weather", city={"type": "string"})]
    talk = Talk(granite, "What is the weather in São Paulo?", temperature=0, tools=tools, max_tokens=60)
    called = []
    for question in ("And in Zürich?", None):
        called += [json.loads(call["function"]["arguments"])["city"] for call in talk.ask()["tool_calls"]]
        assert talk.extends
        assert "21" in talk.answer('{"celsius": 21}').ask()["content"]
        assert talk.extends
        talk.messages += user(question)
    assert (len(called), talk.turns) == (2, "3/3")


QUESTION = "What is the weather in Oslo, in Rome and in Lima?"
CELSIUS = {"Oslo": 3, "Rome": 27, "Lima": 19}
WEATHER = tool("get_weather", city={"type": "string"})["function"]


def _chat_step(gateway, history, look_up):
    tools = [{"type": "function", "function": WEATHER}]
    options = {"tools": tools, "parallel_tool_calls": False, "temperature": 0, "max_tokens": 100}
    message = gateway.chat(messages=history, **options).choices[0].message
    history.append(message)
    for call in message.tool_calls or ():
        history.append({"role": "tool", "tool_call_id": call.id, "content": look_up(call.function.arguments)})
    return None if message.tool_calls else message.content


def _responses_step(gateway, history, look_up):
    options = {"tools": [{"type": "function", **WEATHER}], "temperature": 0, "max_output_tokens": 100, "store": False}
    response = gateway.client.responses.create(model="chat", input=history, parallel_tool_calls=False, **options)
    history += response.output
    for call in (calls := [item for item in response.output if item.type == "function_call"]):
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": look_up(call.arguments)})
    return None if calls else response.output_text


def _messages_step(gateway, history, look_up):
    tools = [{"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]
    with anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0) as client:
        options = {"tools": tools, "max_tokens": 100, "extra_body": {"temperature": 0}}
        options["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        content = client.messages.create(model="chat", messages=history, **options).content
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": look_up(json.dumps(block.input))}
        for block in content
        if block.type == "tool_use"
    ]
    history += [{"role": "assistant", "content": content}, *user(results)]
    return None if results else content[0].text


def test_granite_completes_a_loop_of_calls_through_each_protocol(granite):
    def loop(step):
        history, asked = user(QUESTION), []

        def look_up(arguments):
            asked.append(json.loads(arguments)["city"])
            return json.dumps({"celsius": CELSIUS[asked[-1]]})

        answer = next(filter(None, (step(granite, history, look_up) for _ in range(5))))
        assert asked == list(CELSIUS)
        return answer

    (answer,) = {loop(step) for step in (_chat_step, _responses_step, _messages_step)}
    assert all(str(degrees) in answer for degrees in CELSIUS.values())
