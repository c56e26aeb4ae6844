"""Images on their way from each protocol to an engine, and every reason to stop them."""

import base64
import io
import json
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anthropic
import pytest
from PIL import Image

from tests.support.engines import text_of
from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, stream_events, wait_until
from tests.support.scripted import Script, ScriptedEngine
from tests.support.vision import SHOWN, TEMPLATE, SeeingEngine, as_url, linked, opened, picture, turn, vision_folder

RED, BLUE = picture(), picture((32, 32), "blue")  # 8 and 4 patches
LIMITS = {"max_count": 4, "max_bytes": 50_000, "max_pixels": 400_000, "fetch_timeout_seconds": 2}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


class Files(BaseHTTPRequestHandler):
    """/to/URL redirects. No reply gives its length."""

    def do_GET(self):
        self.server.paths.append(self.path)
        target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
        body = {"/red?s=a%2Fb": RED, "/big": bytes(60_000), "/slow": b""}.get(self.path)
        self.send_response(302 if target else 404 if body is None else 200)
        self.send_header("location", target)
        self.end_headers()
        time.sleep(3 * (self.path == "/slow"))
        with suppress(OSError):
            self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


def file_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Files)
    server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    folder, listed, unlisted = vision_folder(root), file_server(), file_server()
    parts_only = vision_folder(root, TEMPLATE.replace("message.content is string", "false"))
    engines = {
        "blind": SeeingEngine(folder, refuses=403),
        "dropping": SeeingEngine(folder, drops=True),
        "first": SeeingEngine(folder, context=1024),
        "second": SeeingEngine(folder, context=1024, patch=8),
        "text": ScriptedEngine(),
    }

    def model(name, source, *names, **settings):
        backends = [engines[each].backend(name=each, tier=tier) for tier, each in enumerate(names)]
        return {"name": name, "model": str(source), "backends": backends, **settings}

    models = [
        model("chat", folder, "first", "second", images=LIMITS | {"hosts": [listed.host]}),
        model("mixed", parts_only, "blind", "dropping", "first"),
        model("blind", folder, "blind"),
        model("text", SMOLLM2, "text"),
    ]
    keys = [{"name": "all", "key": "all", "admin": True}, {"name": "few", "key": "few", "tokens_per_minute": 300}]
    with Gateway(root / "gateway", {"models": models, "keys": keys}, key="all") as gateway:
        gateway.wait_for_states(*["ready"] * 7)
        yield SimpleNamespace(gateway=gateway, engines=engines.values(), listed=listed, unlisted=unlisted, **engines)
    for engine in engines.values():
        engine.stop()
    for server in (listed, unlisted):
        server.shutdown()
        server.server_close()


@pytest.fixture
def site(_site):
    for engine in _site.engines:
        engine.script = Script()
        engine.requests.clear()
    return _site


def colours(engine):
    names = {(255, 0, 0): "red", (0, 0, 255): "blue"}
    return [names[image.getpixel((0, 0))] for image in engine.last_images]


def refusal(site, *parts, **body):
    response = site.gateway.post(**{"messages": [turn(*parts)], **body})
    assert response.status_code == 400, response.text
    assert not any(engine.requests for engine in site.engines)
    return response.json()["error"]


def test_images_keep_their_places_and_count_everywhere(site):
    messages = [turn("Is", "this", RED, BLUE, " or that?")]
    reply = site.gateway.chat(messages=messages)
    assert f"user\nIs\nthis{SHOWN}{SHOWN} or that?<|im_end|>" in site.first.last_prompt
    assert colours(site.first) == ["red", "blue"]
    sent = site.first.requests[-1]
    assert reply.usage.prompt_tokens == len(sent["token_ids"]) + 12
    assert sent["max_tokens"] == 1024 - reply.usage.prompt_tokens
    # Before a replica is chosen, the count is that of the one on which images take most.
    assert site.gateway.post("/tokenize", messages=messages).json()["count"] == len(sent["token_ids"]) + 48
    assert site.first.counted.count((64, 32)) == 1
    assert not site.gateway.events("token_mismatch")


