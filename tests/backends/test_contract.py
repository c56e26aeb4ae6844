"""What every backend does, on the real engine, seen through a gateway process and the OpenAI SDK."""

import json
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection

import jsonschema
import openai
import pytest

from tests.support import engines
from tests.support.adapters import peft_logprobs, write_adapter, write_gguf_adapter
from tests.support.engines import FRANCE, PARIS, endless, text_of
from tests.support.folders import load_prompter
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, one_model, stream_events, user, wait_until
from tests.support.scripted import load_tokenizer
from tests.support.tgi_server import TgiServer

CONTEXT = 512
PENALTIES = {"frequency_penalty", "presence_penalty"}
LENGTHS = {"min_tokens", "ignore_eos"}
REFUSED = {
    "transformers": set(),
    "tgi": {"logit_bias", "min_p", "json_object", *PENALTIES, *LENGTHS, "guided_grammar", "cache_salt"},
    "vllm": set(),
    "vllm-http": set(),
    "sglang": set(),
    "llamacpp": {"logprobs", "return_token_ids", *PENALTIES, "min_tokens", "guided_regex", "cache_salt"},
    "ctranslate2": {"seed", "logit_bias", "logprobs", "min_p", "json_object", "json_schema", "tools", *PENALTIES},
}
REFUSED["ctranslate2"] |= {*LENGTHS, "guided_regex", "guided_choice", "guided_grammar"}
RUST = "vllm-http-rust"  # vLLM's other front end
LOGPROB_TOLERANCE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}[engines.DTYPE]
PARAMETER_OF = {"json_object": "response_format", "json_schema": "response_format"}
# SmolLM2 does not reason by itself, but it writes on where a prompt has opened a block.
PONDERING = "{{ '<think>\\n' if ponder }}"


@dataclass
class Served:
    kind: str
    gateway: Gateway
    engine_pid: int
    adapter: str

    def chat(self, text=FRANCE, **parameters):
        return self.gateway.chat(text, **{"temperature": 0} | parameters)

    def text(self, text=FRANCE, **parameters):
        return self.chat(text, **parameters).choices[0].message.content

    def unless_refused(self, feature, text=FRANCE, **parameters):
        """The reply; or None, once a backend without the feature has given a 400 that names it."""
        if feature not in REFUSED[self.kind]:
            return self.chat(text, **parameters)
        with pytest.raises(openai.BadRequestError, match=self.kind) as refusal:
            self.chat(text, **parameters)
        assert refusal.value.param == PARAMETER_OF.get(feature, feature)
        return None

    def cpu_seconds(self):
        processes = engines.process_tree(self.engine_pid)
        return sum(sum(p.cpu_times()[:2]) for p in (processes[:1] if self.kind == "tgi" else processes))


def marked(kind):
    return pytest.param(
        kind, marks=[pytest.mark.xdist_group(kind), *([] if kind == "transformers" else [pytest.mark.full])]
    )


def vllm_server(folder, rust=False):
    lora = "--enable-lora", "--max-lora-rank=32", f"--lora-modules=tuned={folder}/tuned"
    return engines.vllm_server(folder, *lora, rust=rust)


def sglang_server(folder):
    return engines.sglang_server(folder, *engines.SGLANG_LORA, f"tuned={folder}/tuned")


def llama_server(folder):
    return engines.llama_server(
        folder, "smollm2.gguf", "--lora", write_gguf_adapter(folder / "tuned.gguf"), "--metrics"
    )


