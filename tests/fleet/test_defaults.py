"""A request's own value, then its alias's defaults, then the model's, then generation_config.json."""

import pytest
from msgspec.structs import replace

from gateway.api.anthropic.messages import MessagesRequest
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.responses import ResponseRequest
from gateway.api.retrieval.embeddings import EmbeddingRequest
from gateway.api.tgi.generate import GenerateRequest, _Parameters
from gateway.config.load import parse
from gateway.config.schema import Defaults
from gateway.model.generation_config import read_defaults
from gateway.pipeline.defaults import RESOLVED_APART, with_defaults
from gateway.types.errors import SetupError
from tests.support.folders import load_prompter, model_folder, write
from tests.support.process import Gateway, run_command, user
from tests.support.replies import tool
from tests.support.scripted import Script, ScriptedEngine

RECOMMENDED = {"do_sample": True, "temperature": 0.6, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}
NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
DEFAULTS = {
    "plain": None,
    "chat": {"generation_config": True, "temperature": 0.3, "max_tokens": 4},
    "quiet": NO_THINKING,
    "eager": {"chat_template_kwargs": {"enable_thinking": True}},
    "lazy": {"reasoning_effort": "none"},
}
JSON, REGEX = {"response_format": {"type": "json_object"}}, {"structured_outputs": {"regex": "a"}}
ROUTES = {"/v1/chat/completions": {}, "/v1/completions": {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("defaults")
    folder = model_folder(root, "byte-level", "Qwen3-0.6B")
    write(folder, "generation_config.json", RECOMMENDED)
    with ScriptedEngine(folder) as engine:
        engine.script = Script("Hello there.", ends=False)
        model = {"model": str(folder), "backends": [engine.backend()], "max_output_tokens": 8}
        config = {"models": [model | {"name": name, "defaults": defaults} for name, defaults in DEFAULTS.items()]}
        config["aliases"] = [
            {"name": "narrow", "to": "chat", "defaults": {"top_k": 5, "temperature": 0.1}},
            {"name": "as-published", "to": "plain", "defaults": {"generation_config": True}},
            {"name": "unpublished", "to": "chat", "defaults": {"generation_config": False}},
            {"name": "capped", "to": "plain", "defaults": {"max_reasoning_tokens": 0}},
            {"name": "stopping", "to": "plain", "defaults": {"stop": ["there"], "seed": 7}},
            {"name": "trimming", "to": "plain", "defaults": {"trim_history": True}},
            {"name": "json", "to": "plain", "defaults": {"response_format": {"type": "json_object"}}},
            {"name": "quick", "to": "eager", "defaults": {"reasoning_effort": "none"}},
        ]
        with Gateway(root, config) as gateway:
            gateway.wait_for_states(*["ready"] * len(DEFAULTS))
            yield gateway, engine


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"model": "plain"}, NEUTRAL),
        ({}, {"temperature": 0.3, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.1}),
        ({"top_p": None, "top_k": -1}, {"temperature": 0.3, "top_p": 0.8, "top_k": 0}),
        (NEUTRAL, NEUTRAL),
        ({"model": "narrow"}, {"temperature": 0.1, "top_p": 0.8, "top_k": 5}),
        ({"model": "narrow", **NEUTRAL}, NEUTRAL),
        ({"model": "as-published"}, {"temperature": 0.6, "top_k": 20}),
        ({"model": "unpublished"}, NEUTRAL | {"temperature": 0.3}),
        ({"temperature": 0}, {"temperature": 0, "top_p": 1}),
    ],
)
def test_the_engine_gets_the_nearest_value(served, path, body, expected):
    gateway, engine = served
    assert gateway.post(path, **ROUTES[path], **body).status_code == 200
    assert {name: engine.requests[-1][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("asked", "limit", "cause"), [(None, 4, "configured_limit"), (6, 6, "request_limit"), (9, 8, "configured_limit")]
)
def test_a_default_limit_is_not_blamed_on_the_request(served, asked, limit, cause):
    truncation = served[0].post(max_tokens=asked).json()["choices"][0]["truncation"]
    assert (truncation["limit"], truncation["cause"]) == (limit, cause)


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({"model": "plain"}, True),
        ({"model": "quiet"}, False),
        ({"model": "quiet", "chat_template_kwargs": {"other": 1}}, False),
        ({"model": "quiet", "reasoning_effort": "medium"}, True),
        ({"model": "eager", "reasoning_effort": "none"}, False),
        ({"model": "eager", **NO_THINKING}, False),
        ({"model": "quick"}, False),
        ({"model": "quick", "reasoning_effort": "medium"}, True),
        ({"model": "lazy"}, False),
        ({"model": "lazy", "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_serving_and_tokenize_render_with_the_same_defaults(served, body, thinks):
    gateway, engine = served
    assert gateway.post(**body).status_code == 200
    assert ("</think>" not in engine.last_prompt) == thinks
    assert gateway.post("/tokenize", messages=user("Hi"), **body).json()["tokens"] == engine.requests[-1]["prompt"]


def test_a_response_repeats_the_values_that_were_used(served):
    response = served[0].client.responses.create(model="narrow", input="Hi", top_p=0.5)
    assert (response.temperature, response.top_p) == (0.1, 0.5)


def test_a_default_cap_on_reasoning_yields_to_the_requests(served):
    gateway, engine = served
    for cap, thinks in ((None, False), (100, True)):
        assert gateway.post(model="capped", max_reasoning_tokens=cap).status_code == 200
        assert ("</think>" not in engine.last_prompt) == thinks


def test_the_tokens_command_applies_them_too(served):
    gateway, _ = served
    count = gateway.post("/tokenize", messages=user("Hi"), model="quick").json()["count"]
    shown = run_command("tokens", "--config", gateway.config_path, "--model", "quick", "Hi").stdout
    assert "</think>" in shown and f"\n{count} tokens" in shown


def test_the_publishers_file_is_read_as_transformers_reads_it(tmp_path):
    folder = model_folder(tmp_path, "byte-level", "Qwen3-0.6B")
    write(folder, "generation_config.json", {"do_sample": False, "top_k": None, "max_new_tokens": 9, "num_beams": 1})
    defaults = read_defaults(load_prompter(folder).files)
    assert (defaults.temperature, defaults.top_k, defaults.max_tokens) == (0, None, 9)
    write(folder, "generation_config.json", {"top_p": 80})
    with pytest.raises(SetupError, match=r"`top_p` in generation_config\.json"):
        read_defaults(load_prompter(folder).files)


NOT_SETTINGS = {
    "the question": """model adapter_id messages prompt input inputs parameters system instructions suffix tools
        previous_response_id add_generation_prompt continue_final_message unfinished_ids add_special_tokens
        truncate cache_salt metadata""",
    "the shape of the reply, which its client must expect": """stream stream_options n best_of echo logprobs
        top_logprobs top_n_tokens return_token_ids return_full_text details decoder_input_details include
        return_token_strs encoding_format diagnostics prompt_cache_options""",
    "another name for a setting": """max_completion_tokens max_output_tokens max_new_tokens stop_sequences do_sample
        truncation reasoning thinking thinking_token_budget text output_config output_format grammar
        guided_json guided_regex guided_choice guided_grammar""",
    "a key of its own sets it": "store truncate_prompt_tokens",
}
# A value for each setting, and the one that undoes it.
VALUES = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "typical_p"), (0.5, 1)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), (0.5, 0)),
    **dict.fromkeys(("top_k", "seed", "min_tokens", "priority", "max_reasoning_tokens"), (7, 0)),
    **dict.fromkeys(("stop_loops", "trim_history", "ignore_eos", "watermark"), (True, False)),
    **dict.fromkeys(("include_stop_str_in_output", "skip_special_tokens"), (True, False)),
    **dict.fromkeys(("exact_turns", "parallel_tool_calls", "include_reasoning"), (False, True)),
    "stop": ("END", []),
    "tool_choice": ("none", "auto"),
    "structured_outputs": ({"choice": ["a", "b"]}, {"regex": "c"}),
    "stop_token_ids": ([5], []),
    "logit_bias": ({"5": -100}, {}),
    "response_format": ({"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}, {"type": "text"}),
}


def test_defaults_lack_no_setting_of_any_request():
    shapes = (ChatRequest, CompletionRequest, ResponseRequest, MessagesRequest, _Parameters, EmbeddingRequest)
    fields = {name for shape in (*shapes, GenerateRequest) for name in shape.__struct_fields__}
    assert fields - {*Defaults.__struct_fields__} == {*" ".join(NOT_SETTINGS.values()).split()}


@pytest.mark.parametrize("name", [name for name in Defaults.__struct_fields__ if name not in RESOLVED_APART])
def test_a_default_gives_the_job_of_a_request_that_sets_it_and_yields_to_any_value(name):
    def job(*layers, **fields):
        shape, body = GenerateRequest, {"inputs": "Hi", "parameters": {"do_sample": True} | fields}
        if name in ChatRequest.__struct_fields__:
            shape, body = ChatRequest, {"model": "m", "messages": user("Hi"), "tools": [tool("tick")]} | fields
        asked = shape.read(body, print).to_job(0)
        filled = with_defaults(asked, [parse({name: value}, Defaults) for value in layers])
        return replace(filled, given=(), schema_parameter="")

    value, neutral = VALUES[name]
    assert job(value) == job(value, neutral) == job(**{name: value}) != job()
    assert job(value, **{name: neutral}) == job(**{name: neutral})


@pytest.mark.parametrize(
    ("asked", "layers", "expected"),
    [
        ({}, [REGEX, JSON], (None, "a")),
        ({}, [JSON, REGEX], ({"type": "object"}, None)),
        ({"response_format": {"type": "text"}}, [REGEX], (None, None)),
        ({"guided_choice": ["b"]}, [REGEX], (None, None)),
    ],
)
def test_only_the_nearest_form_of_an_answer_counts(asked, layers, expected):
    job = ChatRequest.read({"model": "m", "messages": user("Hi")} | asked, print).to_job(0)
    sampling = with_defaults(job, [parse(layer, Defaults) for layer in layers]).sampling
    assert (sampling.schema, sampling.regex) == expected


@pytest.mark.parametrize(
    ("defaults", "problem"),
    [
        ({"n": 2}, "only a request can set `n`. It changes the shape"),
        ({"top_logprobs": 2}, "only a request can set `top_logprobs`"),
        (JSON | REGEX, "an answer has one form"),
        ({"structured_outputs": {}}, "exactly one of"),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, "tool_choice: Expected `str"),
    ],
)
def test_what_cannot_be_a_default_is_refused_with_the_reason(defaults, problem):
    with pytest.raises(SetupError, match=problem):
        parse(defaults, Defaults)


