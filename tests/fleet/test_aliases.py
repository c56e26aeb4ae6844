"""Aliases through a running gateway, and the arithmetic of a split without one."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from gateway.config.schema import AliasConfig, KeyConfig, ModelConfig
from gateway.fleet.names import Names
from gateway.types.conversation import Conversation
from gateway.types.errors import ApiError
from tests.support.folders import end_of_turn, model_folder
from tests.support.process import Gateway, free_port, stream_events, user, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine

LONG = "word " * 300
ALIASES = [
    {"name": "other", "to": "chat"},
    {"name": "prod", "to": {"chat": 1, "long é": 1}},
    {"name": "safe", "to": "chat", "fallbacks": ["long é"]},
    {"name": "claude-*", "to": "chat", "keys": {"mover": "long é"}},
]
KEYS = [
    {"name": "all", "key": "none", "admin": True},
    {"name": "narrow", "key": "narrow", "models": ["safe"]},
    {"name": "mover", "key": "mover"},
    {"name": "poor", "key": "poor", "tokens_per_minute": 1},
]


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    root = tmp_path_factory.mktemp("aliases")
    with ExitStack() as stack:
        engines, models = [], []
        for name, template, context in (("chat", "Qwen2.5", 256), ("long é", "gemma", 4096)):
            folder = model_folder(root, "byte-level", template)
            engines.append(stack.enter_context(ScriptedEngine(folder, end=end_of_turn(template), context=context)))
            backends, routing = [engines[-1].backend(max_concurrency=2)], {"queue_size": 0, "max_attempts": 1}
            models.append({"name": name, "model": str(folder), "backends": backends, "routing": routing})
        config = {"models": models, "aliases": ALIASES, "keys": KEYS}
        gateway = stack.enter_context(Gateway(root, config))
        yield gateway, *engines, config


@pytest.fixture
def served(_served):
    gateway, first, second, _ = _served
    for engine, reply in ((first, "First."), (second, "Second.")):
        engine.script, engine.frozen = Script(reply), False
        engine.requests.clear()
    wait_until(lambda: all(r["state"] == "ready" and not (r["suspect"] or r["in_flight"]) for r in gateway.replicas()))
    return gateway, first, second


def post_as(gateway, key, **body):
    headers = {"authorization": f"Bearer {key}"}
    return gateway.http.post("/v1/chat/completions", json={"messages": user("Hi"), **body}, headers=headers)


def test_an_alias_is_listed_and_says_which_model_answered(served):
    gateway, _, _ = served
    lengths = {model.id: model.max_model_len for model in gateway.client.models.list()}
    assert lengths == {"chat": 256, "long é": 4096, "other": 256, "prod": 256, "safe": 256}
    assert gateway.client.models.retrieve("other").id == "other"
    reply = gateway.post(model="other")
    assert (reply.json()["model"], reply.headers["x-gateway-model"]) == ("other", "chat")
    assert "x-gateway-notice" not in reply.headers
    (line,) = wait_until(lambda: [e for e in gateway.events("request") if e["id"] == reply.headers["x-request-id"]])
    assert (line["alias"], line["model"]) == ("other", "chat")
    status = gateway.http.get("/admin/status").json()["aliases"][2]
    assert status == {"name": "safe", "to": {"chat": 1}, "fallbacks": ["long é"], "defaults": {}}


def test_an_alias_shares_its_models_slots_and_falls_back_when_they_are_full(served):
    gateway, first, _ = served
    first.frozen = True
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(gateway.post, model=name) for name in ("chat", "other")]
        wait_until(lambda: first.running == 2)
        statuses = [gateway.post(model=name).status_code for name in ("chat", "other", "safe")]
        first.frozen = False
    assert statuses == [429, 429, 200] and [each.result().status_code for each in running] == [200, 200]
    assert gateway.metric("gateway_fallbacks_total", alias="safe", model="long é", reason="overload") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reason", "text", "script"),
    [("context_length", LONG, Script()), ("failure", "Hi", Script(status=500))],
    ids=["long", "failed"],
)
def test_a_fallback_renders_for_its_own_model_and_says_so(served, reason, text, script, stream):
    gateway, first, second = served
    first.script, before = script, gateway.metric("gateway_fallbacks_total", reason=reason)
    reply = gateway.post(model="safe", messages=user(text), stream=stream, stream_options={"include_usage": True})
    assert (reply.headers["x-gateway-model"], reply.headers["x-gateway-notice"]) == ("long%20%C3%A9", "model_fallback")
    assert "<start_of_turn>user" in second.last_prompt
    usage = (stream_events(reply)[-2] if stream else reply.json())["usage"]
    assert usage["prompt_tokens"] == len(second.requests[-1]["prompt"])
    assert gateway.metric("gateway_fallbacks_total", reason=reason) == before + 1


@pytest.mark.parametrize(
    ("parameter", "value"), [("prompt", [70, 71]), ("logit_bias", {"70": 1}), ("stop_token_ids", [70])]
)
def test_token_ids_never_reach_a_model_with_another_vocabulary(served, parameter, value):
    gateway, first, second = served

    def complete(model):
        return gateway.http.post("/v1/completions", json={"model": model, "prompt": "Hi", parameter: value})

    assert complete("other").status_code == 200
    assert error_of(complete("prod"), 400)["param"] == parameter
    first.script = Script(status=500)
    assert complete("safe").status_code == 502 and not second.requests


def test_a_split_between_vocabularies_does_not_detokenize(served):
    assert (
        error_of(served[0].http.post("/detokenize", json={"model": "prod", "tokens": [70]}), 400)["param"] == "tokens"
    )


def test_a_request_that_names_no_model_gets_the_only_one_that_generates():
    models = [ModelConfig(name=name, model="m", backends=()) for name in ("vectors", "chat")]
    assert Names(models, (), {"vectors": "embed", "chat": "generate"}).resolve("", None)[0].name == "chat"


def test_nothing_of_a_failed_attempt_reaches_the_reply(served):
    gateway, first, _ = served
    scripts = iter([Script("First."), Script("First of all, no.", fault="die", fault_after=3, delay=0.05)])
    first.script = lambda _: next(scripts)
    reply, direct = (gateway.post(model=name, n=2, max_tokens=1000, stop="@") for name in ("safe", "long é"))
    assert [choice["message"]["content"] for choice in reply.json()["choices"]] == ["Second."] * 2
    assert reply.json()["usage"] == direct.json()["usage"]
    assert reply.headers["x-gateway-notice"] == "model_fallback"  # only the first model clamps max_tokens


def test_a_stream_that_has_begun_never_goes_on_in_another_model(served):
    gateway, first, second = served
    first.script = Script("First of all, no.", fault="die", fault_after=2)
    assert "error" in stream_events(gateway.post(model="safe", stream=True))[-1]
    assert not second.requests


def test_the_clients_own_faults_do_not_fall_back(served):
    gateway, first, second = served
    before = gateway.metric("gateway_fallbacks_total")
    assert post_as(gateway, "poor", model="safe").status_code == 429
    first.script = Script(status=400)
    assert error_of(gateway.post(model="safe"), 400)["code"] == "backend_rejected"
    assert not second.requests and gateway.metric("gateway_fallbacks_total") == before


def test_when_all_refuse_the_error_that_is_worth_a_retry_wins(served):
    gateway, first, second = served
    assert error_of(gateway.post(model="safe", messages=user(LONG * 20)), 400)["code"] == "context_length_exceeded"
    first.script, second.script = Script(status=500), Script(status=400)
    reply = gateway.post(model="safe")
    assert (reply.status_code, reply.headers["x-gateway-model"]) == (502, "chat")


def test_a_key_reaches_only_the_names_and_fallbacks_on_its_list(served):
    gateway, _, second = served
    assert [model.id for model in gateway.client_for("narrow").models.list()] == ["safe"]
    assert [post_as(gateway, "narrow", model=name).status_code for name in ("safe", "chat", "other")] == [200, 404, 404]
    refusal = post_as(gateway, "narrow", model="safe", messages=user(LONG))
    assert error_of(refusal, 400)["code"] == "context_length_exceeded" and not second.requests


def test_a_conversation_stays_on_one_side_of_a_split_on_every_route(served):
    gateway, _, _ = served
    sides = set()
    for number in range(8):
        opening = user(f"Question {number}")
        replies = [gateway.post(model="prod", messages=opening)]
        later = [
            *opening,
            {"role": "assistant", "content": replies[0].json()["choices"][0]["message"]["content"]},
            *user("Why?"),
        ]
        replies += [gateway.post(model="prod", messages=later)]
        replies += [gateway.post("/v1/responses", model="prod", input=later)]
        replies += [gateway.post("/tokenize", model="prod", messages=later)]
        (side,) = {reply.headers["x-gateway-model"] for reply in replies}
        sides.add(side)
    assert len(sides) == 2


def test_a_reload_moves_an_alias_but_not_to_a_model_that_is_down(served, _served):
    gateway, config = served[0], _served[-1]
    dead = {"name": "dead", "backends": [{"type": "vllm-http", "url": f"http://127.0.0.1:{free_port()}"}]}
    models = [*config["models"], config["models"][0] | dead]
    gateway.write_config(config | {"models": models, "aliases": [{"name": "safe", "to": "dead"}]})
    assert "safe would lead to dead" in gateway.wait_for_event("reload_refused")["problem"]
    for count, (aliases, said) in enumerate([([{"name": "safe", "to": "long é"}], "Second."), (ALIASES, "First.")], 1):
        gateway.write_config(config | {"aliases": aliases})
        gateway.wait_for_event("reloaded", count=count)
        assert gateway.chat(model="safe").choices[0].message.content == said


def test_a_split_follows_its_weights_and_a_growing_side_loses_no_conversation():
    def sides(**weights):
        models = [ModelConfig(name=name, model="m", backends=()) for name in weights]
        names = Names(models, [AliasConfig(name="prod", to=weights)])
        return [names.resolve("prod", None, Conversation(user(str(number))))[0].name for number in range(4000)]

    before, after = sides(old=95, new=5, off=0), sides(old=75, new=25, off=0)
    assert Counter(before) == {"old": pytest.approx(3800, abs=50), "new": pytest.approx(200, abs=50)}
    assert after.count("new") == pytest.approx(1000, abs=100)
    assert ("new", "old") not in set(zip(before, after, strict=True))


def test_requests_that_begin_with_one_example_turn_are_split_afresh(served):
    gateway, _, _ = served
    example = [*user("Classify: good"), {"role": "assistant", "content": "positive"}]
    replies = [gateway.post(model="prod", messages=example + user(f"Classify: {number}")) for number in range(24)]
    assert len({reply.headers["x-gateway-model"] for reply in replies}) == 2


def names_with(*aliases):
    models = [ModelConfig(name=name, model="m", backends=()) for name in ("chat", "next", "claude-own")]
    return Names(models, [AliasConfig(**alias) for alias in aliases])


def test_an_exact_name_wins_and_then_the_narrowest_pattern():
    patterns = ["*", "claude-*", "claude-*-haiku*", "claude-3", "a[1]?*", "*a*a*a*a*a*a*a*a*b"]
    names = names_with(*({"name": name, "to": "chat"} for name in patterns))
    asked = {"claude-4": "claude-*", "claude-3-haiku-1": "claude-*-haiku*", "claude-3": "claude-3", "Claude-3": "*"}
    asked |= {"a[1]?x": "a[1]?*", "a1xx": "*", "a" * 256: "*"}
    assert {name: names.resolve(name, None)[0].alias.name for name in asked} == asked
    assert names.resolve("claude-own", None)[0].alias is None
    assert not names.targets("a" * 257) and not names.targets("")


@pytest.mark.parametrize(
    ("models", "usable", "listed"),
    [
        (("claude-*", "chat"), {"claude-1", "claude-2"}, ["chat"]),
        (("claude-*",), {"claude-1", "claude-2"}, ["claude-*"]),
        (("claude-1",), {"claude-1"}, ["claude-1"]),
        (("chat",), set(), ["chat"]),
    ],
)
def test_a_key_lists_a_pattern_or_one_of_its_names(models, usable, listed):
    names, key = names_with({"name": "claude-*", "to": "chat"}), KeyConfig(name="a", key="a", models=models)
    served = set()
    for name in ("claude-1", "claude-2", "claude-own"):
        with suppress(ApiError):
            served.add(names.resolve(name, key) and name)
    assert (served, names.listed(key)) == (usable, listed)


@pytest.mark.parametrize("to", ["chat", {"chat": 1, "next": 0}])
def test_one_key_moves_first_with_its_conversations(to):
    names = names_with({"name": "prod", "to": to, "keys": {"jobs": "next"}})
    for name, model, other in (("jobs", "next", "chat"), ("app", "chat", "next")):
        key = KeyConfig(name=name, key=name, models=("prod",))
        assert {names.resolve("prod", key, text, other)[0].name for text in range(50)} == {model}
        assert names.reachable(key) == {model}


def test_a_pattern_is_served_and_a_request_names_no_label(served):
    gateway, _, _ = served
    for key, model, reply in (("none", "chat", "First."), ("mover", "long%20%C3%A9", "Second.")):
        answer = post_as(gateway, key, model="claude-plum")
        assert (answer.json()["model"], answer.headers["x-gateway-model"]) == ("claude-plum", model)
        assert answer.json()["choices"][0]["message"]["content"] == reply
    assert gateway.client.models.retrieve("claude-plum").max_model_len == 256
    assert "plum" not in gateway.http.get("/metrics").text
