import os
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.process import one_model

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]
KEYS = [
    {"name": "team", "key": "team-secret"},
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

    gateway.stop()
    tab.go_to("Fleet")
    tab.go_to("Try")
    expect_alert("The gateway does not answer.")
    os.mkfifo(pins := tmp_path / "pins.json")  # the gateway is starting until this has been written
    config["models"][0]["pins"] = str(pins)
    gateway = start_gateway(config, arguments=["--port", urlsplit(gateway.url).port], ready=False)
    expect_alert("The gateway is starting.")
    page.reload()
    expect_alert("The gateway is starting.")
    with pins.open("w") as pipe:
        pins.unlink()
        pins.write_text("[]")  # for the readings that follow
        pipe.write("[]")
    expect(tab.model).to_have_value("b")
    expect(page.locator("#chat-problem")).to_be_empty()

    tab.go_to("Fleet")
    expect_alert("This key is not an admin's. Fleet needs a key with admin: true. Enter one above, or ask")
    enter("ops-secret")
    expect(tab.row("main")).to_contain_text("ready")
    page.reload()
    expect(tab.row("main")).to_contain_text("ready")

    page.get_by_role("link", name="Try").click()
    tab.button("Preview tokens").click()
    expect(tab.prompt).to_contain_text("Preview for")
    tab.send("Hi")
    expect_alert("This key has used its 1 requests a minute. Try again in")

    assert not any("secret" in request.url for request in tab.requests)
    assert "secret" not in page.content() + str(tab.context.storage_state())
    tab.button("Key").click()
    tab.button("Forget key").click()
    expect_alert("This gateway needs an API key.")
    assert "secret" not in page.evaluate("JSON.stringify(sessionStorage)")
