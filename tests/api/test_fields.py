"""No field is dropped in silence: it changes what the engine or the client gets, has a notice, or is refused.

GATEWAY_SEARCH_SECONDS makes the search for combinations take that long, from a new seed.
"""

import inspect
import json
import os
import random
import re
import time
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple, TypedDict

import cohere
import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from huggingface_hub import ChatCompletionInput, TextGenerationInput
from openai.types import EmbeddingCreateParams, completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params

from gateway.api.anthropic.messages import CountRequest, MessagesRequest
from gateway.api.http.no_effect import fields_of
from gateway.api.openai.chat import ChatRequest
from gateway.api.openai.completions import CompletionRequest
from gateway.api.openai.responses import InputTokensRequest, ResponseRequest
from gateway.api.openai.tokens import DetokenizeRequest, TokenizeRequest
from gateway.api.retrieval.embeddings import EmbeddingRequest
from gateway.api.retrieval.rerank import RerankRequest
from gateway.api.tgi.generate import GenerateRequest
from tests.api.bodies import CHAT, COMPLETION, MESSAGES, RERANK, RESPONSES, TGI
from tests.api.fields import cases, edited
from tests.support.folders import model_folder
from tests.support.process import Gateway, user
from tests.support.retrieval import CROSS_ENCODER, MINILM, copy_model
from tests.support.scripted import Script, ScriptedEngine
from tests.support.scripted_pooler import ScriptedPooler
from tests.support.vision import SeeingEngine, vision_folder

pytestmark = pytest.mark.full
SECONDS = float(os.environ.get("GATEWAY_SEARCH_SECONDS", 0))

