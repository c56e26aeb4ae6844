"""Slow templates, huge pictures and huge replies, against a gateway that has 2 GB. None holds up the others."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import capped_gateway, user, wait_until
from tests.support.replies import error_of
from tests.support.scripted import Script, ScriptedEngine
from tests.support.sockets import open_request
from tests.support.vision import SeeingEngine, picture, turn, vision_folder

pytestmark = pytest.mark.full
# Its time grows with the fourth power of the number of messages.
SLOW = (
    "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% for d in messages %}{% endfor %}"
    "{% endfor %}{% endfor %}<|im_start|>{{ a.role }}\n{{ a.content * (times or 1) }}<|im_end|>{% endfor %}"
)
TURNS = [{"role": ("user", "assistant")[at % 2], "content": "a"} for at in range(301)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("slow")
    (root / "slow.jinja").write_text(SLOW)
    folder = vision_folder(root)
    with ScriptedEngine(context=2**16) as engine, SeeingEngine(folder, patch=1024) as seeing:
        models = [
            {"name": "chat", "model": SMOLLM2, "backends": [engine.backend(max_concurrency=128)]},
            {
                "name": "slow",
                "model": SMOLLM2,
                "chat_template": str(root / "slow.jinja"),
                "backends": [engine.backend()],
            },
            {"name": "sees", "model": str(folder), "backends": [seeing.backend()]},
        ]
        keys = [{"name": "none", "key": "none", "admin": True}, {"name": "flood", "key": "flood"}]
        with capped_gateway(root, {"models": models, "keys": keys}) as gateway:
            gateway.wait_for_states(*["ready"] * 3)
            yield gateway, engine


def test_a_slow_template_leaves_the_loop_and_ends_with_its_client(site):
    gateway, _ = site
    process = psutil.Process(gateway.process.pid)
    with open_request(gateway, key="flood", model="slow", messages=TURNS):
        wait_until(lambda: process.cpu_percent(0.2) > 20)
        assert gateway.chat().choices[0].message.content == "Hello."
        assert not [event for event in gateway.events("request") if event["key"] == "flood"]
    wait_until(lambda: process.cpu_percent(0.2) < 10, 5)


def test_a_slow_template_has_a_deadline(site):
    gateway, _ = site
    assert gateway.post(model="slow", messages=TURNS[:41]).status_code == 200  # too slow for the loop alone
    assert error_of(gateway.post(model="slow", messages=TURNS))["code"] == "template_timeout"
    assert "too large" in error_of(gateway.post(model="slow", chat_template_kwargs={"times": 10**10}))["message"]


def test_small_files_of_huge_pictures_are_decoded_in_turn(site):
    gateway, _ = site
    huge = picture((7000, 7000), kind="WEBP", lossless=True, method=0)
    with ThreadPoolExecutor(4) as threads:
        headers = [{"authorization": f"Bearer {key}"} for key in ("none", "flood") * 2]
        body = {"model": "sees", "messages": [turn(huge)]}
        replies = threads.map(lambda each: gateway.http.post("/tokenize", json=body, headers=each), headers)
        assert [reply.status_code for reply in replies] == [200] * 4
    for options in ({"lossless": True}, {}, {"exif": b"Exif\0\0II*\0\x08\0\0\0\0\0"}):  # its three kinds of header
        assert gateway.post(model="sees", messages=[turn(picture((40, 30), kind="WEBP", **options))]).status_code == 200


def test_a_flood_of_large_bodies_leaves_room_for_another_key(site, cleanup):
    gateway, engine = site
    engine.frozen = True
    try:
        for _ in range(150):
            cleanup.enter_context(open_request(gateway, key="flood", user="x" * 8_000_000))
        assert gateway.metric("gateway_held_bytes") <= 384 * 2**20
        assert gateway.post("/tokenize", messages=user("Hi"), user="x" * 8_000_000).status_code == 200
    finally:
        engine.frozen = False


def test_the_largest_reply_with_logprobs_is_served_and_a_larger_one_refused(site):
    gateway, engine = site
    engine.say("word", ends=False)
    asked = {"logprobs": True, "top_logprobs": 20, "n": 80}
    assert error_of(gateway.post(max_tokens=1000, **asked))["param"] == "n"
    choices = gateway.post(**asked).json()["choices"]
    assert {choice["truncation"]["cause"] for choice in choices} == {"configured_limit"} and len(choices) == 80
    engine.script = Script()
