"""What a chain of stored responses keeps, with two workers on their file and on Redis."""

import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis

from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, one_model, user
from tests.support.redis_server import contents, redis_server
from tests.support.scripted import ScriptedEngine
from tests.support.vision import SeeingEngine, picture, vision_folder

pytestmark = pytest.mark.full
PATH = "/v1/responses"
EVICTIONS = "gateway_store_evictions_total"


class Picture(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(picture(colour=self.server.colour))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", params=["file", "redis"])
def site(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("conversations")
    with ExitStack() as stack:
        files = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Picture))
        threading.Thread(target=files.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(files.shutdown)
        host, folder = f"127.0.0.1:{files.server_port}", vision_folder(root)
        chat, other, seeing = map(stack.enter_context, (ScriptedEngine(), ScriptedEngine(), SeeingEngine(folder)))
        config = one_model(chat.backend()) | {"responses": {"max_bytes": 300_000}}
        config["models"] += [
            {"name": "other", "model": SMOLLM2, "backends": [other.backend()]},
            {"name": "seeing", "model": str(folder), "backends": [seeing.backend()], "images": {"hosts": [host]}},
        ]
        config["aliases"] = [
            {"name": "split", "to": {"chat": 1, "other": 1}},
            {"name": "moved", "to": {"chat": 0, "other": 1}},
        ]
        config["server"] = {"workers": 2, "max_body_bytes": 100_000}
        if request.param == "redis":
            config["redis_url"] = stack.enter_context(redis_server(root))
        gateway = stack.enter_context(Gateway(root / "gateway", config))
        gateway.wait_for_event("ready", count=2)
        yield SimpleNamespace(gateway=gateway, chat=chat, other=other, files=files, image_url=f"http://{host}/a.png")


def post(gateway, after=None, **body):
    """On a new connection, so that either worker may get it."""
    body = {"model": "chat", "input": "Hi", "previous_response_id": after and after["id"]} | body
    return gateway.http.post(PATH, json=body, headers={"connection": "close"}).raise_for_status()


def create(gateway, after=None, **body):
    return post(gateway, after, **body).json()


@pytest.mark.parametrize("sends_all", [False, True])
def test_a_conversation_takes_room_for_its_text_and_evictions_are_counted(site, sends_all):
    gateway, turns, response = site.gateway, [], None
    for _ in range(4):  # they leave nothing else in the store
        create(gateway, metadata={"a": "a" * 90_000})
    assert gateway.metric(EVICTIONS) > 0
    first = create(gateway)
    for number in range(40):  # as a copy for each turn, 820 KB
        turns += user(f"{number}{' international' * 70}")
        response = create(gateway, input=turns) if sends_all else create(gateway, response, input=turns[-1:])
        turns += response["output"]
    assert site.chat.last_prompt.count(" international") == 40 * 70
    assert gateway.client.responses.retrieve(first["id"]).output_text == "Hello."


def test_logprobs_are_no_part_of_a_conversation(site):
    site.chat.say(" tide" * 120)
    first = create(site.gateway, include=["message.output_text.logprobs"], top_logprobs=20)
    site.chat.say("Hello.")
    assert len(json.dumps(first, separators=",:")) > 100_000
    assert site.gateway.http.get(f"{PATH}/{first['id']}").json() == first
    create(site.gateway, create(site.gateway, first))
    assert site.chat.last_prompt.count(" tide") == 120
    create(site.gateway, input=[*user("Hi"), {"id": first["output"][0]["id"]}, *user("Hi")])
    assert site.chat.last_prompt.count(" tide") == 120


def test_a_conversation_keeps_its_side_of_a_split_while_the_alias_leads_there(site):
    gateway, sides = site.gateway, set()
    site.other.say("Other.")

    def side(response):
        return response["output"][0]["content"][0]["text"]

    for number in range(12):
        first = create(gateway, model="split", input=f"Hi {number}", instructions="Only on the first turn.")
        second = create(gateway, first, model="split")
        third = create(gateway, second, model="split", instructions="New ones.")
        referring = create(gateway, model="split", input=[*user("Hi"), {"id": first["output"][0]["id"]}, *user("Hi")])
        assert side(first) == side(second) == side(third) == side(referring)
        assert side(create(gateway, third, model="moved")) == "Other."
        sides.add(side(first))
    assert sides == {"Hello.", "Other."}


def test_an_earlier_image_that_has_changed_gets_a_notice(site):
    shown, response = [{"role": "user", "content": [{"type": "input_image", "image_url": site.image_url}]}], None
    turns = [("red", shown, False), ("red", "Hi", False), ("blue", "Hi", True), ("blue", "Hi", True)]
    turns += [("red", "Hi", False), ("blue", shown, True), ("red", "Hi", True)]
    for site.files.colour, input_, has_changed in turns:
        reply = post(site.gateway, response, model="seeing", input=input_)
        assert reply.headers.get("x-gateway-notice") == ("image_changed" if has_changed else None)
        response = reply.json()
    unstored = post(site.gateway, response, model="seeing", store=False)
    assert unstored.headers["x-gateway-notice"] == "image_changed"


def test_a_chain_that_an_earlier_release_stored_goes_on_and_is_deleted(start_engine, start_gateway, tmp_path, cleanup):
    """The file has all that commit aa3c0a0 left in Redis after a cut reply, its continuation, and one more turn."""
    dump = json.loads((Path(__file__).parent / "stored/chains/aa3c0a0.json").read_bytes())
    engine, url = start_engine(), cleanup.enter_context(redis_server(tmp_path))
    client = cleanup.enter_context(redis.from_url(url))
    for key, value in dump["keys"].items():
        if isinstance(value, str):
            client.set(key, value, ex=3600)
        else:
            age = time.time() - dump["time"] if "-by:" in key else 0
            client.zadd(key, {member: score + age for member, score in value.items()})
    gateway = start_gateway(one_model(engine.backend()) | {"redis_url": url, "turns": {"keep": False}})

    def texts(response):
        return [item.content[0].text for item in gateway.client.responses.input_items.list(response["id"], order="asc")]

    _, continued, last = responses = dump["responses"]
    assert [gateway.http.get(f"{PATH}/{each['id']}").json() for each in responses] == responses
    assert texts(last) == ["Secret?", "Hello there", "Go on"]
    branch, later = create(gateway, continued), create(gateway, last)
    assert texts(branch) == ["Secret?", "Hello there", "Hi"]
    for response in responses:
        gateway.client.responses.delete(response["id"])
        assert gateway.http.get(f"{PATH}/{response['id']}").status_code == 404
    latest = create(gateway, later, input="Thanks")
    assert texts(latest) == ["Secret?", "Hello there", "Go on", "Fine.", "Hi", "Hello.", "Thanks"]
    assert "Secret?<|im_end|>\n<|im_start|>assistant\nHello there<|im_end|>" in engine.last_prompt
    assert contents(client).count(b"Secret?") == 1
    for response in (branch, later, latest):
        gateway.client.responses.delete(response["id"])
    assert contents(client) == b"0"  # the total of bytes