# It has a place for all that a conversation can hold, so whatever does not reach the engine was lost in the gateway.
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\nCall in <tool_call></tool_call>:\n' + tools | tojson + '<|im_end|>\n' }}
{%- endif %}
{%- if reasoning_effort is defined %}{{ '<|im_start|>system\n' + reasoning_effort + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + (' ' + m.name if m.name else '') + '\n' }}
{%- if m.role == 'developer' %}Note: {% endif %}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}
{%- if m.tool_call_id %}{{ m.tool_call_id + ': ' }}{% endif %}
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}
{{- '<|see|><image><|seen|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}
{%- for call in m.tool_calls %}
{{- '<tool_call>\n' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}
{%- if m.tool_calls %}{{ '<|im_start|>ids\n' + m.tool_calls | map(attribute='id') | join + '<|im_end|>\n' if
loop.nextitem and m.content == 'So.' else '' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}{% endif %}"""
CALL = '<tool_call>\n{"name": "look", "arguments": {"a": 1}}\n</tool_call>'
REPLY = f"<think>\nLet me see.\n</think>\n\nA plum.{CALL}{CALL}"
LOOP = "Go round."
LONG = [*user("word " * 3000), {"role": "assistant", "content": "Yes."}, *user("Hi")]


def arguments_of(method):
    parameters = inspect.signature(method, eval_str=True).parameters
    names = parameters.keys() - {"self", "request_options"}
    return TypedDict("Arguments", {name: parameters[name].annotation for name in sorted(names)})


class Route(NamedTuple):
    path: str
    api: str
    shapes: tuple
    request: dict
    scenes: tuple = ()  # changes to the request, under which more fields can show an effect
    counts_for: str = ""  # the route whose prompt it counts


_SCENES = ({"stream": True}, {"stop": "plum"})
_TURNS = ({"messages": LONG}, {"messages": user(LOOP)})
_ANTHROPIC = (message_create_params.MessageCreateParamsStreaming, beta_params.MessageCreateParamsStreaming)
_COHERE = (arguments_of(cohere.Client.rerank), arguments_of(cohere.ClientV2.rerank))
_TGI = (TextGenerationInput, GenerateRequest)
ROUTES = {
    "chat": Route(
        "/v1/chat/completions",
        "chat",
        (chat_params.CompletionCreateParamsStreaming, ChatCompletionInput, ChatRequest),
        CHAT,
        _SCENES + _TURNS,
    ),
    "completions": Route(
        "/v1/completions",
        "completions",
        (completion_create_params.CompletionCreateParamsStreaming, CompletionRequest),
        COMPLETION,
        (*_SCENES, {"prompt": LOOP}, {"model": "with-bos"}),
    ),
    "responses": Route(
        "/v1/responses",
        "Responses",
        (response_create_params.ResponseCreateParamsStreaming, ResponseRequest),
        RESPONSES,
        (*_SCENES, {"input": LONG}, {"input": LOOP}),
    ),
    "input_tokens": Route(
        "/v1/responses/input_tokens",
        "Responses",
        (input_token_count_params.InputTokenCountParams, InputTokensRequest),
        RESPONSES,
        (*_SCENES, {"input": LONG}, {"input": LOOP}),
        "responses",
    ),
    "messages": Route("/v1/messages", "Messages", (*_ANTHROPIC, MessagesRequest), MESSAGES, _TURNS),
    "count_tokens": Route(
        "/v1/messages/count_tokens", "Messages", (MessageCountTokensParams, CountRequest), MESSAGES, _TURNS, "messages"
    ),
    "tokenize-chat": Route("/tokenize", "chat", (TokenizeRequest,), CHAT, _SCENES + _TURNS, "chat"),
    "tokenize-prompt": Route("/tokenize", "chat", (TokenizeRequest,), COMPLETION, ({"model": "with-bos"},)),
    "tokenize-embedder": Route("/tokenize", "chat", (TokenizeRequest,), COMPLETION | {"model": "embed"}),
    "tokenize-tgi": Route("/tokenize", "TGI", _TGI, {"inputs": "One two three four"}),
    "detokenize": Route("/detokenize", "detokenize", (DetokenizeRequest,), {"model": "chat", "tokens": [70, 71]}),
    "tgi": Route("/", "TGI", _TGI, TGI),
    "tgi-generate": Route("/generate", "TGI", _TGI, TGI),
    "tgi-stream": Route("/generate_stream", "TGI", _TGI, TGI),
    "embeddings": Route(
        "/v1/embeddings", "retrieval", (EmbeddingCreateParams, EmbeddingRequest), {"model": "embed", "input": "A b c d"}
    ),
    "rerank": Route("/v1/rerank", "retrieval", (*_COHERE, RerankRequest), RERANK),
}
# A field or `field=value`, and what else in a request already gives the client what that field asks for.
MOOT = {
    "fail_on_notice": "",  # whenever there is no notice. test_explaining.py gives it some
    "tool_choice.disable_parallel_tool_use": r"'type': '(tool|none)'",
    r"tools\b.*|parallel_tool_calls": r"tool_choice.*'(none|allowed_tools)'",
    # The scripted reply then has no call to forbid, or every tool is allowed. test_tool_choice.py forbids some.
    "tool_choice=.*'auto'.*'plum'.*": r"schema|json|regex|choice|grammar|'stop|\('tools',\)",
    r"tools\.(description|input_schema.*|strict)": r"'defer_loading'\), True",  # the model has not loaded the tool
    "exact_turns": r"\('(messages|input)',\)",  # no earlier reply is left. test_extension.py shows that none is kept
    # Two names for one thing, with the same value:
    "messages.content.(is_error|status)": r"'is_error'\), True|'status'\), 'failed'",
    "max_(completion_)?tokens|messages.reasoning(_content)?": "max_(completion_)?tokens|'reasoning(_content)?'",
    "output_config.effort": "'thinking'",
    "max_reasoning_tokens|thinking_token_budget": "max_reasoning_tokens|thinking_token_budget",
    # The model then writes no stop string, no second call, or no reasoning:
    "(parameters.)?stop(_sequences)?|.*parallel_tool.*": "schema|json|regex|choice|grammar|'stop|parallel_tool",
    "thinking.*|.*effort|(max|include)_reasoning.*": "'(none|minimal|assistant|add_generation_prompt)'",
    "include=.*encrypted_content.*": r"'include_reasoning',\), False",  # it is not encrypted, so it would show all
    r".*[._]id": "'(content|role)'",  # the template shows a call's id only beside one text
    r"top_n|max_tokens_per_doc|(parameters\.)?truncate.*": r"\('(documents|inputs?)',",  # the input is short
    # A reply that must be a call has no answer to constrain.
    r"response_format.*|text.*|structured_outputs.*|guided_.*|output_(config.)?format.*": (
        r"tool_choice.*'(required|any|tool|function|custom)'"
    ),
    # TGI's own rules:
    "parameters.do_sample": "temperature|top_[kp]",
    "parameters.details": "decoder_input_details",
}
_VARYING = re.compile(r'[0-9a-f]{24,}|"(call|toolu)_\w+"|"created(_at)?": ?\d+')
_ECHOED = ("text", "tools", "tool_choice", "truncation", "parallel_tool_calls", "instructions", "temperature", "top_p")


class Outcome(NamedTuple):
    status: int
    notices: frozenset
    reply: str
    sent: list  # to the engines

    @property
    def is_served_whole(self):
        return self.status == 200 and self.notices.isdisjoint({"parameter_ignored", "tool_dropped", "content_dropped"})


def without_echo(document):
    """A response repeats its request, and that is no effect."""
    is_response = document.get("object") == "response"
    return {name: value for name, value in document.items() if not (is_response and name in _ECHOED)}


class Search:
    def __init__(self, gateway, engines):
        self._gateway, self._engines = gateway, engines
        self._post = cache(self._post)
        self.cases = cache(self.cases)

    def _post(self, path, body):
        for engine in self._engines:
            engine.requests.clear()
        response = self._gateway.http.post(path, content=body)
        assert response.status_code not in (424, 500, 502, 503), (path, body, response.text)
        late = re.findall(r"^: x-gateway-notice: (.*)", response.text, re.MULTILINE)
        notices = frozenset(re.findall(r"\w+", " ".join([response.headers.get("x-gateway-notice", ""), *late])))
        notices |= set(re.findall("off", response.headers.get("x-gateway-turns", "")))
        documents = re.findall(r"^(?:data: )?([{\[][^D].*)", response.text, re.MULTILINE)
        reply = _VARYING.sub("", json.dumps([json.loads(each, object_hook=without_echo) for each in documents]))
        if "data: " in response.text and "generated_text" not in reply:  # chance decides which tokens share an event
            texts = re.findall(r'(?:text|content|delta|arguments|thinking|partial_json)": "((?:[^"\\]|\\.)*)"', reply)
            reply = str(sorted(set(re.findall(r'"\w+": (?:true|false)?', reply))) + sorted("".join(texts)))
        sent = sorted(json.dumps(each) for engine in self._engines for each in engine.requests)
        return Outcome(response.status_code, notices, reply, sent)

    def outcome(self, route, edits):
        return self._post(route.path, json.dumps(edited(route.request, edits)))

    def cases(self, name):
        route, found = ROUTES[name], {}
        assert self.outcome(route, ()).is_served_whole, self.outcome(route, ())
        for scene in scenes_of(route):  # or else every field would seem to have an effect
            assert self.outcome(route, scene) == self._post(route.path, f" {json.dumps(edited(route.request, scene))}")
        for shape in route.shapes:
            for case in cases(shape, route.request, lambda edits: self.outcome(route, edits).is_served_whole):
                found.setdefault(repr(case), case)
        return list(found.values())

    def is_silent(self, route, before, edit):
        if self.outcome(route, before) != self.outcome(route, (*before, edit)):
            return False
        if not route.counts_for:
            return True
        # A route that counts owes the same prompt as the route that generates, and nothing else.
        old, new = (self.outcome(ROUTES[route.counts_for], edits) for edits in (before, (*before, edit)))
        counts = {len(json.loads(each.sent[0])["prompt"]) for each in (old, new) if len(each.sent) == 1}
        return (old == new and old.status == 200) or (len(counts) > 1 and old.status == new.status)

    def dropped_values(self, name, case):
        route = ROUTES[name]
        scenes = [scene for scene in scenes_of(route) if case.path[:1] not in [path for path, _ in scene]]
        if is_moot(case, case.setup):
            return []
        silent = [
            value
            for value in case.values
            if not is_listed(route.api, case.name, value)
            and all(self.is_silent(route, scene + case.setup, (case.path, value)) for scene in scenes)
        ]
        has_default = is_choice(case.values) and not any(is_listed(route.api, case.name, v) for v in case.values)
        return [] if len(silent) == 1 and has_default else [value for value in silent if not is_kind(case, value)]


def scenes_of(route):
    return [tuple(((field,), value) for field, value in scene.items()) for scene in ({}, *route.scenes)]


def overlap(one, other):
    """Whether they are the same field, or one is inside the other."""
    return all(a == b for a, b in zip(one.path, other.path, strict=False))


def is_moot(case, others, value=None):
    fields = [field for field, beside in MOOT.items() if re.search(beside, str(others))]
    return any(re.fullmatch(field, f"{case.name}={value}" if "=" in field else case.name) for field in fields)


def is_kind(case, value):
    """It says only what kind of object this is, and that may be the default, or mean the same as another."""
    return case.path[-1] == "type" or (isinstance(value, dict) and value.keys() == {"type"})


def is_choice(values):
    """Whether these are all of a field's values, so that one of them is its default."""
    return len(values) > 1 and "plum" not in values and ["plum"] not in values


def is_listed(api, name, value):
    if isinstance(value, dict) and value and all(is_listed(api, f"{name}.{key}", value[key]) for key in value):
        return True
    patterns = (path.replace("*.", "*") for path, only in fields_of(api) if only in (None, value))
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    root = tmp_path_factory.mktemp("fields")
    seeing, with_bos = vision_folder(root, TEMPLATE), model_folder(root, "llama2", None)
    folders = [seeing, with_bos, copy_model(root / "embedder", MINILM), copy_model(root / "reranker", CROSS_ENCODER)]
    with SeeingEngine(seeing, context=2048) as chat, ScriptedEngine(with_bos, end="</s>") as plain:

        def script(body):
            prompt = chat.tokenizer.decode(body["prompt"], skip_special_tokens=False)
            if constraint := body.get("structured_outputs"):
                tool = re.search(r"enum\W+([a-z]\w+)", str(constraint))
                return Script(json.dumps({"name": tool[1]} if tool else {"a": 1}))
            if LOOP in prompt:
                return Script("And round and round it goes.<|im_start|> ", ends=False)
            return Script(REPLY.partition("</think>\n\n")[2] if prompt.endswith("</think>\n\n") else REPLY)

        chat.script = script
        with ScriptedPooler() as pooler:
            served = zip(("chat", "with-bos", "embed", "rerank"), folders, (chat, plain, pooler, pooler), strict=True)
            models = [{"name": name, "model": str(path), "backends": [on.backend()]} for name, path, on in served]
            with Gateway(root, {"models": models, "aliases": [{"name": "tgi", "to": "chat"}]}) as gateway:
                gateway.wait_for_states(*["ready"] * len(models))
                yield Search(gateway, (chat, plain, pooler))


@pytest.mark.parametrize("name", ROUTES)
def test_no_field_is_dropped_in_silence(search, name):
    dropped = {
        f"{'.'.join(map(str, case.path))} = {json.dumps(value)[:40]}"
        for case in search.cases(name)
        for value in search.dropped_values(name, case)
    }
    assert not dropped, "\n".join(sorted(dropped))


@pytest.mark.timeout(SECONDS + 420)
def test_no_field_silences_another(search):
    seed = random.randrange(2**32) if SECONDS else 0
    chance, deadline, rounds, found = random.Random(seed), time.monotonic() + SECONDS, 0, set()

    def with_effect(name):
        while True:
            case = chance.choice(search.cases(name))
            edit = case.path, chance.choice(case.values)
            outcome = search.outcome(ROUTES[name], (*case.setup, edit))
            # Most fields only have a notice, so few of those are taken.
            is_taken = outcome.is_served_whole or (outcome.status == 200 and chance.random() < 0.1)
            if is_taken and outcome != search.outcome(ROUTES[name], case.setup):
                return case, edit

    def silences(route, others, case, edit):
        before = (*(each for other, own in others for each in (*other.setup, own)), *case.setup)
        try:
            changes = edited(route.request, before) != edited(route.request, (*before, edit))
        except (LookupError, TypeError):  # one edit took away the place of another
            return False
        return changes and search.outcome(route, before).is_served_whole and search.is_silent(route, before, edit)

    while (rounds := rounds + 1) <= 100 or time.monotonic() < deadline:
        name = chance.choices(list(ROUTES), [len(search.cases(each)) for each in ROUTES])[0]
        route, drawn = ROUTES[name], [with_effect(name) for _ in range(chance.randint(2, 8))]
        case, edit = drawn.pop()
        others = [
            (c, e) for c, e in drawn if not overlap(c, case) and search.outcome(route, (*c.setup, e)).is_served_whole
        ]
        if (
            not silences(route, others, case, edit)
            or is_listed(route.api, case.name, edit[1])
            or is_kind(case, edit[1])
        ):
            continue
        for other in list(others):
            if silences(route, fewer := [each for each in others if each is not other], case, edit):
                others = fewer
        if not is_moot(case, [case.setup, *((other.setup, own) for other, own in others)], edit[1]):
            beside = {other.name: str(own[1])[:40] for other, own in others}
            found.add(f"{name}: {case.name} = {str(edit[1])[:40]} beside {beside}")
    print(f"seed {seed}, {rounds} rounds")
    assert not found, "\n".join(sorted(found))