@pytest.fixture(scope="module", params=[marked(kind) for kind in (*REFUSED, RUST)])
def served(request, tmp_path_factory):
    kind, folder = request.param.removesuffix("-rust"), tmp_path_factory.mktemp(request.param)
    backend, options, pid = {"type": kind}, {"env": engines.ONE_THREAD}, None
    tuned = write_adapter(folder / "tuned", with_queries=kind == "sglang")
    adapters = [{"name": "tuned", "path": tuned}, {"name": "misfit", "path": write_adapter(folder / "misfit", 960)}]
    if kind == "tgi":  # the test server's model loads none. tests/verify/test_adapters.py has TGI's case
        adapters = []
    with ExitStack() as stack:
        if kind == "vllm":
            backend, options = engines.vllm_worker(), engines.with_vllm()
        elif kind == "tgi":
            backend["url"], pid = engines.REAL_TGI or stack.enter_context(TgiServer(model=True)).url, os.getpid()
        elif kind == "transformers":
            backend["engine_args"] = {"dtype": engines.DTYPE}
        elif start := {"vllm-http": vllm_server, "sglang": sglang_server, "llamacpp": llama_server}.get(kind):
            server = stack.enter_context(start(folder, rust=True) if request.param == RUST else start(folder)).wait()
            backend, pid = server.backend(), server.process.pid
        (folder / "template.jinja").write_text(load_prompter(SMOLLM2).files.templates["default"] + PONDERING)
        settings = {"context_length": CONTEXT, "chat_template": str(folder / "template.jinja"), "reasoning": True}
        gateway = stack.enter_context(Gateway(folder, one_model(backend, adapters=adapters, **settings), **options))
        yield Served(kind, gateway, pid or gateway.process.pid, tuned)
        assert gateway.metric("gateway_token_mismatches_total") == 0
        assert not gateway.events("backend_failed")


def token_id(piece):
    (id_,) = load_tokenizer(SMOLLM2).encode(piece).ids
    return id_


def test_the_reference_question(served):
    reply = served.chat(max_tokens=12)
    assert reply.usage.prompt_tokens == 37
    if served.kind == "tgi":  # in nf4 the answer goes on
        assert reply.choices[0].message.content.startswith(PARIS.removesuffix("."))
    else:
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (PARIS, "stop")
        assert reply.usage.completion_tokens == 8
    assert served.gateway.metric("gateway_tokenizer_verified") == 1


@pytest.mark.full
def test_an_adapter_writes_what_it_does_under_peft(served):
    """The base model stays as it was. The adapter of another model is refused, and kills no engine."""
    has_adapters = served.kind not in ("tgi", "ctranslate2")
    wait_until(lambda: served.gateway.replicas()[0]["adapters"] == ["tuned"] * has_adapters)
    for name in ["misfit"] + ["tuned"] * (not has_adapters):
        assert served.gateway.post(model=name).status_code == (404 if served.kind == "tgi" else 503)
    if not has_adapters:
        return
    tokenizer = load_tokenizer(SMOLLM2)
    prompt = tokenizer.encode("The old lighthouse keeper opened the").ids
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 8}
    if "logprobs" not in REFUSED[served.kind]:
        request["logprobs"] = 0

    def complete(model):
        return served.gateway.client.completions.create(model=model, **request).choices[0]

    with ThreadPoolExecutor() as pool:
        choices = list(pool.map(complete, ("tuned", "chat")))
    assert choices[0].text != choices[1].text
    for at, choice in enumerate(choices):
        ids = tokenizer.encode(choice.text).ids
        both = [each[len(prompt) - 1 :] for each in peft_logprobs(served.adapter, prompt + ids[:-1])]
        right, other = (each[range(len(ids)), ids].tolist() for each in (both[at], both[1 - at]))
        assert right == pytest.approx(both[at].max(-1).values.tolist(), abs=LOGPROB_TOLERANCE)
        assert right != pytest.approx(other, abs=2 * LOGPROB_TOLERANCE)
        if choice.logprobs:
            assert choice.logprobs.token_logprobs == pytest.approx(right, abs=LOGPROB_TOLERANCE)


def test_a_cut_is_explained_and_counted(served):
    before = served.gateway.metric("gateway_truncations_total", cause="request_limit")
    reply = served.chat(max_tokens=3)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == (
        "The capital of",
        "length",
        3,
    )
    assert choice.truncation == {"cause": "request_limit", "cut": "text", "limit": 3}
    assert served.gateway.metric("gateway_truncations_total", cause="request_limit") == before + 1


def test_with_no_limit_the_reply_fills_the_context(served):
    reply = served.chat(**endless(words=369))
    assert reply.usage.completion_tokens > 100  # the largest of the engines' own defaults
    assert reply.usage.total_tokens == CONTEXT
    assert reply.choices[0].truncation["cause"] == "context_window"
    assert reply.choices[0].truncation["looping"]


