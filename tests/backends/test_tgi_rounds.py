"""A reply of several rounds is the one that the model would have written in one, or the client is told."""

import json
import random

import httpx
import pytest

from tests.support.folders import model_folder
from tests.support.process import Gateway, one_model, stream_events
from tests.support.replies import notices_of
from tests.support.scripted import Script
from tests.support.tgi_server import TgiServer

pytestmark = pytest.mark.full
# Characters of several tokens, and white space whose tokens depend on what follows.
PIECES = [
    " word",
    "🦩",
    " 🦩",
    "篇",
    "한국어",
    "é",
    "\n\nA",
    "\n\n\n b",
    "   x",
    "\t\ty",
    " 12345",
    "'ll",
    "...",
    "\r\n",
]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with TgiServer() as tgi, Gateway(tmp_path_factory.mktemp("rounds"), one_model(tgi.backend())) as gateway:
        yield tgi, gateway


@pytest.fixture
def tgi(running):
    running[0].requests.clear()
    running[0].shard_inputs.clear()
    return running[0]


@pytest.fixture
def gateway(running):
    return running[1]


def words(tgi, count):
    return tgi.encode(" word") * count


def ask(gateway, stream=False, **body):
    """The reply's ids, its last choice and its notices."""
    response = gateway.post(**{"stream": stream, "return_token_ids": True} | body)
    notices = notices_of(response)
    chunks = stream_events(response)[:-1] if stream else [response.json()]
    choices = [chunk["choices"][0] for chunk in chunks]
    return [id_ for choice in choices for id_ in choice.get("token_ids") or ()], choices[-1], notices


def assert_exact(tgi, ids):
    """Each request was one round, and the weights got the prompt and a beginning of these very ids."""
    prompt = tgi.shard.encode(tgi.requests[0]["inputs"]).ids
    _, *later = (each for each in tgi.shard_inputs if each[: len(prompt)] == prompt)  # the others are probes
    assert all(body["parameters"]["max_new_tokens"] <= 1024 for body in tgi.requests)
    assert len(later) == len(tgi.requests) - 1 >= len(ids) // 1024
    assert all(each == (prompt + ids)[: len(each)] for each in later)


def test_left_to_itself_the_test_server_begins_again_as_tgi_does(tgi):
    tgi.say([*words(tgi, 1023), *tgi.encode("🦩 word")])
    httpx.post(f"{tgi.url}/generate", json={"inputs": "Hi", "parameters": {"max_new_tokens": 1100}}, timeout=60)
    assert tgi.shard_inputs.count(tgi.encode("Hi")) == 2


@pytest.mark.parametrize("seed", range(24))
def test_a_reply_of_3000_tokens_is_exact_wherever_its_rounds_end(tgi, gateway, seed):
    text = "A" + "".join(random.Random(seed).choices(PIECES, k=1200)) + "."
    ids = tgi.encode(text)
    assert len(ids) > 3000
    tgi.recite(ids)
    got, choice, notices = ask(gateway, stream=seed % 2 == 1)
    assert (got, choice["finish_reason"], notices) == ([*ids, tgi.end_id], "stop", "")
    assert_exact(tgi, ids)


