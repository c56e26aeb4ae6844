"""The cuts that SmolLM2 can show on a real engine, each followed by its remedy."""

import json

import pytest

from tests.support.process import Gateway, one_model, user
from tests.support.replies import in_both_modes, notices_of

pytestmark = pytest.mark.full
ASK = {"messages": user("What is the capital of France? Answer in JSON."), "temperature": 0}


def with_city(**bounds):
    schema = {"type": "object", "properties": {"city": {"type": "string", **bounds}}, "required": ["city"]}
    schema["additionalProperties"] = False
    return ASK | {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    config = one_model({"type": "transformers"})
    config["aliases"] = [{"name": "extract", "to": "chat", "defaults": {"max_tokens": 3}}]
    with Gateway(tmp_path_factory.mktemp("real"), config) as gateway:
        yield gateway


@pytest.mark.parametrize("stream", [False, True])
def test_a_bound(real, stream):
    assert notices_of(real.post(**with_city(maxLength=3), stream=stream)) == "schema_bound_reached"
    assert notices_of(real.post(**with_city(maxLength=300), stream=stream)) == ""


def test_a_stop_string(real):
    reply = in_both_modes(real, **with_city(), stop=[":"])
    assert (reply["finish"], reply["truncation"]["cause"], reply["truncation"]["cut"]) == (
        "stop",
        "stop_string",
        "json",
    )
    assert json.loads(in_both_modes(real, **with_city())["text"])["city"]


def test_json_with_no_grammar(real):
    messages = [*ASK["messages"], {"role": "assistant", "content": '```json\n{"capital": "'}]
    reply = in_both_modes(real, messages=messages, continue_final_message=True, temperature=0, max_tokens=1)
    assert reply["truncation"]["cut"] == "json"


def test_an_aliases_limit(real):
    assert in_both_modes(real, **ASK, model="extract")["truncation"]["setting"] == "aliases.extract.defaults.max_tokens"
