"""The cuts that are easy to miss, on each protocol, and the remedies that docs/truncation.md gives for them."""

import sys
from dataclasses import replace

import pytest
import yaml

from tests.api.protocols import ask
from tests.support.openai_spec import conforms
from tests.support.process import Gateway, one_model, run_command, stream_events, user, wait_until
from tests.support.replies import in_both_modes, notices_of, tool
from tests.support.scripted import Script, ScriptedEngine
from tests.support.tgi_server import TgiServer

ITEMS = '{"items": [\n"plum", "pear", "fig", "lime"]}'
LOOK = tool("look", at={"type": "string", "maxLength": 4})
STRICT = {"type": "function", "function": LOOK["function"] | {"strict": True}}
CALL = '<tool_call>\n{"name": "look", "arguments": {\n"at": "plum"}}\n</tool_call>'
COUNTING = " ".join(map(str, range(20)))


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def log_line_of(gateway, response):
    id_ = response.headers["x-request-id"]
    return wait_until(lambda: [line for line in gateway.events("request") if line["id"] == id_])[0]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One model, since TGI's requests name none."""
    with ScriptedEngine() as engine, Gateway(tmp_path_factory.mktemp("alone"), one_model(engine.backend())) as gateway:
        yield gateway, engine


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("protocol", "stopped", "limited"),
    [
        ("chat", "stop", "length"),
        ("completions", "stop", "length"),
        ("responses", "incomplete", "incomplete"),
        ("messages", "stop_sequence", "max_tokens"),
        ("tgi", "stop_sequence", "length"),
    ],
)
def test_each_protocol_tells_that_json_is_unfinished(alone, protocol, stopped, limited, stream):
    gateway, engine = alone
    engine.say(ITEMS)
    reply = ask(gateway, protocol, stream, stop=["\n"])
    assert (reply.reason, *reply.cut) == (stopped, "stop_string", "json")
    reply = ask(gateway, protocol, stream, limit=16)
    assert (reply.reason, reply.truncation) == (limited, {"cause": "request_limit", "cut": "json", "limit": 16})
    assert ask(gateway, protocol, stream).truncation is None


def test_responses_blames_max_output_tokens_only_where_a_limit_cut(gateway, engine):
    engine.say(ITEMS)
    limited = gateway.post("/v1/responses", input="Hi", max_output_tokens=16).json()
    stopped = gateway.post("/v1/responses", input="Hi", stop=["\n"]).json()
    assert limited["incomplete_details"]["reason"] == "max_output_tokens"
    assert (stopped["status"], list(stopped["incomplete_details"])) == ("incomplete", ["truncation"])
    conforms(stopped, "Response")


@pytest.mark.parametrize(
    ("constraint", "said", "stop", "is_cut"),
    [
        ({"guided_regex": r"\d+-\d+"}, "555-0100", "-", True),
        ({"guided_regex": "[a-z\n]+"}, "plum\npear", "\n", False),
        ({"guided_choice": ["New York", "Rome"]}, "New York", " ", True),
        ({"guided_choice": ["New York", "New"]}, "New York", " ", True),
        ({"guided_choice": ["New York", "Rome"]}, "Rome", " ", False),
        ({"guided_grammar": 'root ::= "(" [a-z ]+ ")"'}, "(plum pear)", " ", True),
    ],
)
def test_a_stop_that_breaks_a_text_constraint_is_a_cut(gateway, engine, constraint, said, stop, is_cut):
    engine.say(said)
    reply = in_both_modes(gateway, **constraint, stop=[stop])
    cut = {"cause": "stop_string", "cut": "text", "limit": reply["usage"]["completion_tokens"]}
    assert (reply["text"], reply["truncation"]) == (said.partition(stop)[0], cut if is_cut else None)
    assert notices_of(gateway.post(**constraint, stop=[stop])) == ""
    assert in_both_modes(gateway, **constraint)["text"] == said


