"""/v1/embeddings and /v1/rerank before a scripted engine, which shows what it was sent."""

import math
import subprocess
import sys

import cohere
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings

from tests.support.folders import edited, update
from tests.support.needs import ROOT, SMOLLM2
from tests.support.process import Gateway
from tests.support.replies import error_of
from tests.support.retrieval import CROSS_ENCODER, E5_PREFIXES, LONG, MINILM, QUERY, TEXTS, copy_model, story
from tests.support.scripted import ScriptedEngine
from tests.support.scripted_pooler import Faults, ScriptedPooler, vector_of

CLS, SEP = 101, 102
KEYS = [
    {"name": "admin", "key": "admin", "admin": True},
    {"name": "small", "key": "small", "models": ["embed"], "tokens_per_minute": 300},
]


@pytest.fixture(scope="module")
def _served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    embedder, reranker = copy_model(folder / "embedder", MINILM), copy_model(folder / "reranker", CROSS_ENCODER)
    untyped = copy_model(folder / "untyped", CROSS_ENCODER)
    update(untyped, "config.json", type_vocab_size=1, sbert_ce_default_activation_function=None)
    raw = copy_model(folder / "raw", MINILM)
    with edited(raw, "modules.json") as modules:
        modules.pop()
    with ScriptedPooler() as first, ScriptedPooler() as second, ScriptedEngine() as writer:
        one = {"model": str(embedder), "backends": [first.backend(name="first")]}
        both = [first.backend(name="first"), second.backend(name="second", tier=1)]
        models = [
            one | {"name": "embed", "backends": both, "routing": {"first_token_timeout_seconds": 3}},
            one | {"name": "cut", "long_inputs": "truncate", "prefixes": {"query": ""}, "matryoshka_dimensions": [128]},
            one | {"name": "prefixed", "prefixes": E5_PREFIXES},
            one | {"name": "raw", "model": str(raw), "prefixes": {"query": "Find: "}, "matryoshka_dimensions": [128]},
            one | {"name": "rerank", "model": str(reranker)},
            one | {"name": "untyped", "model": str(untyped)},
            {"name": "chat", "model": SMOLLM2, "backends": [writer.backend()]},
        ]
        aliases = [{"name": "search", "to": "prefixed", "defaults": {"input_type": "query"}}]
        with Gateway(folder, {"models": models, "aliases": aliases, "keys": KEYS}, key="admin") as gateway:
            yield gateway, first, second


@pytest.fixture
def gateway(_served):
    gateway, *engines = _served
    for engine in engines:
        engine.faults = Faults()
    gateway.wait_until_trusted()
    for engine in engines:
        engine.requests.clear()
    return gateway


@pytest.fixture
def engine(_served, gateway):
    return _served[1]


def embed(gateway, given, model="embed", **fields):
    return gateway.post("/v1/embeddings", model=model, input=given, **fields)


def rerank(gateway, documents, model="rerank", query=QUERY, **fields):
    return gateway.post("/v1/rerank", model=model, query=query, documents=documents, **fields)


def framed(engine, text):
    return engine.tokenizer.encode(text).ids


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_sdk_gets_a_vector_for_each_text_in_order(gateway, engine, options):
    reply = gateway.client.embeddings.create(model="embed", input=TEXTS, user="someone", **options)
    sent = [framed(engine, text) for text in TEXTS]
    assert engine.requests[0]["input"] == sent and len(sent[0]) == 3 and len(sent[-1]) > 128
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    assert [item.embedding for item in reply.data] == [pytest.approx(vector_of(ids), abs=1e-7) for ids in sent]
    assert (reply.model, reply.usage.total_tokens) == ("embed", sum(map(len, sent)))


def test_a_large_request_goes_in_batches_and_comes_back_whole(gateway, engine):
    texts = [f"number {n}" for n in range(150)] + [story(24)] * 40
    data = gateway.client.embeddings.create(model="raw", input=texts).data
    assert [item.embedding for item in data] == [vector_of(framed(engine, text), normalize=False) for text in texts]
    assert max(len(request["input"]) for request in engine.requests) == 64
    assert max(sum(map(len, request["input"])) for request in engine.requests) <= 8192


def test_a_typed_marker_stays_text_and_an_unknown_letter_is_reported(gateway, engine):
    assert "x-gateway-notice" not in embed(gateway, "A [SEP] b [CLS]").headers
    assert engine.requests[-1]["input"] == [framed(engine, "a [ sep ] b [ cls ]")]
    assert embed(gateway, "A 🦙").headers["x-gateway-notice"] == "characters_lost"