@pytest.mark.parametrize("typed", ["<image>", SHOWN, "\ua000\ua000:0\ua000", "\0\0:0\0", "<"])
def test_a_typed_placeholder_stays_text(site, typed):
    site.gateway.chat(messages=[turn(typed, RED, typed)])
    assert f"user\n{typed}{SHOWN}{typed}<|im_end|>" in site.first.last_prompt
    assert site.first.requests[-1]["token_ids"].count(site.first.tokenizer.token_to_id("<image>")) == 1


def test_message_start_counts_the_prompt_with_its_images(site):
    image = {"type": "image", "source": {"type": "base64", "data": as_url(RED).partition(",")[2]}}
    request = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 9}
    start = stream_events(site.gateway.post("/v1/messages", stream=True, **request))[0]
    counted = site.gateway.post("/v1/messages/count_tokens", **request).json()
    assert start["message"]["usage"]["input_tokens"] == counted["input_tokens"]


def test_images_follow_their_messages_when_those_are_merged(site):
    called = {"role": "assistant", "tool_calls": [CALL]}
    messages = [turn(RED, "one"), turn("two", BLUE), called, turn(RED, role="tool", tool_call_id="a")]
    response = site.gateway.post(messages=messages)
    assert "messages_merged" in response.headers["x-gateway-notice"]
    assert f"user\n{SHOWN}one\n\ntwo{SHOWN}<|im_end|>" in site.first.last_prompt
    assert f"<tool_response>\n{SHOWN}\n</tool_response>" in site.first.last_prompt
    assert colours(site.first) == ["red", "blue", "red"]


def test_each_generation_of_a_steered_reply_has_the_images(site):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": {"a": {"type": "integer"}}}}}
        for name in ("look", "leave")
    ]
    site.first.script = lambda body: Script('{"a": 1}' if len(site.first.requests) > 1 else '{"name": "look"}')
    reply = site.gateway.chat(messages=[turn(RED)], tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"a": 1}
    assert [len(body["content_parts"]) for body in site.first.requests] == [1, 1]
    assert reply.usage.prompt_tokens == len(site.first.requests[0]["token_ids"]) + 8
    assert site.first.requests[1]["max_tokens"] == 1024 - 8 - len(site.first.requests[1]["token_ids"])


def test_trim_history_drops_a_turn_for_the_size_of_its_image(site):
    messages = [turn(picture((400, 640))), {"role": "assistant", "content": "Red."}, turn(BLUE)]
    assert refusal(site, messages=messages)["code"] == "context_length_exceeded"
    response = site.gateway.post(messages=messages, trim_history=True)
    assert "history_trimmed" in response.headers["x-gateway-notice"]
    assert colours(site.first) == ["blue"]


def test_an_image_is_served_if_it_fits_on_one_replica(site):
    reply = site.gateway.chat(messages=[turn(picture((320, 320)))])  # 400 tokens on one, and 1,600 on the other
    assert reply.usage.prompt_tokens == len(site.first.requests[-1]["token_ids"]) + 400


def test_image_tokens_count_against_a_keys_limit(site):
    body = {"model": "mixed", "messages": [turn(picture((320, 320)))]}
    response = site.gateway.http.post("/v1/chat/completions", json=body, headers={"authorization": "Bearer few"})
    assert response.status_code == 429
    assert "This prompt has 4" in response.json()["error"]["message"]


def test_only_a_replica_that_has_shown_that_it_sees_gets_an_image(site):
    assert site.gateway.post(model="mixed").headers["x-gateway-backend"] == "blind"
    assert "user\nHi<|im_end|>" in site.blind.last_prompt, "this template reads only lists of parts"
    assert site.gateway.post(model="mixed", messages=[turn(RED)]).headers["x-gateway-backend"] == "first"
    problems = {event["backend"]: event["problem"] for event in site.gateway.events("images_not_served")}
    assert "403" in problems["blind"] and "adds no tokens" in problems["dropping"]


@pytest.mark.parametrize(("model", "words"), [("blind", "--enable-scale-out"), ("text", "this model takes no images")])
def test_a_model_that_cannot_see_says_why(site, model, words):
    assert words in refusal(site, RED, model=model)["message"]