@pytest.mark.full
def test_stop_loops_ends_a_real_loop(served):
    request = endless()
    request["extra_body"]["stop_loops"] = True
    reply = served.chat(**request)
    assert reply.choices[0].truncation == {"cause": "loop", "cut": "text", "limit": 96, "looping": True}
    assert reply.usage.completion_tokens == 96
    wait_until(lambda: served.gateway.replicas()[0]["in_flight"] == 0)


def test_a_stream_equals_the_unstreamed_reply(served):
    whole = served.chat(max_tokens=9)
    *chunks, last = served.chat(max_tokens=9, stream=True, stream_options={"include_usage": True})
    assert text_of(chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (37, whole.usage.completion_tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_characters_of_several_tokens_arrive_whole(served, stream):
    unit = "篇🦜"
    tokens = len(load_tokenizer(SMOLLM2).encode(unit).ids)
    assert tokens >= 5
    request = endless()
    request["messages"][-1]["content"] = unit * 6
    reply = served.chat(**request, max_tokens=tokens, stream=stream)
    assert (text_of(reply) if stream else reply.choices[0].message.content) == unit


@pytest.mark.parametrize(("stop", "expected"), [("Fra", "The capital of "), ("al of", "The capit")])
def test_a_stop_string_matches_inside_and_across_tokens(served, stop, expected):
    (choice,) = served.chat(stop=stop, max_tokens=12).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def test_a_seed_reproduces_and_another_differs(served):
    request = {"text": "Invent a word.", "temperature": 1.5, "max_tokens": 6}
    if first := served.unless_refused("seed", **request, seed=1):
        assert served.text(**request, seed=1) == first.choices[0].message.content != served.text(**request, seed=2)


def test_a_seed_reproduces_beside_a_greedy_request(served):
    if served.kind != "sglang":
        pytest.skip("only SGLang chooses its sampler for a whole batch")
    request = {"text": "Invent a word.", "temperature": 1.5, "max_tokens": 4, "seed": 1}
    alone = served.text(**request)
    with served.chat(**endless(), stream=True) as greedy:
        next(chunk for chunk in greedy if chunk.choices[0].delta.content)
        assert served.text(**request) == alone


def test_temperature_one_samples(served):
    request = {"model": "chat", "prompt": "A random word:", "temperature": 1, "max_tokens": 3, "n": 4}
    assert len({choice.text for choice in served.gateway.client.completions.create(**request).choices}) > 1


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", 1), ("top_p", 1e-9), ("min_p", 1.0), ("temperature", 1e-50)], ids=str
)
def test_the_narrowest_sampling_is_greedy(served, name, value):
    if reply := served.unless_refused(name, max_tokens=3, extra_body={"temperature": 2, name: value}):
        assert reply.choices[0].message.content == "The capital of"


@pytest.mark.parametrize("extra", [{"top_k": 2**31 - 1}, {"seed": -1}, {"seed": 2**63 - 1}], ids=str)
def test_values_at_the_edge_of_their_range_are_served(served, extra):
    if reply := served.unless_refused(next(iter(extra)), temperature=1, max_tokens=1, extra_body=extra):
        assert reply.usage.completion_tokens == 1


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_changes_the_reply(served, name):
    request = {"prompt": "red green red green red", "temperature": 0, "max_tokens": 6}
    response = served.gateway.post("/v1/completions", **request, **{name: 2})
    if name in REFUSED[served.kind]:
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    else:
        plain = served.gateway.post("/v1/completions", **request)
        assert response.json()["choices"][0]["text"] != plain.json()["choices"][0]["text"]


def test_logit_bias(served):
    if reply := served.unless_refused("logit_bias", logit_bias={token_id(" banana"): 100}, max_tokens=2):
        assert reply.choices[0].message.content == " banana banana"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_have_bytes_and_alternatives(served, stream):
    if reply := served.unless_refused("logprobs", logprobs=True, top_logprobs=3, max_tokens=3, stream=stream):
        choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
        assert [bytes(token.bytes) for token in tokens] == [b"The", b" capital", b" of"]
        for token in tokens:
            assert len(token.top_logprobs) == 3
            assert (token.top_logprobs[0].token, token.top_logprobs[0].logprob) == (token.token, token.logprob)
            assert 0.5 < sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1.001


def test_token_ids_go_in_and_come_out(served):
    prompt = load_tokenizer(SMOLLM2).encode("one, two, three, four, five, six").ids
    response = served.gateway.post("/v1/completions", prompt=prompt, max_tokens=2, temperature=0, return_token_ids=True)
    if "return_token_ids" in REFUSED[served.kind]:
        assert (response.status_code, response.json()["error"]["param"]) == (400, "return_token_ids")
    else:
        (choice,) = response.json()["choices"]
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt, [token_id(","), token_id(" seven")])