def test_an_input_beyond_the_trained_length_is_refused_though_the_engine_would_take_it(gateway, engine):
    error = error_of(embed(gateway, ["Hi", LONG]))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    assert f"has {len(framed(engine, LONG))} tokens" in error["message"] and "is 256 tokens" in error["message"]
    assert embed(gateway, "a " * 254).status_code == 200
    assert "has 257 tokens" in error_of(embed(gateway, "a " * 255))["message"]
    assert "more than" in error_of(embed(gateway, "word " * 10**6))["message"]
    assert "characters" in error_of(embed(gateway, " " * 10**6 + "end"))["message"]
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("model", "fields", "length"),
    [("cut", {}, 256), ("embed", {"truncate_prompt_tokens": -1}, 256), ("embed", {"truncate_prompt_tokens": 9}, 9)],
)
@pytest.mark.parametrize("form", ["text", "ids", "huge"])
def test_a_cut_keeps_the_separator_and_is_reported_and_counted(gateway, engine, model, fields, length, form):
    before, whole = gateway.metric("gateway_input_truncations_total", model=model), framed(engine, LONG)
    given = {"text": LONG, "ids": whole, "huge": f"{LONG} " * 200}[form]
    reply = embed(gateway, ["Hi", given], model, **fields)
    assert engine.requests[-1]["input"][1] == [*whole[: length - 1], SEP]
    assert reply.headers["x-gateway-notice"] == "input_truncated"
    assert [item.get("truncated") for item in reply.json()["data"]] == [None, True]
    assert reply.json()["usage"]["prompt_tokens"] == 3 + length
    assert gateway.metric("gateway_input_truncations_total", model=model) == before + 1


@pytest.mark.parametrize(
    ("model", "fields", "text", "sent", "notice"),
    [
        ("prefixed", {"input_type": "query"}, "Hi", "query: Hi", None),
        ("prefixed", {"input_type": "search_document"}, "Hi", "passage: Hi", None),
        ("search", {}, "Hi", "query: Hi", None),
        ("search", {"input_type": "passage"}, "Hi", "passage: Hi", None),
        ("prefixed", {}, "query: Hi", "query: Hi", None),
        ("prefixed", {}, "Hi", "Hi", "prefix_missing"),
        ("embed", {"input_type": "query"}, "Hi", "Hi", "prefix_missing"),
        ("embed", {"input_type": "search_document"}, "Hi", "Hi", "prefix_missing"),
        ("cut", {"input_type": "query"}, "Hi", "Hi", None),
        ("raw", {"input_type": "document"}, "Hi", "Hi", None),
    ],
)
def test_the_type_of_input_chooses_the_prefix(gateway, engine, model, fields, text, sent, notice):
    assert embed(gateway, text, model, **fields).headers.get("x-gateway-notice") == notice
    assert engine.requests[-1]["input"] == [framed(engine, sent)]


def test_the_ids_from_tokenize_give_the_texts_vector(gateway, engine):
    ids = gateway.post("/tokenize", model="search", prompt="Hello").json()["tokens"]
    assert ids == framed(engine, "query: Hello")
    assert embed(gateway, ids, "search").json()["data"] == embed(gateway, "Hello", "search").json()["data"]


def test_langchains_ids_get_an_error_that_names_the_fix(gateway, engine, monkeypatch):
    # OpenAI's vocabulary is a download. In this one every id is also one of the model's, which is the worst case.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(model="embed", base_url=f"{gateway.url}/v1", api_key="admin").embed_query("Hello")
    assert not engine.requests


def test_shorter_vectors_are_served_only_where_the_model_was_trained_for_them(gateway, engine):
    start = vector_of(framed(engine, TEXTS[1]), normalize=False)[:128]
    assert embed(gateway, TEXTS[1], "raw", dimensions=128).json()["data"][0]["embedding"] == start
    short = embed(gateway, TEXTS[1], "cut", dimensions=128).json()["data"][0]["embedding"]
    assert short == pytest.approx([each / math.hypot(*start) for each in start], abs=1e-6)
    assert len(embed(gateway, "Hi", dimensions=384).json()["data"][0]["embedding"]) == 384
    assert "can only be 384" in error_of(embed(gateway, "Hi", dimensions=128))["message"]
    assert "128 or 384" in error_of(embed(gateway, "Hi", "cut", dimensions=64))["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("embeddings", {"input": ""}, "input[0]"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a", []]}, "input[1]"),
        ("embeddings", {"input": ["a", None]}, "input[1]"),
        ("embeddings", {"input": [CLS, "a"]}, "input[1]"),
        ("embeddings", {"input": [CLS]}, "input[0]"),
        ("embeddings", {"input": [CLS, 10**30, SEP]}, "input[0]"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embeddings", {"input": "a", "input_type": "poem"}, "input_type"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("rerank", {"query": "", "documents": ["a"]}, "query"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents[0].text"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n"),
        ("rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ("rerank", {"query": "a", "documents": ["a", story(60)]}, "documents[1]"),
    ],
)
def test_a_bad_request_names_its_parameter(gateway, engine, path, fields, param):
    model = "embed" if path == "embeddings" else "rerank"
    assert error_of(gateway.post(f"/v1/{path}", model=model, **fields))["param"] == param
    assert not engine.requests