@pytest.mark.parametrize(
    ("path", "body", "no_stop"),
    [
        *((path, body, {"stop": []}) for path, body in ROUTES.items()),
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 8}, {"stop_sequences": []}),
    ],
)
def test_a_default_stop_and_seed_hold_on_every_protocol(served, path, body, no_stop):
    gateway, engine = served
    engine.script, before = Script("a there"), engine.script
    try:
        stopped, whole = (gateway.post(path, model="stopping", **body, **each) for each in ({}, no_stop))
    finally:
        engine.script = before
    assert '"a "' in stopped.text and '"a there"' in whole.text and engine.requests[-1]["seed"] == 7


def test_responses_undo_a_default_by_their_own_names(served):
    gateway, engine = served
    turns = [*user("7 " * 9000), {"role": "assistant", "content": "7"}, *user("Hi")]
    for body, status in (({}, 200), ({"truncation": "disabled"}, 400)):
        assert gateway.post("/v1/responses", model="trimming", input=turns, **body).status_code == status
    for body, is_json in (({}, True), ({"text": {"format": {"type": "text"}}}, False)):
        engine.requests.clear()
        gateway.post("/v1/responses", model="json", input="Hi", reasoning={"effort": "none"}, **body)
        assert ("structured_outputs" in engine.requests[-1]) == is_json