def test_cached_tokens_are_the_engines(served):
    has_cache = served.kind in ("vllm", "vllm-http", "sglang", "llamacpp")
    text = "Cache this. " * (50 if has_cache else 1)  # on a CPU, vLLM caches blocks of 128 tokens
    first, second = (served.chat(text, max_tokens=1).usage.prompt_tokens_details.cached_tokens for _ in range(2))
    assert (first or 0) < 128 <= second if has_cache else first is second is None
    *_, last = served.chat(text, max_tokens=1, stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens == second


def test_a_salt_keeps_caches_apart(served):
    has_salt = served.kind in ("vllm", "vllm-http", "sglang")

    def cached(salt):
        text = "Salt this. " * (40 if has_salt else 1)
        reply = served.unless_refused("cache_salt", text, max_tokens=1, extra_body={"cache_salt": salt, "priority": 1})
        return bool(reply and reply.usage.prompt_tokens_details.cached_tokens)

    assert [cached("a/b"), cached("a/b"), cached("c")] == [False, has_salt, False]


@pytest.mark.parametrize(("name", "value"), [("min_tokens", 10), ("ignore_eos", True)])
def test_a_reply_can_be_made_to_outlast_its_end(served, name, value):
    if reply := served.unless_refused(name, max_tokens=10, extra_body={name: value}):
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (10, "length")  # else it has 8


def test_a_stop_token_ends_the_reply(served):
    (choice,) = served.chat(max_tokens=6, extra_body={"stop_token_ids": [token_id(" of")]}).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital", "stop")


def test_a_stop_token_ends_a_reply_that_ignores_its_end(served):
    extra = {"ignore_eos": True, "stop_token_ids": [token_id(" of")]}
    if reply := served.unless_refused("ignore_eos", max_tokens=200, extra_body=extra):
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("The capital", 3)


@pytest.mark.parametrize("stream", [False, True])
def test_an_echoed_prompt_is_scored(served, stream):
    request = {"prompt": "one, two, three, cheese", "echo": True, "logprobs": 0, "max_tokens": 1, "stream": stream}
    if "logprobs" in REFUSED[served.kind]:
        assert served.gateway.post("/v1/completions", **request).json()["error"]["param"] in ("echo", "logprobs")
        return
    reply = served.gateway.client.completions.create(model="chat", **request)
    choice = (next(iter(reply)) if stream else reply).choices[0]
    assert choice.logprobs.tokens[:-1] == ["one", ",", " two", ",", " three", ",", " cheese"]
    first, *_, three, _, cheese, _ = choice.logprobs.token_logprobs
    assert first is None and three > -1 and cheese < -8


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("guided_choice", ['é "(1)"', "a.b \\ c-d"], r'é "\(1\)"|a\.b \\ c-d'),
        ("guided_regex", r"\d{2}-[a-c]", r"\d{2}-[a-c]"),
        ("guided_grammar", 'root ::= "x" digit digit\ndigit ::= [0-9]', r"x\d\d"),
    ],
    ids=["choice", "regex", "grammar"],
)
def test_a_constraint_is_enforced(served, name, value, pattern):
    if reply := served.unless_refused(name, max_tokens=20, extra_body={name: value}):
        assert re.fullmatch(pattern, reply.choices[0].message.content) and reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("grammar", ['start: "x" /[0-9]/', 'root ::= "x" | root [0-9]'], ids=["Lark", "left recursion"])
def test_a_grammar_that_an_engine_cannot_read_is_never_passed_over(served, grammar):
    response = served.gateway.post(guided_grammar=grammar, max_tokens=2)
    assert response.status_code == 400 or re.fullmatch(r"x\d*", response.json()["choices"][0]["message"]["content"])


