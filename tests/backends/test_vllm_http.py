"""What the gateway sends to `vllm serve`, and how it reads a stream of it."""

import json
import subprocess

import pytest

from gateway.backends import create_backend
from gateway.backends.base import BackendContext, BackendError
from gateway.config.schema import BackendConfig
from gateway.types.generation import Generation, Sampling
from tests.support.engines import vllm_environment
from tests.support.process import one_model, stream_events
from tests.support.replies import error_of
from tests.support.scripted import Script, event

STRING = {"type": "string"}


def tokens(ids, finish=None):
    return event({"choices": [{"token_ids": ids, "finish_reason": finish}]})


def test_tokens_that_arrive_together_are_written_together(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    *together, alone = (tokens([id_]) for id_ in engine.encode(" one two three"))
    engine.script = Script(raw=[b"".join(together), alone + tokens([], "stop") + b"data: [DONE]\n\n"], delay=0.5)
    *chunks, _ = stream_events(gateway.post(stream=True))
    assert [text for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content"))] == [" one two", " three"]


def scored(id_, logprob):
    logprobs = {"token_logprobs": [logprob], "top_logprobs": [{f"token_id:{id_}": logprob}]}
    return event({"choices": [{"token_ids": [id_], "logprobs": logprobs}]})


def test_so_are_their_logprobs_up_to_a_stop_string(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    ids = engine.encode(" one two three four five")
    engine.script = Script(raw=[b"".join(scored(id_, -at) for at, id_ in enumerate(ids))])
    *chunks, _ = stream_events(gateway.post(stream=True, logprobs=True, stop=" four"))
    (choice,) = (chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["delta"].get("content"))
    assert choice["delta"]["content"] == " one two three"
    assert [token["logprob"] for token in choice["logprobs"]["content"]][:3] == [0, -1, -2]


@pytest.mark.parametrize(("text", "finish"), [(" one two", "length"), (" one<|im_end|>", "stop")])
def test_a_finish_in_an_event_of_its_own_loses_no_cached_tokens(start_engine, start_gateway, text, finish):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    prompt_tokens = gateway.chat().usage.prompt_tokens
    usage = event({"usage": {"prompt_tokens": prompt_tokens, "prompt_tokens_details": {"cached_tokens": 7}}})
    events = [*(tokens([id_]) for id_ in engine.encode(text)), tokens([], finish), usage, b"data: [DONE]\n\n"]
    engine.script = Script(raw=events, delay=0.02)
    *chunks, last = gateway.chat(stream=True, stream_options={"include_usage": True}, max_tokens=2 + (finish == "stop"))
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == (finish, 2)
    assert last.usage.prompt_tokens_details.cached_tokens == 7


@pytest.mark.parametrize(("timeout", "interval"), [(120, 16), (10, 5), (2, None)])
def test_only_a_reply_that_nobody_watches_comes_in_parts(start_engine, start_gateway, timeout, interval):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend(), routing={"token_timeout_seconds": timeout}))
    for body in ({}, {"stream": True}, {"stop": "@"}):
        assert gateway.post(**body).status_code == 200
    assert [request.get("stream_interval") for request in engine.requests] == [interval, None, None]


def numbers(count):
    return list(range(100, 100 + count))


def test_what_would_end_the_engine_is_never_sent(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    beyond = {
        "logit_bias": {"logit_bias": dict.fromkeys(numbers(1025), 1)},
        "stop_token_ids": {"stop_token_ids": numbers(128), "min_tokens": 1},
    }
    for parameter, body in beyond.items():
        reply = gateway.post(**body)
        assert (reply.status_code, error_of(reply)["param"], engine.requests) == (400, parameter, [])
    assert gateway.post(logit_bias=dict.fromkeys(numbers(1024), 1), stop_token_ids=numbers(128)).status_code == 200
    assert gateway.post(stop_token_ids=numbers(100), min_tokens=1).status_code == 200


def test_stop_ids_past_the_engines_limit_still_end_the_reply(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    gateway.post(stop_token_ids=numbers(128))
    sent = engine.requests[-1]["stop_token_ids"]
    assert len(sent) == 112 and set(engine.encode("<|im_end|>")) < set(sent)
    engine.script = Script(reply=[*engine.encode("Hello"), max(set(numbers(128)) - set(sent)), *engine.encode(" you")])
    (choice,) = gateway.chat(extra_body={"stop_token_ids": numbers(128)}).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello", "stop")


def sent_for(gateway, engine, value):
    schema = {"type": "object", "properties": {"a": value}, "required": ["a"]}
    engine.say('{"a": "ab"}')
    reply = gateway.post(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    return engine.requests[-1]["structured_outputs"]["structural_tag"], reply.headers.get("x-gateway-notice")


LENGTHS = [STRING | {"minLength": 1}, STRING | {"maxLength": 9}, {"type": ["string", "null"], "maxLength": 9}]


def test_the_client_is_told_where_the_grammar_differs_from_its_schema(start_engine, start_gateway):
    engine = start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    for value in LENGTHS:
        tag, notice = sent_for(gateway, engine, value)
        assert notice == "schema_relaxed" and "Length" not in tag
    tag, notice = sent_for(gateway, engine, STRING | {"pattern": "^a.+$"})
    assert notice == "schema_narrowed" and "^a.+$" in tag
    for exact in ({"minLength": 0}, {"enum": ["ab"], "maxLength": 2}, {"pattern": "^[a-z]+$"}):
        assert sent_for(gateway, engine, STRING | exact)[1] is None


XGRAMMAR = """
import json, sys, xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts
tags, texts = json.load(sys.stdin)
print(json.dumps([[accepts(xgrammar.Grammar.from_structural_tag(tag), text) for text in texts] for tag in tags]))
"""


@pytest.mark.full
def test_the_real_xgrammar_then_allows_escapes_and_no_raw_tab(start_engine, start_gateway):
    env, engine = vllm_environment(), start_engine()
    gateway = start_gateway(one_model(engine.backend()))
    tags = [sent_for(gateway, engine, value)[0] for value in LENGTHS]
    texts = [*(json.dumps({"a": f"a{each}b"}) for each in '\n"\\'), '{"a": "a\tb"}']
    command = [f"{env['VIRTUAL_ENV']}/bin/python", "-c", XGRAMMAR]
    printed = subprocess.check_output(command, input=json.dumps([tags, texts]), env=env, text=True)
    assert json.loads(printed.splitlines()[-1]) == [[True, True, True, False]] * len(LENGTHS)


async def test_a_server_that_is_too_old_is_told_the_version_that_it_needs(start_engine):
    engine = start_engine()
    backend = create_backend(BackendContext(BackendConfig(**engine.backend()), None, None, None))
    refusing = Script(status=400, raw=[b'{"message": "top_k must be -1 (disable), or at least 1, got 0."}'])
    for script in (refusing, Script(raw=[event({"choices": [{"text": "Hi"}]})])):
        engine.script = script
        with pytest.raises(BackendError) as caught:
            await anext(backend.generate(Generation(ids=[1], max_tokens=9, sampling=Sampling())))
        assert "vLLM 0.10.2 or later" in caught.value.summary and "top_k" not in caught.value.summary
    await backend.close()
