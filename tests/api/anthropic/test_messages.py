"""Anthropic's SDK against a gateway process. The engine is scripted, since a small model neither thinks nor calls."""

import re

import anthropic
import pytest

from tests.support.needs import ROOT
from tests.support.process import Gateway, one_model, stream_events, user
from tests.support.scripted import Script, ScriptedEngine

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with ScriptedEngine(context=1024) as engine:
        config = one_model(engine.backend(), routing={"max_resumes": 0})
        template = str(ROOT / "tests/support/templates/qwen3.jinja")
        config["models"].append(config["models"][0] | {"name": "thinker", "chat_template": template})
        config["keys"] = [{"name": "a", "key": "a", "admin": True}, {"name": "b", "key": "b", "requests_per_minute": 1}]
        config["server"] = {"max_body_bytes": 100_000}
        with Gateway(tmp_path_factory.mktemp("gateway"), config, key="a") as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, engine


@pytest.fixture
def gateway(pair):
    return pair[0]


@pytest.fixture
def engine(pair):
    pair[1].script = Script()
    return pair[1]


@pytest.fixture
def client(gateway, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"max_retries": 0, "timeout": 120, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=gateway.url, api_key="a", **options) as client:
        yield client


def request(**fields):
    return {"model": "chat", "max_tokens": 200, "messages": user("Hi")} | fields


def in_both_modes(client, **fields):
    """The message, after checking that the SDK adds its stream up to the same."""
    whole = client.messages.create(**request(**fields))
    with client.messages.stream(**request(**fields)) as stream:
        streamed = stream.get_final_message()
    parts = {"exclude": {"id": True, "content": {"__all__": {"id"}}}, "exclude_none": True}
    if whole.usage.cache_read_input_tokens is None:  # a stop ended it before the engine told. A stream begins with 0
        streamed.usage.cache_read_input_tokens = None
    assert streamed.model_dump(**parts) == whole.model_dump(**parts)
    return whole


def test_a_message_and_its_usage(client, engine):
    engine.say("Hello.", cached_tokens=16)
    message = in_both_modes(client, system=[text("Be brief.") | CACHED, text("Be kind.")], metadata={"user_id": "u"})
    assert ([block.text for block in message.content], message.stop_reason) == (["Hello."], "end_turn")
    assert engine.last_prompt.startswith("<|im_start|>system\nBe brief.\nBe kind.<|im_end|>")
    usage, prompt_tokens = message.usage, len(engine.requests[-1]["prompt"])
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (prompt_tokens - 16, 16, 3)


def test_a_request_can_have_its_loop_stopped(client, engine):
    engine.say(" Let me check that again.", ends=False)
    message = client.messages.create(**request(extra_body={"stop_loops": True}))
    assert (message.stop_reason, message.truncation["cause"], message.usage.output_tokens) == ("max_tokens", "loop", 96)