def test_responses_take_images_and_keep_them_for_the_next_turn(site):
    content = [{"type": "input_text", "text": "This?"}, {"type": "input_image", "image_url": as_url(RED)}]
    responses = site.gateway.client.responses
    first = responses.create(model="chat", input=[{"role": "user", "content": content}])
    assert first.usage.input_tokens == len(site.first.requests[-1]["token_ids"]) + 8
    assert responses.input_items.list(first.id).data[0].content[1].detail == "auto"
    output = [{"type": "input_image", "image_url": as_url(BLUE), "detail": "low"}]
    items = [{"role": "user", "content": "Look"}, {"type": "function_call", "call_id": "a", **CALL["function"]}]
    items += [{"type": "function_call_output", "call_id": "a", "output": output}]
    second = responses.with_raw_response.create(model="chat", previous_response_id=first.id, input=items)
    assert colours(site.first) == ["red", "blue"]
    assert "parameter_ignored" in second.headers["x-gateway-notice"]


def test_messages_take_images_and_count_them(site):
    client = anthropic.Anthropic(base_url=site.gateway.url, api_key="all", max_retries=0)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(BLUE).decode()}
    fetched = {"type": "image", "source": {"type": "url", "url": f"http://{site.listed.host}/red?s=a%2Fb"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
    called = turn({"type": "tool_use", "id": "a", "name": "look", "input": {}}, role="assistant")
    reply = client.messages.create(model="chat", max_tokens=9, messages=[turn(fetched, "This?"), called, turn(result)])
    assert colours(site.first) == ["red", "blue"]
    assert reply.usage.input_tokens == len(site.first.requests[-1]["token_ids"]) + 12
    ask = {"model": "mixed", "messages": [turn({"type": "image", "source": source})]}
    assert (
        client.messages.count_tokens(**ask).input_tokens
        == client.messages.create(**ask, max_tokens=9).usage.input_tokens
    )


def header_of(width, height):
    """A PNG file that has its size and no pixels, so that decoding it would fail in another way."""
    head = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + head + struct.pack(">I", zlib.crc32(head)) + RED[33:45]


def animation():
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    return file.getvalue()


@pytest.mark.parametrize(
    ("parts", "code", "words"),
    [
        ([RED] * 5, "too_many_images", "`images.max_count` is 4"),
        ([RED + bytes(30_000)] * 2, "image_too_large", "50000 bytes"),
        ([picture((500, 500)), header_of(400, 400)], "image_too_large", "400000 pixels"),
        ([header_of(10_000, 10_000)], "image_too_large", "400000 pixels"),
        ([header_of(2**20, 2**20)], "image_too_large", "400000 pixels"),
        ([header_of(1, 40_000)], "invalid_image", "a side may have 32768"),
        ([RED[:60]], "invalid_image", "damaged"),
        ([b""], "invalid_image", "not a PNG, JPEG, WebP or GIF"),
        ([picture(kind="TIFF")], "invalid_image", "not a PNG, JPEG, WebP or GIF"),
        ([animation()], "invalid_image", "animated"),
        ([linked("data:image/png;base64,é$")], "invalid_image", "base64"),
        ([linked("data:image/svg+xml,<svg/>")], "invalid_image", "must have the form"),
        ([linked("file:///red.png")], "invalid_image_url", "must be a data: URL"),
        ([linked("http://[")], "invalid_image_url", "must be a data: URL"),
        ([{"type": "image_url"}], "missing_required_parameter", "is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_place(site, parts, code, words):
    error = refusal(site, *parts)
    assert (error["code"], error["param"]) == (code, f"messages[0].content[{len(parts) - 1}].image_url")
    assert words in error["message"]


def test_only_users_and_tools_show_images(site):
    assert "only a user's" in refusal(site, messages=[turn(RED, role="system"), turn("Hi")])["message"]


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "GIF"])
def test_a_file_reaches_the_engine_as_it_is_under_its_true_type(site, kind):
    data = picture(kind=kind)
    url = "DATA:image/png;base64," + base64.encodebytes(data).decode().replace("=", "")  # in lines, with no padding
    site.gateway.chat(messages=[turn(linked(url))])
    assert site.first.requests[-1]["content_parts"][0]["url"] == as_url(data).replace("png", kind.lower(), 1)


def test_a_photo_is_counted_upright_and_16_bit_grey_stays_grey(site):
    (exif := Image.Exif())[274] = 6
    site.gateway.chat(messages=[turn(picture((48, 16), kind="JPEG", exif=exif), picture(colour=2**15, mode="I;16"))])
    assert (16, 48) in site.first.counted
    assert opened(site.first.requests[-1]["content_parts"][1]["url"]).convert("RGB").getpixel((0, 0))[0] in (127, 128)


def test_a_listed_host_is_fetched_from_and_the_engine_gets_no_address(site):
    site.gateway.chat(messages=[turn(linked(f"http://{site.listed.host}/to//red?s=a%2Fb"))])
    assert site.first.requests[-1]["content_parts"][0]["url"] == as_url(RED)


@pytest.mark.parametrize(
    ("url", "code", "words"),
    [
        ("http://{unlisted}/red", "image_host_not_allowed", "is on"),
        ("http://{listed}/to/http://{unlisted}/red", "image_host_not_allowed", "redirects to"),
        ("http://{listed}/to///{unlisted}/red", "image_host_not_allowed", "redirects to"),
        ("http://{listed}@{unlisted}/red", "invalid_image_url", "no credentials"),
        ("http://{listed}/to/file:///red.png", "invalid_image_url", "redirects to"),
        ("http://{listed}/loop", "image_not_fetched", "more than 3 times"),
        ("http://{listed}/none", "image_not_fetched", "404"),
        ("https://{listed}/red", "image_not_fetched", "connection failed"),
        ("http://{listed}/slow", "image_not_fetched", "over 2 s"),
        ("http://{listed}/big", "image_too_large", "50000 bytes"),
    ],
)
def test_fetching_stays_on_listed_hosts_and_within_the_limits(site, url, code, words):
    error = refusal(site, linked(url.format(listed=site.listed.host, unlisted=site.unlisted.host)))
    assert (error["code"], words in error["message"]) == (code, True), error
    assert site.unlisted.paths == []


def test_no_host_is_listed_by_default(site):
    assert refusal(site, linked(f"http://{site.listed.host}/red"), model="mixed")["code"] == "image_host_not_allowed"


def is_trusted(site):
    return site.gateway.post(messages=[turn(RED)]).headers["x-gateway-backend"] == "first"


def test_a_stream_is_resumed_with_its_images_and_the_other_replicas_count(site):
    site.first.say("one two three four", fault="die", fault_after=len(site.first.encode("one two")))
    site.second.say(" three four")
    chunks = list(site.gateway.chat(messages=[turn(RED)], stream=True, stream_options={"include_usage": True}))
    assert text_of(chunks) == "one two three four"
    assert chunks[-1].usage.prompt_tokens == len(site.first.requests[0]["token_ids"]) + 8
    assert colours(site.second) == ["red"]
    assert site.second.requests[-1]["max_tokens"] == 1024 - 32 - len(site.second.requests[-1]["token_ids"])
    site.first.script = Script()
    wait_until(lambda: is_trusted(site))


def test_a_reply_to_a_dropped_image_is_never_given(site):
    site.first.drops = True
    site.first.say("Blue.")
    site.second.say("Red.")

    def first_was_asked():
        assert site.gateway.chat(messages=[turn(RED)]).choices[0].message.content == "Red."
        return site.first.requests

    wait_until(first_was_asked)
    assert site.gateway.events("backend_failed")[-1]["problem"] == "the engine dropped the images"
    site.first.drops = False


def test_a_replica_that_drops_one_of_two_images_has_failed(start_gateway, cleanup, tmp_path):
    folder = vision_folder(tmp_path)
    first, second = (cleanup.enter_context(SeeingEngine(folder)) for _ in range(2))
    backends = [first.backend(), second.backend(name="second", tier=1)]
    gateway = start_gateway({"models": [{"name": "chat", "model": str(folder), "backends": backends}]})
    gateway.wait_for_states("ready", "ready")
    first.say("Red.", miscount=-8)
    assert gateway.post(messages=[turn(RED, BLUE)], max_tokens=9).headers["x-gateway-backend"] == "second"
