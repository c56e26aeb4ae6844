"""A browser tab on the page, used as a person uses it."""

import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


class Tab:
    """Leaving it fails on a script's error, on a breach of the page's policy, and on a request to another origin."""

    def __init__(self, browser, url, **options):
        self.context = browser.new_context(**options)
        self.page = page = self.context.new_page()
        self.origin, self.requests, self.faults = urlsplit(url)[:2], [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note_fault)
        page.goto(url)
        self.draft = page.get_by_label("Message", exact=True)
        self.reply = page.locator(".turn.assistant").last
        self.answer = self.reply.locator(".answer")
        self.prompt = page.get_by_role("region", name="What the model sees")
        self.written = page.get_by_role("region", name="What the model wrote")
        self.model = page.get_by_role("combobox", name="Model")

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.context.close()
        if kind is None:
            assert not self.faults
            assert {urlsplit(request.url)[:2] for request in self.requests} == {self.origin}

    def _note_fault(self, message):
        # The browser also logs each answer of 400 or more, which the page handles.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=isinstance(name, str))

    def set(self, label, value):
        self.page.get_by_label(label, exact=True).fill(str(value))

    def choose(self, model):
        self.model.select_option(model)

    def go_to(self, view):
        self.page.get_by_role("link", name=view).click()

    def expect_alert(self, text):
        expect(self.page.get_by_role("alert").filter(has_text=text)).to_be_visible()

    def expect_no_alert(self):
        expect(self.page.get_by_role("alert").filter(has_text=re.compile("."), visible=True)).to_have_count(0)

    def open(self, option):
        self.page.locator("summary").get_by_text(option, exact=True).click()

    def attach(self, name, content):
        self.page.locator("#picture-file").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})

    def continue_reply(self, button="Continue"):
        with self.page.expect_request("**/v1/chat/completions"):
            self.button(button).click()
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def send(self, text):
        expect(self.button("Send")).to_be_visible()
        self.draft.fill(text)
        with self.page.expect_request("**/v1/chat/completions"):
            self.draft.press("Enter")

    def chat(self, text):
        """Waits for the reply's end, and for the prompt's tokens."""
        self.send(text)
        expect(self.reply).to_have_attribute("aria-busy", "false")
        expect(self.prompt).to_contain_text("Last request to")

    def ids(self, kind="", panel=None):
        return [int(text) for text in (panel or self.prompt).locator(f".token{kind} .id").all_text_contents()]

    def pieces(self, kind="", panel=None):
        return (panel or self.prompt).locator(f".token{kind} .piece").all_text_contents()

    def spelt(self, kind="", panel=None):
        return "".join(self.pieces(kind, panel)).replace("·", " ").replace("\\n", "\n")

    def count_requests(self, path):
        return sum(urlsplit(request.url).path == path for request in self.requests)

    def section(self, name):
        return self.page.locator(".served").filter(has=self.page.get_by_role("heading", name=name, exact=True))

    def row(self, name):
        return self.page.locator(".row").filter(has=self.page.locator(".name").get_by_text(name, exact=True))
