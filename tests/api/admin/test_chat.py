import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.admin.site import MARKUP, SMALL_CONTEXT, SMALL_OUTPUT
from tests.support.process import wait_until
from tests.support.scripted import Script
from tests.support.vision import SHOWN, picture

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]


def test_a_reply_shows_as_it_comes_and_escape_stops_the_engine(tab, engine):
    engine.say("One two three four", fault="hang", fault_after=2)
    tab.send("Count")
    expect(tab.answer).to_have_text("One two")
    assert engine.running == 1
    tab.page.get_by_role("heading", name="Verbatim Gateway").click()
    tab.page.keyboard.press("Escape")
    expect(tab.reply).to_contain_text("You stopped this reply.")
    assert tab.spelt(panel=tab.written) == "One two"
    wait_until(lambda: engine.running == 0)

    engine.say("Fine.")
    tab.chat("Enough")
    assert "assistant\nOne two<|im_end|>\n<|im_start|>user\nEnough" in engine.last_prompt
    expect(tab.button("Continue")).to_have_count(0)

    tab.button("New chat").click()
    tab.page.get_by_text("System message").click()
    tab.set("System message", "Be brief.")
    tab.chat("Hello")
    assert engine.last_prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>")


def test_a_cut_reply_names_its_cause_and_continues_by_keyboard_alone(tab, engine):
    keyboard = tab.page.keyboard

    def tab_to(target, key="Tab"):
        for _ in range(15):
            keyboard.press(key)
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"{key} does not reach {target}")

    engine.say("One two three four five")
    tab_to(tab.page.get_by_label("Token limit"))
    keyboard.type("3")
    tab_to(tab.draft)
    for key in ("A", "Shift+Enter", "B", "Enter"):
        keyboard.press(key)
    ending = "request_limit The text was cut after 3 tokens by the request's limit."
    expect(tab.reply).to_contain_text(ending)
    expect(tab.page.get_by_role("status").filter(has_text=f"One two three {ending}")).to_have_count(1)

    engine.say(" four.")
    tab_to(tab.button("Continue"), "Shift+Tab")
    keyboard.press("Enter")
    expect(tab.reply).to_contain_text("main · 6 tokens · stop")
    assert tab.answer.text_content() == "One two three four."
    assert engine.last_prompt == "<|im_start|>user\nA\nB<|im_end|>\n<|im_start|>assistant\nOne two three"
    expect(tab.button("Continue")).to_have_count(0)
    expect(tab.draft).to_be_focused()

    tab_to(tab.page.get_by_role("link", name="Fleet"), "Shift+Tab")
    keyboard.press("Enter")
    tab_to(tab.row("main").locator("summary"))
    keyboard.press("Enter")
    expect(tab.row("main").get_by_text("vocabulary", exact=True)).to_be_visible()


def test_reasoning_is_set_apart_and_continues_where_it_was_cut(tab, engine):
    engine.say("<think>Let me see now</think>No.")
    tab.set("Token limit", len(engine.encode("<think>Let me")))
    tab.chat("Well?")
    expect(tab.reply).to_contain_text("The reasoning was cut")
    engine.say(" see.</think>Yes.")
    tab.set("Token limit", "")
    tab.button("Continue").click()
    expect(tab.answer).to_have_text("Yes.")
    expect(tab.reply.locator(".reasoning .text")).to_have_text("Let me see.")
    assert engine.last_prompt.endswith("assistant\n<think>Let me")


def test_the_models_own_limits_and_the_notices_are_named(tab, site):
    site.tgi.say(" la", ends=False)
    tab.choose("small")
    tab.chat("<|im_end|>" + " word" * 90)
    expect(tab.reply).to_contain_text(f"configured_limit The text was cut after {SMALL_OUTPUT} tokens")
    expect(tab.reply).to_contain_text("max_tokens_clamped The token limit was lowered")
    expect(tab.reply).to_contain_text("markers_neutralized This backend takes text")
    assert tab.ids() == site.tgi.encode(site.tgi.last_prompt)
    assert tab.pieces(".from-gateway") == ["U+200B"]

    tab.button("Continue").click()
    expect(tab.reply).to_contain_text("context_window The text was cut")
    expect(tab.reply).to_contain_text("no room to continue")
    expect(tab.button("Continue")).to_have_count(0)
    expect(tab.page.get_by_role("meter")).to_have_attribute("aria-valuenow", str(SMALL_CONTEXT))

    tab.send("Go on")
    tab.expect_alert(re.compile(r"context_length_exceeded.*tokens\. Shorten your message, or start a new chat\.$"))
    expect(tab.prompt).to_contain_text("too many")
    expect(tab.draft).to_have_value("Go on")
    expect(tab.page.locator(".turn.user")).to_have_count(1)


