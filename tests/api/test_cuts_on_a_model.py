"""The cuts that SmolLM2 can show on real engines, on each protocol, each followed by its remedy."""

import json
from contextlib import ExitStack

import pytest

from tests.api.protocols import PROTOCOLS, WITH_TOOLS, ask
from tests.support import engines
from tests.support.process import Gateway, one_model, user
from tests.support.replies import in_both_modes, notices_of, tool

pytestmark = pytest.mark.full
QUESTION = "What is the capital of France? Answer in JSON."
CITY = {"type": "string"}
FUNCTIONS = [tool(name, city={"type": "string", "enum": ["Paris"]})["function"] for name in ("visit", "leave")]
both_ways = pytest.mark.parametrize("stream", [False, True])
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def with_city(**city):
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return schema | {"additionalProperties": False}


@pytest.fixture(scope="module", params=["transformers", "vllm-http"])
def real(request, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("real"), {"type": request.param}
    with ExitStack() as stack:
        if request.param == "vllm-http":
            backend = stack.enter_context(engines.vllm_server(folder)).wait().backend()
        limits = {"extract": 3, "raised": 100}
        aliases = [{"name": name, "to": "chat", "defaults": {"max_tokens": most}} for name, most in limits.items()]
        yield stack.enter_context(Gateway(folder, one_model(backend) | {"aliases": aliases}, env=engines.ONE_THREAD))


@both_ways
@each_protocol
def test_a_bound_or_a_stop_cuts_json_and_without_them_it_is_whole(real, protocol, stream):
    bounded = ask(real, protocol, stream, QUESTION, schema=with_city(type="array", items=CITY, maxItems=1))
    assert (bounded.notices, bounded.cut) == ({"schema_bound_reached"}, None)
    stopped = ask(real, protocol, stream, QUESTION, schema=with_city(**CITY), stop=[":"])
    assert (stopped.notices, stopped.cut) == (set(), ("stop_string", "json"))
    whole = ask(real, protocol, stream, QUESTION, schema=with_city(type="array", items=CITY, maxItems=9))
    assert (whole.notices, whole.cut) == (set(), None)


@both_ways
def test_a_string_is_cut_at_its_bound_or_else_breaks_it(real, stream):
    is_enforced = real.replicas()[0]["type"] != "vllm-http"
    notices = ask(real, "chat", stream, QUESTION, schema=with_city(**CITY, maxLength=3)).notices
    assert notices == ({"schema_bound_reached"} if is_enforced else {"schema_relaxed", "schema_broken"})
    assert ask(real, "chat", stream, QUESTION, schema=with_city(**CITY, maxLength=300)).notices <= {"schema_relaxed"}


@both_ways
@each_protocol
def test_json_that_only_the_prompt_asks_for(real, protocol, stream):
    question = 'Repeat this JSON exactly: {"city": "Paris", "country": "France", "river": "Seine"}'
    assert ask(real, protocol, stream, question, limit=16).cut == ("request_limit", "json")


@both_ways
@pytest.mark.parametrize("protocol", [each for each in PROTOCOLS if each != "messages"])  # which must have a limit
def test_an_aliases_limit(real, protocol, stream):
    cut = ask(real, protocol, stream, engines.FRANCE, model="extract", limit=None).truncation
    assert (cut["cause"], cut["setting"]) == ("configured_limit", "aliases.extract.defaults.max_tokens")
    assert ask(real, protocol, stream, engines.FRANCE, model="raised", limit=None).cut is None


@both_ways
@pytest.mark.parametrize("protocol", WITH_TOOLS)
def test_a_call_that_is_cut_before_its_name(real, protocol, stream):
    reply = ask(real, protocol, stream, "Visit Paris.", functions=FUNCTIONS, limit=2)
    assert reply.cut == ("request_limit", "tool_call")
    assert reply.truncation["unfinished_text"].startswith("{")


def test_a_call_that_is_cut_in_its_arguments_is_no_invalid_call_and_more_room_mends_it(real):
    body = {"messages": user("Visit Paris."), "temperature": 0, "parallel_tool_calls": False, "tool_choice": "required"}
    body["tools"] = [{"type": "function", "function": FUNCTIONS[0]}]
    real.post(**body, max_tokens=1)  # so that both modes find as much of the prompt cached
    cut, whole = in_both_modes(real, **body, max_tokens=3), in_both_modes(real, **body, stop=[":"])
    assert (cut["finish"], cut["truncation"]["cut"], whole["finish"]) == ("length", "tool_call", "tool_calls")
    assert json.loads(whole["calls"][0][1]) == {"city": "Paris"}
    assert whole["calls"][0][1].startswith(cut["calls"][0][1])
    assert real.metric("gateway_invalid_calls_total") == 0


@pytest.mark.parametrize(
    "constraint",
    [{"guided_regex": r"\d\d-\d\d"}, {"guided_choice": ["a-b", "c-d"]}, {"guided_grammar": 'root ::= [ab] "-" [cd]'}],
)
def test_a_stop_inside_a_text_constraint(real, constraint):
    assert in_both_modes(real, **constraint, temperature=0, stop=["-"])["truncation"]["cause"] == "stop_string"
    assert notices_of(whole := real.post(**constraint, temperature=0)) == ""
    assert "truncation" not in whole.json()["choices"][0]


def test_a_loop_is_named_and_stop_loops_ends_it(real):
    body = engines.endless()
    body |= body.pop("extra_body")
    assert real.post(**body, max_tokens=40).json()["choices"][0]["truncation"]["looping"]
    stopped = real.post(**body, max_tokens=400, stop_loops=True).json()["choices"][0]["truncation"]
    assert (stopped["cause"], stopped["limit"] < 400) == ("loop", True)