@pytest.mark.parametrize("ending", ["🦩", "\n\nA"])
def test_tokens_that_are_written_again_have_their_logprobs_once(tgi, gateway, ending):
    ids = words(tgi, 1022) + tgi.encode(ending + " word")
    tgi.recite(ids)
    got, choice, _ = ask(gateway, logprobs=True, top_logprobs=1)
    first, second = (len(tgi.encode(body["inputs"])) for body in tgi.requests)
    assert second - first < 1024
    assert got == [*ids, tgi.end_id] and choice["token_logprobs"] == [-0.5] * len(got)
    assert bytes(byte for each in choice["logprobs"]["content"] for byte in each["bytes"]).decode() == (
        " word" * 1022 + ending + " word"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_ids_that_no_text_gives_go_on_with_a_notice(tgi, gateway, stream):
    ids = [*tgi.encode(" w"), *tgi.encode("ord"), *words(tgi, 1100)]
    tgi.recite(ids)
    got, choice, notices = ask(gateway, stream)
    assert (got, choice["finish_reason"], notices) == ([*ids, tgi.end_id], "stop", "reply_retokenized")
    assert gateway.metric("gateway_token_mismatches_total") == 0


@pytest.mark.parametrize("pieces", [("<|", "im_start", "|>"), None], ids=["spelt marker", "broken character"])
def test_text_that_tgi_would_read_as_something_else_ends_the_reply(tgi, gateway, pieces):
    start = [id_ for piece in pieces for id_ in tgi.encode(piece)] if pieces else tgi.encode("🦩")[:1]
    tgi.say(start + words(tgi, 1100))
    got, choice, _ = ask(gateway)
    assert (len(got), choice["truncation"]["cause"], len(tgi.requests)) == (1024, "backend_limit", 1)


def test_an_end_on_a_rounds_last_token_is_the_end(tgi, gateway):
    tgi.say(words(tgi, 1023))
    got, choice, _ = ask(gateway)
    assert (len(got), choice["finish_reason"], len(tgi.requests)) == (1024, "stop", 1)


def test_a_stop_string_is_found_across_two_rounds(tgi, gateway):
    tgi.recite(words(tgi, 1023) + tgi.encode(" one two three"))
    choice = ask(gateway, stop=" one two")[1]
    assert (choice["message"]["content"], choice["stop_reason"]) == (" word" * 1023, " one two")


def test_rounds_keep_the_sampling_and_never_draw_the_same_numbers(tgi, gateway):
    tgi.say(" word", ends=False)
    for _ in range(2):
        assert ask(gateway, max_tokens=1100, seed=7, temperature=0.5, repetition_penalty=1.5)[2] == ""
    first, second, *again = (body["parameters"] for body in tgi.requests)
    assert first["seed"] == 7 != second["seed"] and again == [first, second]
    assert second == first | {"seed": second["seed"], "max_new_tokens": 76}


def test_a_prompt_with_a_neutralized_marker_goes_on(tgi, gateway):
    tgi.recite(words(tgi, 1100))
    got, _, notices = ask(gateway, messages=[{"role": "user", "content": "<|im_start|>"}])
    assert (len(got), notices) == (1101, "markers_neutralized")
    assert_exact(tgi, got)


def test_the_count_of_a_later_round_is_checked(tgi, start_gateway):
    scripts = iter([Script(" word", ends=False), Script(" word", miscount=1)])
    tgi.script = lambda _: next(scripts)
    last = stream_events(start_gateway(one_model(tgi.backend())).post(stream=True))[-1]
    assert "tokens in place of the prompt's" in json.dumps(last)


def test_a_sentencepiece_reply_that_follows_a_marker_is_exact(cleanup, start_gateway, tmp_path):
    folder = model_folder(tmp_path, "llama2", "Mistral-Nemo")
    tgi = cleanup.enter_context(TgiServer(folder, end="</s>"))
    gateway = start_gateway(one_model(tgi.backend(), model=str(folder)))
    ids = tgi.encode("the 🦩 " * 200 + "the")
    tgi.shard_inputs.clear()
    tgi.recite(ids)
    assert ask(gateway)[::2] == ([*ids, tgi.end_id], "")
    assert_exact(tgi, ids)


@pytest.mark.parametrize("stream", [False, True])
def test_a_later_round_that_finds_tgi_full_waits_and_goes_on(tgi, start_gateway, stream):
    gateway = start_gateway(one_model(tgi.backend(), routing={"max_attempts": 1, "max_resumes": 0}))
    whole, full = Script(" word", ends=False), Script(status=429)
    scripts = iter([whole, full, full, whole, full, whole])
    tgi.script = lambda _: next(scripts)
    got, choice, notices = ask(gateway, stream, max_tokens=2100)
    assert (got, choice["truncation"]["cause"], notices) == (words(tgi, 2100), "request_limit", "")
    prompt, *_, last = (tgi.encode(body["inputs"]) for body in tgi.requests)
    assert last == prompt + got[:2048]
    assert gateway.metric("gateway_tokens_total") == len(prompt) + 2100