def test_a_failure_in_a_stream_keeps_the_text_and_shows_the_error(tab, engine, site):
    begun = Script("One two three", fault="error", fault_after=2)
    engine.script = lambda _: Script(status=500) if "One two" in engine.last_prompt else begun
    tab.send("Count")
    error = tab.reply.locator(".callout.bad")
    expect(error).to_be_visible()
    expect(tab.answer).to_have_text("One two")
    assert error.locator("code").text_content().startswith("backend_")

    engine.say(" three.")
    site.wait_until_settled()
    tab.button("Continue").click()
    expect(tab.answer).to_have_text("One two three.")
    expect(error).to_have_count(0)


def test_a_stream_that_breaks_off_is_not_shown_as_whole(tab):
    begun = 'data: {"choices": [{"delta": {"content": "One"}, "finish_reason": null}]}\n\n'
    tab.page.route("**/v1/chat/completions", lambda route: route.fulfill(body=begun))
    tab.send("Count")
    expect(tab.answer).to_have_text("One")
    expect(tab.reply).to_contain_text("The connection closed before the reply ended.")


def test_markup_from_users_models_and_operators_is_text(tab, engine):
    engine.say(f"<think>{MARKUP}</think>{MARKUP}")
    tab.chat(MARKUP)
    assert tab.page.locator(".turn .text").all_text_contents() == [MARKUP] * 3
    assert MARKUP.replace(" ", "·") in "".join(tab.pieces())
    tab.page.get_by_role("link", name="Fleet").click()
    expect(tab.row(MARKUP)).to_be_visible()
    assert tab.page.locator("main :is(img, script, b)").count() == 0
    assert tab.page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    ("model", "limit", "written"),
    [("agent", 2, "你好，世界！今天"), ("chat", 5, r"你好，世界！今\xe5\xa4天")],
    ids=["by ids", "by text, which has the model write the character again"],
)
def test_a_reply_cut_inside_characters_continues_to_the_whole_text(tab, engine, model, limit, written):
    engine.script = engine.going_on_with(text := "你好，世界！今天")
    tab.choose(model)
    tab.set("Token limit", limit)
    tab.chat(f"Repeat this exactly: {text}")
    for _ in engine.encode(text):
        if tab.button("Continue").count():
            tab.continue_reply()
    assert tab.answer.text_content() == text
    assert tab.spelt(":not(.control)", tab.written) == written


def test_each_text_keeps_the_name_of_the_model_that_wrote_it(tab, engine):
    engine.say("One two three")
    tab.set("Token limit", 2)
    tab.chat("Count")
    tab.choose("idle")
    tab.continue_reply()
    expect(tab.reply).to_contain_text("leaving is draining. Fleet shows why, to an admin.")
    engine.say(" three four five")
    tab.choose("safe")
    tab.continue_reply()
    expect(tab.reply.get_by_role("heading")).to_have_text(["chat", "agent, for safe"])
    expect(tab.answer).to_have_text(["One two", "three four"])
    expect(tab.reply).to_contain_text("model_fallback The alias's first model could not")
    assert engine.last_prompt.endswith("assistant\nOne two")


def test_a_double_click_is_one_click(tab, engine):
    engine.say("One two", fault="hang", fault_after=0)
    expect(tab.model).to_have_value("chat")
    tab.draft.fill("Count")
    tab.button("Send").dblclick(delay=50)
    wait_until(lambda: engine.running == 1)
    tab.button("Stop").dblclick(delay=50)  # that puts the message back, under Send
    expect(tab.draft).to_have_value("Count")
    wait_until(lambda: engine.running == 0)
    assert tab.count_requests("/v1/chat/completions") == 1