PERSON = {
    "type": "object",
    "properties": {"age": {"enum": [30, 40]}, "phone": {"type": "string", "pattern": r"^\d{3}-\d$"}},
    "required": ["age", "phone"],
    "additionalProperties": False,
}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_grammar_check_passes_wherever_schemas_are_taken(served):
    (finding,) = (each for each in served.gateway.replicas()[0]["findings"] if each["check"] == "grammar")
    assert finding["status"] == ("not checked" if "json_schema" in REFUSED[served.kind] else "passed"), finding


def test_a_server_with_the_models_own_template_renders_as_we_do(served):
    def statuses():
        return [
            each["status"] for each in served.gateway.replicas()[0]["findings"] if each["check"] == "engine_template"
        ]

    expected = {kind: ["passed"] for kind in ("vllm-http", "sglang", "llamacpp", "tgi")}
    if not engines.REAL_TGI:  # the test server has no template
        expected["tgi"] = ["not checked"]
    wait_until(lambda: statuses() == expected.get(served.kind, []))


def test_a_schema_is_enforced(served):
    if reply := served.unless_refused("json_schema", response_format=json_schema(PERSON)):
        jsonschema.validate(json.loads(reply.choices[0].message.content), PERSON)
        assert reply.choices[0].finish_reason == "stop"


def test_json_object_is_enforced(served):
    request = {"response_format": {"type": "json_object"}, "max_tokens": 60}
    if "logit_bias" not in REFUSED[served.kind]:  # so that a small model soon closes it
        request["logit_bias"] = {token_id("}"): 10, token_id('"}'): 10}
    if reply := served.unless_refused("json_object", f"{FRANCE} Answer in JSON.", **request):
        assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_model_that_wants_only_whitespace_still_finishes(served):
    if {"logit_bias", "json_schema"} & REFUSED[served.kind]:
        pytest.skip("needs both a bias and a grammar")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    bias = {token_id("\n"): 100, token_id(" " * 8): 100}
    (choice,) = served.chat(response_format=json_schema(schema), logit_bias=bias, max_tokens=80).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"a": 1}, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_ends_at_its_budget_and_a_grammar_then_holds(served, stream):
    body = {"chat_template_kwargs": {"ponder": True}, "max_reasoning_tokens": 3, "max_tokens": 60, "temperature": 0}
    if "json_schema" not in REFUSED[served.kind] and not stream:
        body["response_format"] = json_schema(PERSON)
    response = served.gateway.post(messages=user(FRANCE), stream=stream, **body)
    parts = (
        [e["choices"][0]["delta"] for e in stream_events(response)[:-1]]
        if stream
        else [response.json()["choices"][0]["message"]]
    )
    thought, answer = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content"))
    assert len(load_tokenizer(SMOLLM2).encode(thought).ids) in (2, 3) and answer
    assert "reasoning_capped" in (response.text if stream else response.headers["x-gateway-notice"])
    if "response_format" in body:
        jsonschema.validate(json.loads(answer), PERSON)


def test_a_forced_tool_call_follows_its_schema(served):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    if reply := served.unless_refused("tools", tools=tools, tool_choice="required", parallel_tool_calls=False):
        (call,) = reply.choices[0].message.tool_calls
        assert (call.function.name, reply.choices[0].finish_reason) == ("weather", "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), parameters)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_the_generation(served, stream):
    """In processor time, which other load does not stretch: far less is spent than the 470 tokens would take."""
    if served.kind == "tgi" and engines.REAL_TGI:
        pytest.skip("the engine's process is out of sight")
    start = served.cpu_seconds()
    served.chat(**endless(), max_tokens=8)
    eight_tokens = served.cpu_seconds() - start

    body = {"model": "chat", "stream": stream, **endless(), "continue_final_message": True}
    del body["extra_body"]
    start = served.cpu_seconds()
    with closing(HTTPConnection(served.gateway.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
        wait_until(lambda: served.cpu_seconds() - start > eight_tokens, 120, "the generation to be under way")
    wait_until(lambda: served.gateway.replicas()[0]["in_flight"] == 0)

    def is_idle():
        before = served.cpu_seconds()
        time.sleep(0.4)
        return served.cpu_seconds() - before < 0.04

    wait_until(is_idle, 120)
    assert served.cpu_seconds() - start < 12 * eight_tokens
