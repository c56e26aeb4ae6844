import os
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.process import one_model, user, wait_until

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]
KEYS = [
    {"name": "team", "key": "team-secret", "tokens_per_day": 1000},
    {"name": "ops", "key": "ops-secret", "admin": True, "requests_per_minute": 1},
]


def test_keys_and_a_restart_are_named_and_the_chosen_model_is_kept(open_tab, start_engine, start_gateway, tmp_path):
    config = one_model(start_engine().backend(name="main")) | {"keys": KEYS, "aliases": [{"name": "b", "to": "chat"}]}
    gateway = start_gateway(config)
    tab = open_tab(f"{gateway.url}/ui")
    page, field = tab.page, tab.page.get_by_label("API key")
    expect_alert = tab.expect_alert

    def enter(key):
        expect(field).to_be_focused()
        page.keyboard.type(f"{key}\n")

    expect_alert("This gateway needs an API key.")
    enter("wrong")
    expect_alert("The gateway does not know this key.")
    enter("team-secret")
    tab.chat("Hi")
    expect(tab.answer).to_have_text("Hello.")

    tab.choose("b")
    tab.button("Key").click()
    enter("wrong")
    expect_alert("The gateway does not know this key.")
    expect(page.locator("#chat-problem")).to_be_empty()
    enter("team-secret")
    expect(tab.model).to_have_value("b")

    tab.go_to("Fleet")
    expect_alert("This key is not an admin's.")
    tab.go_to("Try")
    tab.expect_no_alert()

    gateway.write_config(config | {"keys": KEYS[1:]})
    wait_until(lambda: gateway.http.get("/v1/key", headers={"x-api-key": "team-secret"}).status_code == 401)
    tab.send("Again")
    expect_alert("The gateway does not know this key.")
    gateway.write_config(config)
    wait_until(lambda: gateway.http.get("/v1/key", headers={"x-api-key": "team-secret"}).is_success)
    tab.chat("Again")
    tab.expect_no_alert()

    gateway.stop()
    expect_alert("The gateway does not answer.")
    os.mkfifo(pins := tmp_path / "pins.json")  # the gateway is starting until this has been written
    config["models"][0]["pins"] = str(pins)
    config["aliases"].append({"name": "c", "to": "chat"})
    gateway = start_gateway(config, arguments=["--port", urlsplit(gateway.url).port], ready=False)
    expect_alert("The gateway is starting.")
    with pins.open("w") as pipe:
        pins.unlink()
        pins.write_text("[]")  # for the readings that follow
        pipe.write("[]")
    expect(tab.model.get_by_role("option")).to_have_text(["chat", "b", "c"])
    expect(tab.model).to_have_value("b")
    tab.expect_no_alert()
    usage = gateway.client_for("team-secret").chat.completions.create(model="b", messages=user("Hi")).usage
    left = gateway.http.get("/v1/key", headers={"x-api-key": "team-secret"}).json()["tokens_per_day"]["remaining"]

    tab.go_to("Fleet")
    expect_alert("This key is not an admin's. Fleet needs a key with admin: true. Enter one above, or ask")
    enter("ops-secret")
    team = tab.section("Keys").locator("dd").first
    expect(team).to_contain_text(
        f"{usage.prompt_tokens} prompt tokens · {usage.completion_tokens} reply tokens · 0 cut"
    )
    expect(team).to_contain_text(f"{left} of 1,000 tokens a day left")
    page.reload()
    expect(tab.row("main")).to_contain_text("ready")

    page.get_by_role("link", name="Try").click()
    tab.button("Preview tokens").click()
    expect(tab.prompt).to_contain_text("Preview for")
    tab.send("Hi")
    expect_alert("This key has used its 1 requests a minute. Try again in")

    assert not any("secret" in request.url for request in tab.requests)
    assert "secret" not in page.content() + str(tab.context.storage_state())
    expect(page.locator(".turn.user")).to_have_count(2)
    tab.button("Key").click()
    tab.button("Forget key").click()
    expect_alert("This gateway needs an API key.")
    assert not re.search("secret|Again|Hello", page.evaluate("JSON.stringify(sessionStorage)") + page.content())
    expect(tab.draft).to_be_empty()