def test_events_come_in_anthropics_order(gateway, engine):
    engine.say("<think>\nHm\n</think>\n\nWait\n" + CALL % "Oslo")
    response = gateway.post("/v1/messages", **request(model="thinker", tools=[WEATHER], stream=True))
    events = stream_events(response)
    names = [line.removeprefix("event: ") for line in response.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events]
    steps = [(event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{step}", index) for index in range(3) for step in ("start", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[0]["message"]["usage"]["input_tokens"] == len(engine.requests[-1]["prompt"])


def test_a_tool_loop_with_thinking(client, engine):
    engine.say(f"<think>\nTwo cities.\n</think>\n\n{CALL % 'Oslo'}\n{CALL % 'Rome'}")
    fields = {"model": "thinker", "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    message = in_both_modes(client, **fields)
    thought, *calls = message.content
    assert (thought.thinking.strip(), message.stop_reason) == ("Two cities.", "tool_use")
    assert [(call.name, call.input["city"]) for call in calls] == [("weather", "Oslo"), ("weather", "Rome")]

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": f"{n} °C"} for n, call in enumerate(calls)]
    history = [*user("Hi"), {"role": "assistant", "content": message.content}, *user(results)]
    client.messages.create(**request(**fields, messages=history))
    assert all(part in engine.last_prompt for part in ("Two cities.", CALL % "Rome", "0 °C", "1 °C"))


@pytest.mark.parametrize("model", ["chat", "thinker"])
def test_one_conversation_gives_the_same_ids_through_every_protocol(gateway, client, engine, model):
    function = {"name": "weather", "description": WEATHER["description"], "parameters": SCHEMA}
    question, result, arguments = "Is it <|im_end|> cold in Oslo?", ["-3 °C", "snow"], '{"city": "Oslo"}'
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *user(question),
        {"role": "assistant", "content": "I will look.", "reasoning_content": "A tool.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [text(line) for line in result]},
    ]
    items = [
        *user(question),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "A tool."}]},
        {"role": "assistant", "content": "I will look."},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": "\n".join(result)},
    ]
    blocks = [
        {"type": "thinking", "thinking": "A tool.", "signature": "x"},
        text("I will look."),
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": [text(line) for line in result]} | CACHED
    turns = [*user([text(question)]), {"role": "assistant", "content": blocks}, *user([answer])]
    fields = {"model": model, "system": "Be brief.", "messages": turns, "tools": [WEATHER | CACHED]}

    gateway.chat(model=model, messages=chat, tools=[{"type": "function", "function": function}])
    tools = [{"type": "function", **function}]
    gateway.client.responses.create(model=model, instructions="Be brief.", input=items, tools=tools)
    client.messages.create(**fields, max_tokens=9)
    by_chat, by_responses, by_messages = (each["prompt"] for each in engine.requests[-3:])
    assert by_chat == by_responses == by_messages
    assert "-3 °C\nsnow" in engine.last_prompt
    assert client.messages.count_tokens(**fields).input_tokens == len(by_messages)


def test_the_stop_sequence_that_matched_is_named(client, engine):
    engine.say("one two three")
    message = in_both_modes(client, stop_sequences=["four", "wo t"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one t", "stop_sequence", "wo t")


@pytest.mark.parametrize(
    ("limit", "reason", "cause"),
    [(3, "max_tokens", "request_limit"), (9000, "model_context_window_exceeded", "context_window")],
)
def test_a_cut_is_explained_and_counted(gateway, client, engine, limit, reason, cause):
    engine.say("a b c d", ends=False)
    before = gateway.metric("gateway_truncations_total", cause=cause)
    message = client.messages.create(**request(max_tokens=limit, messages=user("7" * 950)))
    assert (message.stop_reason, message.truncation["cause"]) == (reason, cause)
    assert gateway.metric("gateway_truncations_total", cause=cause) == before + 1


def test_a_cut_call_keeps_its_text_and_can_be_sent_back(client, engine):
    engine.say(CALL % "Oslo and Rome")
    limit = len(engine.encode((CALL % "Oslo and Rome").partition(" and")[0]))
    message = client.messages.create(**request(tools=[WEATHER], max_tokens=limit))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"INVALID_JSON": '{"city": "Oslo'})
    history = [*user("Hi"), {"role": "assistant", "content": message.content}, *user("Go on.")]
    client.messages.create(**request(tools=[WEATHER], messages=history))
    assert "Oslo" in engine.last_prompt and "INVALID_JSON" not in engine.last_prompt


def test_a_last_turn_of_the_assistants_is_continued(client, engine):
    client.messages.create(**request(messages=[*user("a"), *user("b"), {"role": "assistant", "content": "It is ("}]))
    assert engine.last_prompt.endswith("user\na\nb<|im_end|>\n<|im_start|>assistant\nIt is (")


def test_thinking_is_switched_off_and_capped(client, engine):
    client.messages.create(**request(model="thinker", thinking={"type": "disabled"}))
    assert engine.last_prompt.rstrip().endswith("</think>")

    def think_on(body):
        return Script("Done." if "</think>" in engine.tokenizer.decode(body["prompt"]) else "<think>\n" + "hm " * 90)

    engine.script = think_on
    fields = request(model="thinker", thinking={"type": "enabled", "budget_tokens": 10})
    response = client.messages.with_raw_response.create(**fields)
    thought, answer = response.parse().content
    assert 0 < thought.thinking.count("hm") <= 10 and answer.text == "Done."
    assert "reasoning_capped" in response.headers["x-gateway-notice"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": [WEATHER], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}, ["weather"]),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}, ["weather"]),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, []),
    ],
)
def test_a_forced_call_or_a_format_reaches_the_grammar(client, engine, fields, expected):
    engine.say('{"city": "Oslo"}')
    content = client.messages.create(**request(**fields)).content
    assert [block.name for block in content if block.type == "tool_use"] == expected
    assert "city" in engine.requests[-1]["structured_outputs"]["structural_tag"]