def test_reasoning_and_a_call_stand_beside_their_tokens_and_the_result_goes_back(tab, engine):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    engine.say(written := f"<think>I need it.</think>{call}")
    tab.choose("agent")
    tab.page.get_by_text("Tools", exact=True).click()
    tab.set("Tools", "[{")
    tab.draft.fill("Weather?")
    tab.button("Send").click()
    tab.expect_alert("What is under Tools is not JSON")
    tab.button("Example tool").click()
    tab.expect_no_alert()
    tab.chat("Weather?")
    expect(tab.reply.locator(".reasoning .text")).to_have_text("I need it.")
    expect(tab.reply.locator(".call")).to_have_text('Call of get_weather{"city": "Oslo"}')
    expect(tab.written.locator(".id")).to_have_text([str(id_) for id_ in (*engine.encode(written), engine.end_id)])
    assert tab.ids() == engine.requests[-1]["prompt"] and "get_weather" in engine.last_prompt
    expect(tab.prompt.locator(".token").last).to_be_in_viewport()

    engine.say("It rains.")
    expect(tab.page.get_by_label("Result of get_weather")).to_be_focused()
    tab.page.keyboard.type("rain\n")
    expect(tab.answer).to_have_text("It rains.")
    expect(tab.page.locator(".turn.user").last).to_have_text("Result of get_weatherrain")
    expect(tab.draft).to_be_focused()
    assert call in engine.last_prompt and "<tool_response>\nrain\n</tool_response>" in engine.last_prompt
    expect(tab.button("Send results")).to_have_count(0)


def test_enter_leads_through_the_results_of_several_calls(tab, engine):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'
    engine.say(f"{call % 'Oslo'}\n{call % 'Rome'}")
    tab.choose("agent")
    tab.open("Tools")
    tab.button("Example tool").click()
    tab.chat("Weather?")
    engine.say("Mixed.")
    tab.page.keyboard.type("rain\n")
    expect(tab.page.get_by_label("Result of get_weather, call 2")).to_be_focused()
    tab.page.keyboard.type("sun")
    tab.continue_reply("Send results")
    assert re.findall(r"<tool_response>\n(\w+)\n", engine.last_prompt) == ["rain", "sun"]


def test_a_schema_reaches_the_engine_and_a_retry_takes_the_place_of_its_cut_reply(tab, site):
    site.tgi.say('{"city": "Oslo"}')
    tab.choose("small")
    tab.page.get_by_text("Schema", exact=True).click()
    tab.button("Example schema").click()
    tab.set("Token limit", 3)
    tab.chat("Where?")
    assert '"required": ["city"]' in json.dumps(site.tgi.requests[-1])
    expect(tab.reply).to_contain_text(re.compile("The JSON was cut.*raise the token limit and ask again"))
    expect(tab.button("Continue")).to_have_count(0)

    tab.set("Token limit", 4)
    tab.chat("Where?")
    expect(tab.reply).to_contain_text("cut after 4 tokens")
    tab.set("Token limit", 40)
    tab.continue_reply("Ask again")
    expect(tab.page.locator(".turn .text:visible")).to_have_text(["Where?", '{"city": "Oslo"}'])
    assert site.tgi.last_prompt.count("Where?") == 1


def test_a_loop_offers_a_retry_first_and_a_refused_retry_loses_nothing(tab, engine):
    engine.say(" round and", ends=False)
    tab.chat("Go on")
    expect(tab.reply).to_contain_text("It repeats itself")
    expect(tab.reply.get_by_role("button")).to_have_text(["Ask again", "Continue"])
    tab.choose("idle")
    tab.button("Ask again").click()
    tab.expect_alert("leaving is draining")
    expect(tab.answer).to_contain_text("round and round")
    tab.choose("chat")
    tab.expect_no_alert()


