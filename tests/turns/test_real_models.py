"""On real weights, a greedy reply is the same wherever it is cut, and a tool loop extends itself."""

import json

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