def test_the_models_own_end_token_cuts_nothing_though_the_request_names_it(gateway, engine):
    engine.say('{"items": [')
    body = under({"type": "object"}) | {"stop_token_ids": [engine.end_id]}
    assert in_both_modes(gateway, **body)["truncation"] is None
    assert notices_of(gateway.post(**body)) == "schema_broken"


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_are_left_out_if_the_engine_is_left_before_it_tells(gateway, engine, stream):
    def cached(**body):
        return log_line_of(gateway, gateway.post(stream=stream, **body))["cached_tokens"]

    engine.say(COUNTING, cached_tokens=16)
    assert (cached(), cached(stop=["3"])) == (16, None)
    engine.say(COUNTING, cached_tokens=0)
    assert cached() == 0


@pytest.mark.full
@pytest.mark.parametrize("cached", [None, 0])
def test_verify_names_the_flag_for_cached_tokens(start_engine, tmp_path, cached):
    engine = start_engine()
    script_for = engine._script_for
    engine._script_for = lambda *request: replace(script_for(*request), cached_tokens=cached)
    (tmp_path / "gateway.yaml").write_text(yaml.safe_dump(one_model(engine.backend())))
    result = run_command("verify", "--config", tmp_path / "gateway.yaml")
    assert (result.returncode, "--enable-prompt-tokens-details" in result.stdout) == (0, cached is None)


def test_a_stop_inside_a_schemas_json_is_counted_and_dropping_it_mends_the_reply(gateway, engine):
    engine.say(ITEMS)
    body, labels = under({"type": "object"}), {"cause": "stop_string", "cut": "json"}
    before = gateway.metric("gateway_truncations_total", **labels)
    reply = in_both_modes(gateway, **body, stop=["\n"])
    assert (reply["text"], reply["finish"]) == ('{"items": [', "stop")
    assert reply["truncation"] == labels | {"limit": reply["usage"]["completion_tokens"]}
    assert gateway.metric("gateway_truncations_total", **labels) == before + 2
    assert notices_of(gateway.post(**body, stop=["\n"])) == ""  # the engine's grammar is not to blame
    assert in_both_modes(gateway, **body)["text"] == ITEMS


@pytest.mark.parametrize("said", ['{"a": 1}\nThat is all.', "One line.\nAnother.", "[1] Smith, 1990\n[2] Jones"])
def test_a_stop_after_whole_json_or_in_prose_is_no_cut(gateway, engine, said):
    engine.say(said)
    assert in_both_modes(gateway, stop=["\n"])["truncation"] is None


def test_a_stop_string_leaves_a_call_whole_and_a_stop_token_that_breaks_one_says_so(gateway, engine):
    engine.say(CALL)
    whole = in_both_modes(gateway, tools=[LOOK], stop=["\n", "plum"])
    assert (whole["finish"], whole["calls"], whole["truncation"]) == (
        "tool_calls",
        [["look", '{\n"at": "plum"}']],
        None,
    )
    stop_token_ids = engine.encode("plum")[:1]
    for body in ({}, {"tool_choice": "required"}):
        engine.say('{"at": "plum"}' if body else CALL)
        reply = in_both_modes(gateway, tools=[LOOK], stop_token_ids=stop_token_ids, **body)
        cause, cut = reply["truncation"]["cause"], reply["truncation"]["cut"]
        assert (reply["finish"], cause, cut) == ("stop", "stop_token", "tool_call")