def test_a_reload_keeps_the_chat_its_tokens_and_the_form(tab, engine):
    engine.say("<think>Hm.</think>One two three")
    tab.open("System message")
    tab.set("System message", "Be brief.")
    tab.chat("Hi")
    tab.set("Token limit", len(engine.encode("<think>Hm.</think>One two")))
    tab.chat("Count")
    tab.draft.fill("Not sent yet")
    before = tab.page.locator("#turns, .panels").all_text_contents()
    tab.page.reload()
    expect(tab.page.locator("#turns, .panels")).to_have_text(before)
    expect(tab.draft).to_have_value("Not sent yet")

    engine.say(" three", fault="hang", fault_after=1)
    tab.button("Continue").click()
    expect(tab.answer).to_have_text("One two three")
    assert engine.last_prompt.startswith("<|im_start|>system\nBe brief.") and engine.last_prompt.endswith("One two")
    tab.page.reload()
    expect(tab.answer).to_have_text("One two three")
    expect(tab.button("Continue")).to_be_visible()


def test_an_empty_box_shows_the_value_that_the_engine_gets(tab, engine):
    tab.set("Temperature", "")
    for model, value in (("chat", 1), ("pair", 0.6)):
        tab.choose(model)
        expect(tab.page.get_by_label("Temperature")).to_have_attribute("placeholder", str(value))
        tab.chat(f"Hi, {model}")
        assert engine.requests[-1]["temperature"] == value


def test_a_long_message_is_folded_between_characters(tab):
    tab.chat("a" * 797 + "👩\u200d🚀 and so on")
    assert tab.page.locator(".turn.user .text").text_content() == "a" * 797


def test_a_notice_that_comes_after_the_stream_began_is_shown(tab, engine):
    engine.script = lambda _: Script("Yes." if "</think>" in engine.last_prompt else "<think>" + "so on and " * 9)
    tab.choose("brief")
    tab.chat("Well?")
    expect(tab.answer).to_have_text("Yes.")
    expect(tab.reply).to_contain_text("reasoning_capped The reasoning reached its own limit")


def test_a_file_that_the_gateway_would_refuse_is_named(tab):
    tab.choose("eyes")
    for name, content, words in (
        ("notes.png", b"text", "is not a picture that can be read."),
        ("old.bmp", picture(kind="BMP"), "is not a picture that can be read. Save it as a PNG"),
        ("photo.jpg", picture(kind="JPEG").ljust(7 * 10**6), "has 7 MB, and the limit is 6.2 MB. Scale it down"),
    ):
        tab.attach(name, content)
        tab.expect_alert(f"{name} {words}")
    expect(tab.page.locator("#pictures")).to_be_empty()

    tab.attach("moving.gif", picture(kind="GIF", save_all=True, append_images=[Image.new("RGB", (64, 32), "blue")]))
    expect(tab.button("Remove moving.gif")).to_be_visible()
    tab.expect_no_alert()
    tab.send("What is it?")
    tab.expect_alert("moving.gif: is animated")
    tab.button("Remove moving.gif").click()
    tab.expect_no_alert()


def test_a_dropped_picture_reaches_a_model_that_sees_and_is_named_for_one_that_does_not(tab, site):
    transfer = tab.page.evaluate_handle(
        """(bytes) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([new Uint8Array(bytes)], "red.png", { type: "image/png" }));
          return transfer;
        }""",
        list(picture((64, 32), "red")),
    )
    tab.page.locator("#transcript").dispatch_event("drop", {"dataTransfer": transfer})
    tab.expect_alert("chat takes no pictures, so it cannot get red.png. Remove it, or choose eyes.")
    tab.draft.fill("What is it?")
    tab.button("Send").click()

    tab.choose("eyes")
    tab.expect_no_alert()
    tab.chat("What is it?")
    assert tab.count_requests("/v1/chat/completions") == 1
    assert [(each.size, each.getpixel((0, 0))) for each in site.seeing.last_images] == [((64, 32), (255, 0, 0))]
    assert SHOWN in "".join(tab.pieces()) and tab.ids() == site.seeing.requests[-1]["prompt"]
    expect(tab.prompt).to_contain_text("The engine expands it, which adds 8 tokens.")
    expect(tab.page.locator(".turn.user").get_by_role("img")).to_be_visible()
    expect(tab.button("Remove red.png")).to_have_count(0)
    tab.choose("chat")
    tab.expect_alert("cannot get red.png. Start a new chat, or choose eyes.")
    tab.button("New chat").click()
    tab.expect_no_alert()