def test_the_wrong_route_names_the_right_one(gateway):
    for response, route in [
        (gateway.post(model="embed"), "/v1/embeddings"),
        (gateway.post("/v1/completions", model="rerank", prompt="Hi"), "/v1/rerank"),
        (embed(gateway, "Hi", "rerank"), "/v1/rerank"),
        (embed(gateway, "Hi", "chat"), "/v1/chat/completions"),
        (rerank(gateway, ["Hi"], "search"), "/v1/embeddings"),
    ]:
        assert error_of(response)["code"] == "wrong_route" and route in error_of(response)["message"]
    cards = {card.id: (card.task, card.max_model_len) for card in gateway.client.models.list()}
    assert [cards[name] for name in ("search", "rerank", "chat")] == [
        ("embed", 256),
        ("rerank", 512),
        ("generate", 8192),
    ]


def test_tgis_tokenize_is_not_for_a_model_that_embeds(gateway):
    reply = gateway.http.post("/tokenize", json={"inputs": "Hi", "parameters": {"adapter_id": "embed"}})
    assert reply.status_code == 422 and "/v1/embeddings" in reply.json()["error"]


def test_coheres_first_client_gets_the_best_documents(gateway):
    documents = ["Nothing", {"text": "People live in Berlin", "title": "A"}, "Berlin"]
    client = cohere.Client("admin", base_url=gateway.url)
    results = client.rerank(model="rerank", query=QUERY, documents=documents, top_n=2, return_documents=True).results
    found = [(result.index, result.relevance_score, result.document.text) for result in results]
    assert found == [(1, 2, "People live in Berlin"), (2, -1, "Berlin")]


def test_a_model_without_token_types_is_sent_ids_and_gets_its_sigmoid(gateway, engine):
    (result,) = rerank(gateway, ["Berlin"], "untyped").json()["results"]
    assert engine.requests[-1]["input"] == [engine.tokenizer.encode(QUERY, "Berlin").ids]
    assert result["relevance_score"] == pytest.approx(1 / (1 + math.exp(2)))


@pytest.mark.parametrize(("query", "document"), [(QUERY, LONG), (LONG, "Größe [SEP]"), (LONG, story(50)), (LONG, LONG)])
def test_an_engine_that_takes_text_gets_the_text_of_the_cut_pair(gateway, engine, query, document):
    reply = rerank(gateway, [document], query=query, truncate_prompt_tokens=100)
    assert reply.json()["results"][0]["truncated"] and reply.json()["usage"]["total_tokens"] == 100
    sent = engine.tokenizer.encode(*engine.requests[-1]["queries"], *engine.requests[-1]["documents"]).ids
    cutter = type(engine.tokenizer).from_str(engine.tokenizer.to_str())
    cutter.enable_truncation(100)
    assert sent == cutter.encode(query, document.replace("[SEP]", "[ SEP ]")).ids


@pytest.mark.parametrize(
    "faults",
    [
        Faults(status=500),
        Faults(status=429),
        Faults(delay=30),
        Faults(miscount=-1),
        Faults(edit=lambda vectors: vectors[:-1]),
        Faults(edit=lambda vectors: [each[:100] for each in vectors]),
        Faults(edit=lambda vectors: [[math.nan, *each[1:]] for each in vectors]),
    ],
    ids=["error", "busy", "stall", "cut", "missing", "short", "nan"],
)
def test_another_replica_takes_over_from_one_that_fails_or_answers_wrongly(gateway, engine, faults):
    def counts():
        names = [("failovers", "first"), ("tokens", "first"), ("tokens", "second")]
        return [gateway.metric(f"gateway_{name}_total", model="embed", backend=backend) for name, backend in names]

    engine.faults, before = faults, counts()
    reply = embed(gateway, ["Hi", "Ho"])
    assert reply.headers["x-gateway-backend"] == "second" and reply.json()["usage"]["prompt_tokens"] == 6
    assert reply.json()["data"][1]["embedding"] == pytest.approx(vector_of(framed(engine, "Ho")))
    assert [after - was for after, was in zip(counts(), before, strict=True)] == [faults.status != 429, 0, 6]


def test_keys_and_their_limits_apply(gateway):
    def status(key, model, text):
        body = {"model": model, "input": text}
        return gateway.http.post("/v1/embeddings", json=body, headers={"authorization": f"Bearer {key}"}).status_code

    assert [status("wrong", "embed", "Hi"), status("small", "cut", "Hi")] == [401, 404]
    assert [status("small", "embed", "a " * 248) for _ in range(2)] == [200, 429]
    assert gateway.metric("gateway_key_tokens_total", key="small", model="embed") == 250


def test_helm_test_asks_each_model_by_its_own_route(gateway):
    environment = {"GATEWAY_URL": gateway.url, "GATEWAY_KEY": "admin"}
    printed = subprocess.check_output([sys.executable, ROOT / "helm/files/helm_test.py"], env=environment, text=True)
    assert {"embed: 384 dimensions", "rerank: score -2.00", "chat: 'Hello.'"} <= set(printed.splitlines())
