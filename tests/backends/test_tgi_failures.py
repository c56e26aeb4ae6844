"""A grammar that raises in TGI's shard fails every request of its batch."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from llguidance import LLMatcher

from gateway.backends.tgi_failures import COMPILE_ERROR
from gateway.backends.tgi_grammar import grammar_refusal
from gateway.types.generation import Sampling
from tests.support.folders import load_prompter
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, one_model, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script
from tests.support.tgi_server import TgiServer

RAISING = [r"[^\s\S]", "x{0}", "(?:)", "\x04", r"[^\D0-9]", r"[^\Wa-zA-Z0-9_]"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with TgiServer() as tgi, TgiServer() as spare:
        config = one_model(tgi.backend(), spare.backend(name="spare", tier=1))
        with Gateway(tmp_path_factory.mktemp("failures"), config) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield gateway, tgi, spare


@pytest.fixture
def site(running):
    for tgi in running[1:]:
        tgi.requests.clear()
        tgi.batch_errors.clear()
        tgi.script = Script()
    running[0].wait_for_states("ready", "ready")
    return running


def under(gateway, regex, **body):
    return gateway.post(structured_outputs={"regex": regex}, **body)


@pytest.mark.parametrize("regex", RAISING)
def test_a_pattern_that_is_known_to_raise_is_never_sent(site, regex):
    gateway, tgi, spare = site
    assert "tgi fails on" in error_of(under(gateway, regex))["message"]
    assert not tgi.requests and not spare.requests


def test_a_schema_with_a_character_that_has_no_token_is_never_sent(site):
    gateway, tgi, _ = site
    schema = {"type": "object", "properties": {"a": {"const": "\U00040000"}}}
    assert "has no token" in error_of(gateway.post(structured_outputs={"json": schema}))["message"]
    assert not tgi.requests


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_raised_is_sent_once_and_to_no_other_replica(site, stream):
    gateway, tgi, spare = site
    regex = f"once {stream}"
    tgi.broken_grammars.add(regex)
    for _ in range(2):
        assert "not sent there again" in error_of(under(gateway, regex, stream=stream, n=4, max_tokens=9))["message"]
    assert (len(tgi.requests), len(spare.requests)) == (1, 0)


def test_the_innocent_of_a_failed_batch_are_tried_again_and_not_blamed(site):
    gateway, tgi, _ = site
    known, new, guilty = r"Hello\.", r"Hello\.+", "guilty"
    assert under(gateway, known).status_code == 200
    tgi.broken_grammars.add(guilty)
    tgi.say("Hello.", delay=0.3)
    with ThreadPoolExecutor() as threads:
        innocent = [threads.submit(gateway.post), *(threads.submit(under, gateway, each) for each in (known, new))]
        wait_until(lambda: tgi.running == 3)
        assert under(gateway, guilty).status_code == 400
        assert [each.result().json()["choices"][0]["message"]["content"] for each in innocent] == ["Hello."] * 3
    assert len(tgi.batch_errors) == 1 and gateway.events("backend_failed")
    assert [under(gateway, each).status_code for each in (known, new)] == [200, 200]


def test_a_lack_of_memory_is_not_blamed_on_a_new_grammar(site):
    gateway, tgi, _ = site
    tgi.script = Script(status=424)
    assert [under(gateway, r"Hello\.?").status_code for _ in range(2)] == [200, 200]


def test_the_advice_for_disabled_grammars_is_about_tgi(cleanup, start_gateway):
    tgi = cleanup.enter_context(TgiServer(grammar_support=False))
    message = error_of(under(start_gateway(one_model(tgi.backend())), "a"))["message"]
    assert "Start TGI without --disable-grammar-support" in message and "vllm" not in message


@pytest.mark.full
@pytest.mark.parametrize("regex", RAISING)
def test_the_test_server_raises_as_tgis_library_does(site, tgi_outlines, monkeypatch, regex):
    monkeypatch.setattr(site[2], "outlines", tgi_outlines)
    body = {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": regex}}}
    response = httpx.post(f"{site[2].url}/generate", json=body, timeout=60)
    assert response.status_code == 424 and COMPILE_ERROR.search(response.json()["error"])


@pytest.mark.full
def test_tgis_library_compiles_every_pattern_that_is_not_refused(tgi_outlines):
    vocabulary = load_prompter(SMOLLM2).vocabulary
    parts = [
        *"ab|()[]^-*+?.é\x04",
        "(?:",
        "[^",
        r"\d",
        r"\D",
        r"\w",
        r"\W",
        r"\s",
        r"\S",
        r"\.",
        "0-9",
        "{0}",
        "{2}",
        "{0,1}",
    ]
    generator, sent = random.Random(0), 0
    for _ in range(20_000):
        regex = "".join(generator.choices(parts, k=generator.randint(1, 6)))
        if not (
            LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(regex))
            or grammar_refusal(Sampling(regex=regex), vocabulary)
        ):
            sent += 1
            try:
                tgi_outlines.index(regex)
            except ValueError as error:
                pytest.fail(f"{regex!r}: {error}")
    assert sent > 1000
