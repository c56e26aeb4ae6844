"""An image that a tool gave never ends an agent's work."""

from types import SimpleNamespace

import pytest

from tests.support.needs import SMOLLM2
from tests.support.process import Gateway, user
from tests.support.replies import error_of, notices_of
from tests.support.scripted import ScriptedEngine
from tests.support.vision import SHOWN, SeeingEngine, as_url, picture, turn, vision_folder

CANNOT_SEE = "[An image was left out here, because this model cannot see images.]"
TOO_MANY = "[An image was left out here, because the conversation has too many.]"
LIMITS = {"max_count": 3, "max_pixels": 10_000, "max_bytes": 5_000}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = vision_folder(root := tmp_path_factory.mktemp("notes"))
    with SeeingEngine(folder) as seeing, ScriptedEngine() as text:
        models = [
            {"name": "chat", "model": str(folder), "backends": [seeing.backend()], "images": LIMITS},
            {"name": "text", "model": SMOLLM2, "backends": [text.backend()]},
        ]
        with Gateway(root / "gateway", {"models": models}) as gateway:
            gateway.wait_for_states("ready", "ready")
            yield SimpleNamespace(gateway=gateway, seeing=seeing, text=text)


def numbered(*numbers):
    return [picture(colour=(number, 0, 0)) for number in numbers]


def looked(id_, *parts):
    call = {"id": id_, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [{"role": "assistant", "tool_calls": [call]}, turn(*parts, role="tool", tool_call_id=id_)]


def test_a_text_model_gets_a_note_for_a_tools_image(site):
    body = {"model": "text", "messages": [*user("Look."), *looked("a", "Before", *numbered(1), "After")]}
    assert "content_dropped" in notices_of(site.gateway.post(**body))
    assert f"Before\n{CANNOT_SEE}\nAfter" in site.text.last_prompt
    assert site.gateway.post("/tokenize", **body).json()["tokens"] == site.text.requests[-1]["prompt"]
    body["messages"].append(turn(*numbered(2)))
    assert error_of(site.gateway.post(**body))["param"].startswith("messages[3]")


def test_a_text_model_gets_the_note_through_messages_and_responses(site):
    url, call = as_url(picture()), {"name": "look", "call_id": "a"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    messages = [
        *user("Look."),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]},
    ]
    items = [
        *user("Look."),
        {"type": "function_call", "arguments": "{}", **call},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]},
    ]
    for path, body in (("/v1/messages", {"messages": messages, "max_tokens": 9}), ("/v1/responses", {"input": items})):
        site.text.requests.clear()
        assert "content_dropped" in notices_of(site.gateway.http.post(path, json={"model": "text", **body}))
        assert CANNOT_SEE in site.text.last_prompt


@pytest.mark.parametrize(
    ("trims", "later", "seen", "expected"),
    [
        (False, [], [1, 2, 3], f"a{SHOWN}b{SHOWN}c.*{TOO_MANY}"),
        (True, [], [1, 3, 4], f"a\n{TOO_MANY}\nb{SHOWN}c.*{SHOWN}"),
        (True, [turn(*numbered(5))], [3, 4, 5], f"user\n{TOO_MANY}.*a\n{TOO_MANY}\nb{SHOWN}c"),
    ],
)
def test_images_beyond_the_limit_become_notes(site, trims, later, seen, expected):
    first, second, third, fourth = numbered(1, 2, 3, 4)
    messages = [turn(first), *looked("a", "a", second, "b", third, "c"), *looked("b", fourth), *later]
    assert "content_dropped" in notices_of(site.gateway.post(messages=messages, trim_history=trims))
    assert [image.getpixel((0, 0))[0] for image in site.seeing.last_images] == seen
    before, after = expected.split(".*")
    assert after in site.seeing.last_prompt.partition(before)[2]


@pytest.mark.parametrize("trims", [False, True])
def test_too_many_in_the_users_question_are_refused(site, trims):
    messages = [turn(*numbered(1, 2)), turn(*numbered(3, 4)), *looked("a", *numbered(5))]
    assert error_of(site.gateway.post(messages=messages, trim_history=trims))["code"] == "too_many_images"


@pytest.mark.parametrize(("trims", "seen"), [(False, [1]), (True, [2])])
@pytest.mark.parametrize(("size", "padding"), [((80, 80), 0), ((32, 32), 3_000)])
def test_images_beyond_the_limits_on_size_become_notes(site, trims, seen, size, padding):
    first, second = (picture(size, (number, 0, 0)) + bytes(padding) for number in (1, 2))
    messages = [*user("Look."), *looked("a", first), *looked("b", second)]
    assert "content_dropped" in notices_of(site.gateway.post(messages=messages, trim_history=trims))
    assert [image.getpixel((0, 0))[0] for image in site.seeing.last_images] == seen
    assert "does not fit the limits on size" in site.seeing.last_prompt


def test_a_tools_file_that_is_no_image_becomes_a_note(site):
    assert "content_dropped" in notices_of(site.gateway.post(messages=[*user("Look."), *looked("a", b"<svg/>")]))
    assert "its file cannot be read" in site.seeing.last_prompt


def test_an_image_that_was_trimmed_from_a_stored_response_has_not_changed(site):
    body = {"model": "chat", "trim_history": True}
    for image in numbered(1, 2, 3, 4):
        body["input"] = [{"role": "user", "content": [{"type": "input_image", "image_url": as_url(image)}]}]
        response = site.gateway.http.post("/v1/responses", json=body)
        body["previous_response_id"] = response.json()["id"]
    assert notices_of(response) == "content_dropped"
    assert [image.getpixel((0, 0))[0] for image in site.seeing.last_images] == [2, 3, 4]