def test_json_that_the_request_began_is_json(gateway, engine):
    engine.say(' "plum", "pear", "fig"]}')
    messages = [*user("List them."), {"role": "assistant", "content": '{"items": ['}]
    assert (
        in_both_modes(gateway, messages=messages, continue_final_message=True, max_tokens=4)["truncation"]["cut"]
        == "json"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_value_at_its_bound_is_told_counted_and_logged_and_a_wider_bound_mends_it(gateway, engine, stream):
    def bounded(most):
        schema = {"type": "object", "properties": {"title": {"type": "array", "maxItems": most}}}
        return gateway.post(**under(schema), stream=stream)

    engine.say('{"title": ["Invoice", "from"]}')
    before = gateway.metric("gateway_notices_total", notice="schema_bound_reached")
    assert "schema_bound_reached" in notices_of(response := bounded(2))
    assert log_line_of(gateway, response)["fields_at_bound"] == ["$.title"]
    assert gateway.metric("gateway_notices_total", notice="schema_bound_reached") == before + 1
    assert "schema_bound_reached" not in notices_of(bounded(200))


def test_a_forced_calls_value_at_its_bound_is_told(gateway, engine):
    engine.say('{"at": ["plum"]}')
    look = tool("look", at={"type": "array", "maxItems": 1})
    assert "schema_bound_reached" in notices_of(gateway.post(tools=[look], tool_choice="required"))


def test_a_length_that_the_engine_was_not_given_has_cut_nothing(gateway, engine):
    engine.say('{"at": "plum"}')
    assert notices_of(gateway.post(**under(LOOK["function"]["parameters"]))) == "schema_relaxed"


@pytest.mark.parametrize("said", [CALL, '<tool_call>\n{"arguments": {"at": "plum"}, "name": "look"}\n</tool_call>'])
def test_a_call_that_is_cut_before_its_name_is_given_as_written_and_not_logged(gateway, engine, said):
    ids = engine.encode(said)
    engine.say(said)
    for limit in (8, 10, 12):
        reply = in_both_modes(gateway, tools=[LOOK], max_tokens=limit)
        assert (reply["text"], reply["calls"], reply["truncation"]["cut"]) == ("", [], "tool_call")
        assert reply["truncation"]["unfinished_text"] == engine.tokenizer.decode(ids[:limit])
    assert "unfinished_text" not in log_line_of(gateway, gateway.post(tools=[LOOK], max_tokens=8))["truncation"]
    assert in_both_modes(gateway, tools=[LOOK])["finish"] == "tool_calls"


def test_a_forced_call_that_is_cut_in_its_name_is_given_as_written(gateway, engine):
    engine.say('{"name": "look"}')
    reply = in_both_modes(gateway, tools=[LOOK, tool("tick")], tool_choice="required", max_tokens=4)
    assert (reply["calls"], reply["truncation"]["cut"]) == ([], "tool_call")
    assert reply["truncation"]["unfinished_text"] == engine.tokenizer.decode(engine.encode('{"name": "look"}')[:4])


def test_a_held_call_is_never_lost_wherever_it_is_cut(gateway, engine):
    said = '<tool_call>\n{"name": "look", "arguments": {"at": "greengage"}}'  # too long for its schema
    engine.say(said)
    length = len(engine.encode(said))
    for limit in range(length - 2, length + 1):
        reply = in_both_modes(gateway, tools=[STRICT], max_tokens=limit)
        assert reply["finish"] == "length"
        assert "green" in str(reply["calls"]) + reply["truncation"].get("unfinished_text", ""), limit


@pytest.mark.full
def test_reasoning_that_takes_the_whole_limit_is_mended_by_a_limit_of_its_own(start_engine, start_gateway):
    engine = start_engine()
    thought = f"<think>\n{COUNTING} {COUNTING[::-1]}"
    engine.script = lambda _: Script("Twenty." if "</think>" in engine.last_prompt else thought)
    config = one_model(engine.backend(), reasoning=True)
    config["aliases"] = [{"name": "mended", "to": "chat", "defaults": {"max_reasoning_tokens": 10}}]
    gateway = start_gateway(config)
    assert in_both_modes(gateway, max_tokens=40)["truncation"]["cut"] == "reasoning"
    reply = in_both_modes(gateway, model="mended", max_tokens=40)
    assert (reply["text"], reply["truncation"]) == ("Twenty.", None)
    stopped = in_both_modes(gateway, stop_token_ids=engine.encode("7"))["truncation"]
    assert (stopped["cause"], stopped["cut"]) == ("stop_token", "reasoning")
    assert gateway.metric("gateway_truncation_diagnoses_total", diagnosis="stop_token") == 2


@pytest.mark.full
def test_a_backends_limit_is_mended_by_asking_for_less_or_by_another_type_of_backend(start_engine, start_gateway):
    body = under({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]})
    long = '{"a":"' + " ".join(map(str, range(400))) + '"}'
    with TgiServer() as tgi:
        config = one_model(tgi.backend())
        config["models"] += one_model((engine := start_engine()).backend(), name="other")["models"]
        gateway = start_gateway(config)
        gateway.wait_for_states("ready", "ready")
        tgi.script = engine.script = Script(long)
        assert in_both_modes(gateway, **body)["truncation"] == {"cause": "backend_limit", "cut": "json", "limit": 1024}
        assert in_both_modes(gateway, **body, model="other")["text"] == long
        tgi.say('{"a":"0 1 2"}')
        assert in_both_modes(gateway, **body)["truncation"] is None


