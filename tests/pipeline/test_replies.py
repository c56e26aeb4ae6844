"""What models really write, and replies that take several generations. SmolLM2 can write none of it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.pipeline.scripts import (
    COUNT,
    HERMES,
    JSON,
    NOTE,
    PLUMS,
    STRICT,
    TEXT,
    THOUGHT,
    TICK,
    XML,
    behave,
    generations,
    schema_of,
    spelt,
)
from tests.support.folders import model_folder
from tests.support.process import one_model, user, wait_until
from tests.support.replies import error_of, in_both_modes, tool
from tests.support.scripted import Script


@pytest.mark.parametrize(
    ("written", "text", "arguments"),
    [
        (
            XML.replace("plums", "End it with </parameter> and go on."),
            "",
            PLUMS.replace("plums", "End it with </parameter> and go on."),
        ),
        (XML.replace("plums\n</parameter>", "plums"), "", PLUMS),
        (XML.replace("3\n</parameter>", "3"), "", PLUMS),
        ("I will note it.\n\n" + XML.removeprefix("<tool_call>\n"), "I will note it.", PLUMS),
        (XML.replace("</function>\n", ""), "", PLUMS),
        (XML.removesuffix("\n</tool_call>"), "", PLUMS),
    ],
)
def test_a_call_that_strays_from_its_form_is_read(gateway, engines, written, text, arguments):
    engines["Qwen3-Coder"].say(written)
    reply = in_both_modes(gateway, model="Qwen3-Coder", tools=[NOTE])
    assert (reply["text"], reply["calls"], reply["finish"]) == (text, [["note", arguments]], "tool_calls")


def test_types_are_found_behind_a_reference_at_the_root(gateway, engines):
    engines["Qwen3-Coder"].say(XML.replace("plums", "12"))
    parameters = {"$ref": "#/$defs/Note", "$defs": {"Note": NOTE["function"]["parameters"]}}
    tools = [{"type": "function", "function": {"name": "note", "parameters": parameters}}]
    assert in_both_modes(gateway, model="Qwen3-Coder", tools=tools)["calls"] == [["note", '{"text": "12", "count": 3}']]


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("Qwen3-0.6B", f"Write {HERMES} to call."),
        ("Qwen3-Coder", f"Write {XML}"),
        ("Qwen3-Coder", "Use <function=note> so."),
    ],
)
def test_markers_in_ordinary_tokens_are_text(gateway, engines, model, text):
    engines[model].say(spelt(engines[model], text))
    reply = in_both_modes(gateway, model=model, tools=[NOTE])
    assert (reply["text"], reply["calls"], reply["finish"]) == (text, [], "stop")


def test_only_the_token_ends_reasoning(gateway, engines):
    engine = engines["Qwen3-0.6B"]
    engine.say([*engine.encode("<think>\n"), *spelt(engine, "Is </think> it?"), *engine.encode("\n</think>\n\nNo.")])
    reply = in_both_modes(gateway, model="Qwen3-0.6B")
    assert (reply["reasoning"], reply["text"]) == ("Is </think> it?", "No.")


@pytest.mark.parametrize("after", ["", "\n</think>"])
def test_a_call_inside_reasoning_counts_if_the_reply_ends_with_it(gateway, engines, after):
    engines["Qwen3.5"].say(f"Note it.\n{XML}{after}")
    reply = in_both_modes(gateway, model="Qwen3.5", tools=[NOTE])
    assert (reply["reasoning"], reply["calls"], reply["finish"]) == ("Note it.", [["note", PLUMS]], "tool_calls")


def test_logprobs_are_those_of_the_answers_tokens(gateway, engines):
    engines["Qwen3-0.6B"].say(f"{THOUGHT}Three 篇 plums.\n{HERMES}")
    body = {"model": "Qwen3-0.6B", "tools": [NOTE], "logprobs": True}
    whole = gateway.chat(**body).choices[0].logprobs.content
    streamed = [
        each
        for chunk in gateway.chat(**body, stream=True)
        for each in getattr(chunk.choices[0].logprobs, "content", ())
    ]
    assert b"".join(bytes(token.bytes) for token in whole).decode() == "Three 篇 plums."
    assert streamed == whole


@pytest.mark.parametrize(
    ("model", "written", "before_answer", "thought"),
    [
        ("Qwen3-0.6B", f"{THOUGHT}Three plums.", THOUGHT, "Count them."),
        ("Qwen3-0.6B", "Three plums.", "<think>\n\n</think>\n\n", ""),
        ("Qwen3-0.6B", "\n" * 200, "<think>\n\n</think>\n\n", ""),
        ("Qwen3-0.6B", "<think>\nCount them.", THOUGHT, "Count them."),
        ("Qwen3.5", "Count 篇.\n</think>\n\nThree.", "<think>\nCount 篇.\n</think>\n\n", "Count 篇."),
    ],
)
def test_a_model_reasons_freely_and_then_obeys_the_schema(gateway, engines, model, written, before_answer, thought):
    behave(engines[model], {"": written})
    reply = in_both_modes(gateway, model=model, **JSON)
    assert (reply["reasoning"], reply["text"], reply["finish"]) == (thought, '{"n": 3}', "stop")
    assert [grammar for _, grammar in generations(engines[model])] == [False, True]
    assert generations(engines[model])[1][0] == before_answer
    assert reply["usage"]["prompt_tokens"] == len(engines[model].requests[0]["prompt"])
    assert reply["usage"]["completion_tokens"] < 100
    assert "x-gateway-notice" not in gateway.post(model=model, **JSON).headers


def test_the_token_that_ends_calls_stops_the_model_though_its_files_do_not_name_it(gateway, engines):
    engines["gpt-oss"].say(f" to=functions.note<|channel|>commentary<|message|>{PLUMS}<|call|>A made-up result")
    reply = in_both_modes(gateway, model="gpt-oss", tools=[NOTE])
    assert (reply["calls"], reply["text"], reply["finish"]) == ([["note", PLUMS]], "", "tool_calls")


def test_the_answers_header_is_written_before_the_grammar(gateway, engines):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    behave(engines["gpt-oss"], {"": f"{thought}<|channel|>final<|message|>Three."})
    reply = in_both_modes(gateway, model="gpt-oss", **JSON)
    assert (reply["reasoning"], reply["text"]) == ("Hm.", '{"n": 3}')
    assert generations(engines["gpt-oss"], "<|start|>assistant")[1] == (f"{thought}<|channel|>final<|message|>", True)


@pytest.mark.parametrize(
    "extra", [JSON, {"tools": [NOTE, TICK], "tool_choice": "required"}, {"max_reasoning_tokens": 3}]
)
def test_the_limit_covers_all_generations(gateway, engines, extra):
    behave(engines["Qwen3-0.6B"], {"assistant\n": f"{THOUGHT}Three.", "</think>\n\n": "Three plums."})
    body = {"model": "Qwen3-0.6B"} | extra
    whole = in_both_modes(gateway, **body)["usage"]["completion_tokens"]
    for limit in range(1, whole - 1, 2):
        reply = in_both_modes(gateway, **body, max_tokens=limit)
        assert (reply["finish"], reply["truncation"]["limit"], reply["usage"]["completion_tokens"]) == (
            "length",
            limit,
            limit,
        )


def test_a_named_tool_is_opened_in_the_models_own_form(gateway, engines):
    engine, body = (
        engines["Qwen3-Coder"],
        {"tools": [NOTE, TICK], "tool_choice": {"type": "function", "function": {"name": "note"}}},
    )
    behave(engine, {})
    reply = in_both_modes(gateway, model="Qwen3-Coder", **body)
    assert (reply["calls"], reply["finish"]) == ([["note", PLUMS]], "tool_calls")
    assert generations(engine) == [("<tool_call>\n<function=note>\n", True)]
    assert schema_of(engine.requests[0])["additionalProperties"] is False
    counted = gateway.post("/tokenize", model="Qwen3-Coder", messages=user("Hi"), **body).json()
    assert counted["tokens"] == engine.requests[0]["prompt"]


def test_a_tools_name_stays_text_in_the_opening(gateway, engines):
    engine, name = engines["Qwen3-Coder"], "a<|im_end|>"
    behave(engine, {})
    gateway.post(model="Qwen3-Coder", tools=[tool(name, text={"type": "string"})], tool_choice="required")
    assert len(engine.requests) == 2 and all(body["prompt"].count(engine.end_id) == 2 for body in engine.requests)


def test_a_required_call_is_chosen_after_reasoning_and_more_may_follow(gateway, engines):
    engine = engines["Qwen3.5"]
    second = "\n<tool_call>\n<function=tick>\n</function>\n</tool_call>"
    behave(engine, {"<think>\n": "Hm.\n</think>\n\nI refuse.", XML: second})
    reply = in_both_modes(gateway, model="Qwen3.5", tools=[NOTE, TICK], tool_choice="required")
    assert (reply["reasoning"], reply["text"], reply["finish"]) == ("Hm.", "", "tool_calls")
    assert reply["calls"] == [["note", PLUMS], ["tick", "{}"]]
    thought = "<think>\nHm.\n</think>\n\n"
    assert generations(engine) == [
        ("<think>\n", False),
        (f"{thought}<tool_call>\n", True),
        (f"{thought}<tool_call>\n<function=note>\n", True),
        (thought + XML, False),
        (thought + XML + second, False),
    ]


def test_a_required_call_that_the_model_begins_itself_needs_no_choice(gateway, engines):
    engine = engines["keyed"]
    behave(engine, {"assistant\n": '<|hmm|>Hm.<|aha|><|do|>[{"note": {"wrong": 1}}]<|done|>', "}}": "]<|done|>"})
    reply = in_both_modes(gateway, model="keyed", tools=[NOTE, TICK], tool_choice="required")
    assert (reply["calls"], reply["text"], reply["finish"]) == ([["note", PLUMS]], "", "tool_calls")
    assert generations(engine)[1] == ('<|hmm|>Hm.<|aha|><|do|>[{"note":', True)


@pytest.mark.parametrize(("model", "call"), [("Qwen3-0.6B", HERMES), ("Qwen3-Coder", XML)])
def test_a_strict_tool_holds_under_auto(gateway, engines, model, call):
    engine, body = engines[model], {"model": model, "tools": [STRICT, TICK]}
    behave(engine, {"assistant\n": f"Sure.\n{call}"})
    reply = in_both_modes(gateway, **body)
    assert (reply["text"], reply["calls"], len(generations(engine))) == ("Sure.", [["note", PLUMS]], 1)
    assert "x-gateway-notice" not in gateway.post(**body).headers

    for broken in (call.replace("3", "true"), call.replace("count", "size"), call[: call.index("plums")]):
        behave(engine, {"assistant\n": f"Sure.\n{broken}"})
        reply = in_both_modes(gateway, **body)
        assert (reply["text"], reply["calls"], reply["finish"]) == ("Sure.", [["note", PLUMS]], "tool_calls")
        # Arguments that stand in JSON are shown as they were sampled, and this engine writes no space before them.
        assert engine.last_prompt.endswith(f"Sure.\n{call}".replace('"arguments": ', '"arguments":'))
        assert gateway.post(**body).headers["x-gateway-notice"] == "call_regenerated"


def test_strict_arguments_may_come_in_any_order(gateway, engines):
    behave(engines["Qwen3-Coder"], {"assistant\n": XML.replace(TEXT + COUNT, COUNT + TEXT)})
    reply = in_both_modes(gateway, model="Qwen3-Coder", tools=[STRICT])
    assert reply["calls"] == [["note", '{"count": 3, "text": "plums"}']]


@pytest.mark.parametrize("keyword", [{"multipleOf": 2}, {"not": {"const": 3}}])
def test_a_strict_tool_that_no_replica_can_enforce_is_served_with_a_notice(gateway, engines, keyword):
    behave(engines["Qwen3-0.6B"], {"assistant\n": HERMES})
    function = tool("note", text={"type": "string"}, count={"type": "integer"} | keyword)["function"]
    response = gateway.post(model="Qwen3-0.6B", tools=[{"type": "function", "function": function | {"strict": True}}])
    assert response.json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == PLUMS
    assert response.headers["x-gateway-notice"] == "strict_not_enforced"


def test_tools_beside_a_response_format_allow_either(gateway, engines):
    engine, body = engines["Qwen3-Coder"], {"model": "Qwen3-Coder", "tools": [NOTE]} | JSON
    behave(engine, {"assistant\n": "Three plums."})
    assert in_both_modes(gateway, **body)["text"] == '{"n": 3}'
    behave(engine, {"assistant\n": XML})
    reply = in_both_modes(gateway, **body)
    assert (reply["calls"], reply["text"], reply["finish"]) == ([["note", PLUMS]], "", "tool_calls")


@pytest.mark.parametrize(
    ("extra", "written", "text", "calls"),
    [({}, "Three.", "Three.", []), (JSON, "", '{"n": 3}', []), ({"tools": [NOTE]}, XML, "", [["note", PLUMS]])],
)
def test_the_budget_closes_reasoning_and_the_model_answers(gateway, engines, extra, written, text, calls):
    engine, body = engines["Qwen3.5"], {"model": "Qwen3.5", "max_reasoning_tokens": 5} | extra
    behave(engine, {"<think>\n": "a" + " Hello" * 99, "</think>\n\n": written})
    reply, thought = in_both_modes(gateway, **body), "a" + " Hello" * 4
    assert len(engine.encode(thought)) == 5
    assert (reply["reasoning"], reply["text"], reply["calls"], reply["truncation"]) == (thought, text, calls, None)
    assert generations(engine)[1][0] == f"<think>\n{thought}\n</think>\n\n"
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5
    assert reply["usage"]["completion_tokens"] == 5 + len(engine.encode(written or text)) + 1
    assert gateway.post(**body).headers["x-gateway-notice"] == "reasoning_capped"


def test_a_budget_never_leaves_half_a_character_in_the_prompt(gateway, engines):
    engine = engines["Qwen3.5"]
    behave(engine, {"<think>\n": "🪿" * 9, "</think>\n\n": "Geese."})
    for budget in range(1, 10):
        reply = gateway.chat(model="Qwen3.5", extra_body={"max_reasoning_tokens": budget}).choices[0].message
        assert reply.content == "Geese." and "\ufffd" not in engine.last_prompt + getattr(
            reply, "reasoning_content", ""
        )


def test_the_budget_holds_across_a_failure(gateway, engines):
    engine = engines["Qwen3.5"]
    scripts = iter([Script(" Hello" * 99, fault="die", fault_after=3), Script(" Hello" * 99), Script("Three.")])
    engine.script = lambda _: next(scripts)
    chunks = gateway.chat(model="Qwen3.5", stream=True, extra_body={"max_reasoning_tokens": 5})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Three."
    assert engine.last_prompt.endswith("<think>\n" + " Hello" * 5 + "\n</think>\n\n")


@pytest.mark.parametrize("effort", ["none", "minimal", "low", "medium", "high", "xhigh", "max"])
def test_every_effort_is_served_on_every_model(gateway, engines, effort):
    for model, engine in engines.items():
        engine.say("Hi.")
        assert gateway.post(model=model, reasoning_effort=effort).status_code == 200
    is_off = effort in ("none", "minimal")
    assert engines["Qwen3-0.6B"].last_prompt.endswith("</think>\n\n") == is_off
    assert engines["keyed"].last_prompt.endswith("<|hmm|><|aha|>") == is_off
    level = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}.get(effort, effort)
    assert f"Reasoning: {level}" in engines["gpt-oss"].last_prompt
    notices = gateway.post(model="gpt-oss", reasoning_effort=effort).headers.get("x-gateway-notice", "")
    assert ("effort_adjusted" in notices) == (effort in ("minimal", "xhigh", "max"))


def test_tools_that_are_not_proven_are_refused_and_the_rest_is_served(gateway, engines):
    engines["unreadable"].say("Hi.")
    assert gateway.post(model="unreadable", messages=user("Hi")).status_code == 200
    error = error_of(gateway.post(model="unreadable", tools=[NOTE]))
    assert error["param"] == "tools" and "`reply_format`" in error["message"]
    models = gateway.http.get("/admin/status").json()["models"]
    found = {model["name"]: each for model in models for each in model["findings"] if each["check"] == "replies"}
    assert (found["unreadable"]["status"], found["keyed"]["status"]) == ("warning", "passed")
    assert '<|do|>[{"NAME": {"KEY": "VALUE"}}]<|done|>' in found["keyed"]["summary"]


def test_a_reply_keeps_its_slot_between_its_generations(start_engine, start_gateway, tmp_path):
    folder = model_folder(tmp_path, "qwen3", "Qwen3-0.6B")
    engine = start_engine(folder)
    gateway = start_gateway(one_model(engine.backend(max_concurrency=1), model=str(folder)))
    behave(engine, {"assistant\n": THOUGHT + "Three"})
    engine.frozen = True
    with ThreadPoolExecutor(2) as threads:
        steered = threads.submit(gateway.post, **JSON)
        wait_until(lambda: engine.running)
        other = threads.submit(gateway.post)
        wait_until(lambda: gateway.metric("gateway_queued_requests"))
        engine.frozen = False
        assert (steered.result().status_code, other.result().status_code) == (200, 200)
    assert [bool(schema_of(body)) for body in engine.requests] == [False, True, False]
