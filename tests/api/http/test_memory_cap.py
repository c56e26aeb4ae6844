"""The costliest requests that are known, at their full size, against a gateway that has 2 GB."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.process import capped_gateway, one_model, user, wait_until
from tests.support.replies import error_of, tool
from tests.support.scripted import ScriptedEngine
from tests.support.sockets import connect, open_request, reply_to

pytestmark = pytest.mark.full
DIGITS = "7" * 7_900_000
CHAT = "/v1/chat/completions"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
)
KEYS = [
    {"name": "none", "key": "none", "admin": True},
    {"name": "flood", "key": "flood"},
    {"name": "spent", "key": "spent", "requests_per_minute": 1},
]


@pytest.fixture(scope="module")
def _pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    (folder / "chat.jinja").write_text(TEMPLATE)
    with ScriptedEngine(context=2**17) as engine:
        config = one_model(engine.backend(), chat_template=str(folder / "chat.jinja"), tool_format="hermes") | {
            "keys": KEYS
        }
        with capped_gateway(folder, config) as gateway:
            yield gateway, engine


@pytest.fixture
def capped(_pair):
    gateway, engine = _pair
    engine.requests.clear()
    yield gateway
    assert gateway.chat().choices[0].message.content == "Hello."


def post(gateway, path, key="none", **body):
    content = json.dumps({"model": "chat", **body}, separators=(",", ":"), ensure_ascii=False)
    return gateway.http.post(path, content=content, headers={"authorization": f"Bearer {key}"})


def deep_tool(zeros):
    schema = {"enum": [0] * zeros}
    for _ in range(55):
        schema = {"items": schema}
    return {"messages": user("Hi"), "tools": [tool("f", x=schema)]}


TOO_LONG = {
    "completions": ("/v1/completions", lambda: {"prompt": DIGITS}),
    "many prompts": ("/v1/completions", lambda: {"prompt": [DIGITS[:200_000]] * 39}),
    "ids": ("/v1/completions", lambda: {"prompt": [7] * 1_900_000}),
    "markers": ("/v1/completions", lambda: {"prompt": "<|im_end|>" * 790_000}),
    "characters": ("/v1/completions", lambda: {"prompt": "".join(map(chr, range(0x10000, 0x110000)))}),
    "chat": (CHAT, lambda: {"messages": user(DIGITS)}),
    "brackets": (CHAT, lambda: {"messages": user('<[{,"' * 1_300_000)}),
    "many messages": (CHAT, lambda: {"messages": [user(f"{at}{DIGITS[:1900]}")[0] for at in range(4000)]}),
    "last turn": (CHAT, lambda: {"messages": user("Hi") + user(DIGITS), "trim_history": True}),
    "responses": ("/v1/responses", lambda: {"input": DIGITS}),
    "tokenize": ("/tokenize", lambda: {"prompt": DIGITS}),
    "tokenize chat": ("/tokenize", lambda: {"messages": user(DIGITS)}),
    "indented tool": (CHAT, lambda: deep_tool(500_000)),
}


@pytest.mark.parametrize("name", TOO_LONG)
def test_a_prompt_far_beyond_the_context_gets_a_400_also_four_at_once(capped, name):
    path, body = TOO_LONG[name]
    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(lambda key: post(capped, path, key, **body()), ["none", "flood"] * 2))
    assert [error_of(response)["code"] for response in responses] == ["context_length_exceeded"] * 4


def test_a_history_far_beyond_the_context_is_trimmed(capped):
    messages = [user(f"{at}{DIGITS[:1900]}")[0] for at in range(4000)]
    assert post(capped, CHAT, messages=messages, trim_history=True).headers["x-gateway-notice"] == "history_trimmed"


def test_too_many_values_are_refused_and_a_spent_key_before_that(capped):
    body = {"messages": user("Hi"), "tools": [tool("f", x={"enum": [[]] * 2_600_000})]}
    assert [error_of(post(capped, CHAT, **each))["code"] for each in (body, deep_tool(3_000_000))] == [
        "too_many_values"
    ] * 2
    assert [post(capped, CHAT, "spent", **body).status_code for _ in range(2)] == [400, 429]


def test_choices_times_bytes_are_bounded(capped):
    schema = {"name": "x", "schema": {"type": "object", "description": "a" * 4_000_000}}
    formatted = {"response_format": {"type": "json_schema", "json_schema": schema}}
    for large in (formatted, {"logit_bias": dict.fromkeys(range(49_000), 1)}):
        assert error_of(capped.post(n=128, **large))["param"] == "n"
    assert capped.post(n=2, **formatted).status_code == 200
    assert error_of(post(capped, "/v1/completions", prompt=[DIGITS[:61_000]] * 128))["param"] == "prompt"


def test_detokenize_and_compressed_bodies_are_bounded(capped, _pair):
    longest = max(_pair[1].tokenizer.get_vocab().items(), key=lambda item: len(item[0]))[1]
    assert error_of(post(capped, "/detokenize", tokens=[longest] * 1_300_000))["param"] == "tokens"
    bomb = capped.http.post(CHAT, content=gzip.compress(b" " * 2**27), headers={"content-encoding": "gzip"})
    assert "gzip" in error_of(bomb, 415)["message"]


def test_huge_heads_and_idle_connections_cost_little(capped, cleanup):
    before = psutil.Process(capped.process.pid).memory_info().rss
    for headers in (b"a: b\r\n" * 2_800_000, b"a: " + b"b" * 2**24 + b"\r\n"):
        assert "200 OK" not in reply_to(capped, b"GET /healthz HTTP/1.1\r\n" + headers + b"\r\n")
    for _ in range(300):
        cleanup.enter_context(connect(capped, b"GET /healthz HTTP/1.1\r\n"))
    assert capped.http.head("/healthz").status_code == 200
    assert psutil.Process(capped.process.pid).memory_info().rss - before < 20e6


def test_another_key_is_served_ahead_of_a_flood_of_slow_schemas(capped, cleanup):
    def answered():
        return sum(event["key"] == "flood" for event in capped.events("request"))

    before = answered()
    for number in range(24):
        tools = [tool(f"f{at}", x={"type": "array", "maxItems": 10_000 + number}) for at in range(300)]
        cleanup.enter_context(open_request(capped, key="flood", tools=tools, tool_choice="required"))
    wait_until(lambda: answered() > before)
    assert capped.post(tools=[tool("small", x={"type": "string"})], tool_choice="required").status_code == 200
    assert answered() - before < 12


def test_memory_levels_off_when_a_template_is_reloaded(capped):
    def megabytes():
        return psutil.Process(capped.process.pid).memory_info().rss / 1e6

    levels = []
    for count in range(1, 8):
        (capped.config_path.parent / "chat.jinja").write_text(f"{count}{TEMPLATE}")
        capped.process.send_signal(signal.SIGHUP)
        capped.wait_for_event("reloaded", count=count)
        capped.chat()
        levels.append(megabytes())
    # The first level still holds the model that it replaced.
    wait_until(lambda: megabytes() < levels[0] + 30, 10, levels)