@pytest.mark.full
def test_the_memory_limit_names_no_setting_and_streaming_mends_it(start_engine, start_gateway):
    """With a smaller limit, since filling the real one takes 128 MiB of logprobs."""
    code = "import gateway.cli, gateway.pipeline.resolve as r; r.MAX_REQUEST_BYTES = 1500; gateway.cli.main()"
    (engine := start_engine()).say(COUNTING)
    gateway = start_gateway(one_model(engine.backend()), command=[sys.executable, "-c", code])
    assert ask(gateway, "chat", False).truncation == {"cause": "configured_limit", "cut": "text", "limit": 10}
    streamed = ask(gateway, "chat", True)
    assert (streamed.reason, streamed.truncation) == ("stop", None)


def test_a_full_context_is_mended_by_trimming(gateway, engine):
    engine.say(COUNTING)
    messages = [*user(" word" * 1990), {"role": "assistant", "content": "Yes."}, *user("Count.")]
    assert in_both_modes(gateway, messages=messages)["truncation"]["cause"] == "context_window"
    assert in_both_modes(gateway, messages=messages, trim_history=True)["text"] == COUNTING


def _limited(engine, **limits):
    limits = {"alias": 90, "default": 90, "most": 90, "context": 2000, "minute": 10**6} | limits
    settings = {"max_output_tokens": limits["most"], "context_length": limits["context"]}
    config = one_model(engine.backend(), defaults={"max_tokens": limits["default"]}, **settings)
    config["aliases"] = [{"name": "extract", "to": "chat", "defaults": {"max_tokens": limits["alias"]}}]
    return config | {"keys": [{"name": "jobs", "key": "k" * 32, "tokens_per_minute": limits["minute"]}]}


@pytest.fixture(scope="module")
def reloading(tmp_path_factory):
    with (
        ScriptedEngine(context=2048) as engine,
        Gateway(tmp_path_factory.mktemp("limits"), _limited(engine)) as gateway,
    ):
        gateway.http.headers["authorization"] = f"Bearer {'k' * 32}"
        yield gateway, engine


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "low", "setting"),
    [
        ("extract", {"alias": 5}, "aliases.extract.defaults.max_tokens"),
        ("chat", {"default": 5}, "models.chat.defaults.max_tokens"),
        ("extract", {"most": 5}, "models.chat.max_output_tokens"),
        ("chat", {"context": 40}, "models.chat.context_length"),
        ("chat", {"minute": 40}, "keys.jobs.tokens_per_minute"),
    ],
)
def test_a_cut_names_its_setting_and_raising_that_one_mends_it(reloading, model, low, setting):
    gateway, engine = reloading

    def limited(stream, **limits):
        reloads = len(gateway.events("reloaded"))
        gateway.write_config(_limited(engine, **limits))
        gateway.wait_for_event("reloaded", count=reloads + 1)
        return wait_until(lambda: (reply := gateway.post(model=model, stream=stream)).status_code != 503 and reply)

    engine.say(COUNTING)
    response = limited(True, **low)
    assert stream_events(response)[-2]["choices"][0]["truncation"]["setting"] == setting
    assert log_line_of(gateway, response)["truncation"]["setting"] == setting
    assert limited(False).json()["choices"][0]["message"]["content"] == COUNTING