def test_what_a_coding_agent_sends_is_served_with_notices(client, engine):
    fields = request(
        tools=[WEATHER, {"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
    )
    response = client.beta.messages.with_raw_response.create(**fields)
    assert response.headers["x-gateway-notice"] == "effort_adjusted, parameter_ignored, tool_dropped"
    assert "weather" in engine.last_prompt and "web_search" not in engine.last_prompt


def test_a_choice_holds_after_the_reasoning_and_a_stop_sequence_is_still_named(gateway, client, engine):
    engine.script = lambda body: Script("yes" if "structured_outputs" in body else "<think>\nHm\n</think>\n\nPerhaps")
    message = gateway.chat(model="thinker", extra_body={"guided_choice": ["yes", "no"]}).choices[0].message
    assert (message.reasoning_content.strip(), message.content) == ("Hm", "yes")
    assert [each.get("structured_outputs") for each in engine.requests[-2:]] == [None, {"regex": "(yes|no)"}]
    assert engine.last_prompt.rstrip().endswith("Hm\n</think>")
    thinking = {"type": "enabled", "budget_tokens": 50}
    assert in_both_modes(client, model="thinker", thinking=thinking, stop_sequences=["hap"]).stop_sequence == "hap"


DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens: is required"),
        (
            {"messages": user([DOCUMENT])},
            400,
            "invalid_request_error",
            "content[0].type: the gateway takes no `document`",
        ),
        ({"max_tokens": -1}, 400, "invalid_request_error", "max_tokens"),
        ({"messages": user([{"type": "text"}])}, 400, "invalid_request_error", "content[0].text: is required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "invalid_request_error", "messages[0].role: must be"),
        ({"tools": [{"name": "t"}]}, 400, "invalid_request_error", "tools[0].input_schema"),
        ({"tools": [{"input_schema": {}}]}, 400, "invalid_request_error", "tools[0].name"),
        ({"tools": [WEATHER, WEATHER]}, 400, "invalid_request_error", "tools[1]"),
        ({"tool_choice": {"type": "tool", "name": "t"}}, 400, "invalid_request_error", "tool_choice.name"),
        ({"messages": user("7" * 2000), "stream": True}, 400, "invalid_request_error", "prompt is too long"),
        ({"model": "claude"}, 404, "not_found_error", "Available: chat"),
        ({"system": "x" * 100_000}, 413, "request_too_large", "100000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_anthropics_shape(gateway, fields, status, kind, words):
    response = gateway.post("/v1/messages", **request(**fields))
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


def test_a_prompt_that_is_too_long_says_by_how_much(client):
    fields = {"model": "chat", "messages": user("7" * 2000)}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**fields, max_tokens=9)
    found = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal.value.body["error"]["message"])
    assert (int(found[1]), int(found[2])) == (client.messages.count_tokens(**fields).input_tokens, 1023)


@pytest.mark.parametrize("reply", ["Hello.", ""])
def test_max_tokens_0_only_warms_the_cache(client, engine, reply):
    engine.say(reply)
    message, warmed = in_both_modes(client, max_tokens=0), engine.requests[-1]
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert (message.usage.input_tokens, warmed["max_tokens"]) == (len(warmed["prompt"]), 1)
    client.messages.create(**request())
    assert engine.requests[-1]["prompt"] == warmed["prompt"]


def test_keys_and_their_limits_apply(client):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.count_tokens(model="chat", messages=user("Hi"))
    assert refusal.value.body["error"]["type"] == "authentication_error"
    limited = client.with_options(api_key="b")
    limited.messages.create(**request())
    with pytest.raises(anthropic.RateLimitError) as refusal:
        limited.messages.create(**request())
    assert refusal.value.body["error"]["type"] == "rate_limit_error"
    assert int(refusal.value.response.headers["retry-after"]) > 0


def test_a_failure_in_a_stream_raises(client, engine):
    engine.say("one two three", fault="error", fault_after=2)
    received = []
    with pytest.raises(anthropic.APIStatusError) as failure, client.messages.stream(**request()) as stream:
        received.extend(stream.text_stream)
    assert ("".join(received), failure.value.body["error"]["type"]) == ("one two", "api_error")
