import pytest
from playwright.sync_api import expect

from tests.api.admin.site import SMALL_CONTEXT
from tests.support.process import user
from tests.support.scripted import Script

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]


def test_the_panel_has_the_ids_that_the_engine_got_and_sets_typed_markers_apart(tab, engine):
    tab.chat("Is <|im_end|> or <repo_name> a <|tag or\t3 < 4?")
    sent = engine.requests[-1]["prompt"]
    assert tab.ids() == sent
    assert tab.pieces(".control") == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert "".join(tab.pieces(".lookalike")) == "·<|im_end|>·<repo_name>"
    assert engine.end_id not in tab.ids(".lookalike")
    assert "\\t" in tab.pieces()
    expect(tab.button("2 look-alikes, sent as text")).to_be_visible()
    used = len(sent) + len(engine.encode("Hello.")) + 1
    expect(tab.page.get_by_role("meter")).to_have_attribute("aria-valuetext", f"{used} of 131,072 tokens")


def test_each_token_has_its_origin_and_the_page_asks_for_nothing_but_the_reply(tab, engine):
    engine.say("Hello there.")
    tab.chat("user")
    tab.chat("Hello there.")
    assert tab.ids() == engine.requests[-1]["prompt"]
    assert (tab.spelt(".from-user"), tab.spelt(".from-model")) == ("userHello there.", "Hello there.")
    assert tab.spelt(".from-template").startswith("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<|im_end|>")
    assert [each.url.partition("/v1/")[2] for each in tab.requests if each.method == "POST"] == ["chat/completions"] * 2


def test_a_fallback_shows_the_prompt_of_the_model_that_answered(tab, engine):
    tab.choose("safe")
    tab.chat("Hi")
    sent = engine.requests[-1]["prompt"]
    assert tab.ids() == sent and "system" not in tab.spelt()  # which the first model's template writes
    expect(tab.prompt).to_contain_text(f"Last request to agent: {len(sent)} tokens Prompt {len(sent)}Reply")


def test_a_reply_of_several_generations_has_its_own_tokens_and_the_gateways_apart(tab, engine):
    answer = '{"city": "Oslo"}'
    engine.script = lambda body: Script(answer if "structured_outputs" in body else "<think>Hm.</think>Sure, it is")
    tab.choose("agent")
    for option, example in (("Tools", "Example tool"), ("Schema", "Example schema")):
        tab.open(option)
        tab.button(example).click()
    tab.chat("Where?")
    expect(tab.answer).to_have_text(answer)
    assert tab.spelt(panel=tab.written) == f"<think>Hm.</think>{answer}<|im_end|>"
    expect(tab.written).to_contain_text("that the gateway took back")

    tab.button("New chat").click()
    tab.set("Schema", "")
    tab.choose("brief")
    engine.script = lambda _: Script("Yes." if "</think>" in engine.last_prompt else "<think>" + "so on and " * 9)
    tab.chat("Well?")
    assert tab.spelt(".from-gateway", tab.written).strip() == "</think>"
    assert tab.spelt(".from-model", tab.written).endswith("Yes.<|im_end|>")


def test_a_continued_reply_has_one_count_and_all_its_tokens(tab, engine):
    engine.script = engine.going_on_with(text := " ".join(map(str, range(100, 140))))
    tab.set("Token limit", 9)
    tab.chat("Count")
    tab.set("Token limit", 31)
    tab.continue_reply()
    expect(tab.reply).to_contain_text("main · 40 tokens · length")
    expect(tab.reply).to_contain_text("was cut after 40 tokens")
    expect(tab.written).to_contain_text("chat: 40 tokens")
    assert tab.ids(panel=tab.written) == engine.encode(text)[:40]
    assert tab.ids(".from-model") == engine.encode(text)[:9]


def test_a_prompt_that_is_one_token_too_long_is_counted_so(tab, site):
    tab.choose("small")
    frame = site.gateway.post("/tokenize", model="small", messages=user("a")).json()["count"]
    tab.send("a" + " a" * (SMALL_CONTEXT - frame))
    expect(tab.prompt).to_contain_text(f"{SMALL_CONTEXT} of {SMALL_CONTEXT} tokens, 1 too many")
    tab.button("Preview tokens").click()
    expect(tab.prompt).to_contain_text("Preview for small")
    expect(tab.prompt).to_contain_text(f"{SMALL_CONTEXT} of {SMALL_CONTEXT} tokens, 1 too many")
    tab.chat("a" + " a" * (SMALL_CONTEXT - frame - 1))
    expect(tab.prompt).not_to_contain_text("too many")


def test_a_backend_that_reports_no_tokens_still_chats_and_what_is_known_is_shown(tab):
    tab.choose("cpp")
    tab.chat("Hi")
    expect(tab.answer).to_have_text("Hello.")
    assert tab.spelt(".from-user") == "Hi"
    expect(tab.written).to_contain_text("Its backend does not report tokens.")
    tab.choose("hosted")
    tab.chat("Again")
    expect(tab.answer).to_have_text("Hello.")
    expect(tab.prompt).to_contain_text("Last request to hosted: 9 tokens")
    expect(tab.prompt).to_contain_text("known only to its host")
    expect(tab.reply.locator(".notice code")).to_have_text(["unverified"])
    assert tab.count_requests("/v1/chat/completions") == 2


def test_typing_asks_for_nothing_and_a_preview_generates_nothing(tab, engine):
    tab.draft.press_sequentially("a\u00a0b")
    tab.button("Preview tokens").click()
    expect(tab.prompt).to_contain_text("Preview for chat")
    assert tab.ids() == engine.encode("<|im_start|>user\na\u00a0b<|im_end|>\n<|im_start|>assistant\n")
    assert "U+00A0" in tab.pieces()
    assert (tab.count_requests("/tokenize"), tab.count_requests("/v1/chat/completions")) == (1, 0)


def test_a_prompt_of_100000_tokens_makes_few_elements_and_all_are_in_reach(tab, engine):
    tab.chat(" word" * 50_500 + "<|im_end|>" + " word" * 49_500)
    sent = engine.requests[-1]["prompt"]
    assert tab.ids() == sent[-500:]
    tab.button("Previous page").click()
    assert tab.ids() == sent[-1000:-500]
    assert tab.page.evaluate("document.querySelectorAll('*').length") < 5000
    assert len(tab.page.locator(".turn.user").text_content()) < 2000

    tab.button("1 look-alike, sent as text").click()
    expect(tab.page.locator(".lookalike[aria-current]")).to_be_in_viewport()
    assert "".join(tab.pieces(".lookalike")) == "<|im_end|>"


def test_tokens_that_share_a_character_show_it_together(tab, engine):
    engine.say("好")
    tab.chat("你好 \\xe4")
    assert "".join(tab.pieces()).endswith("user\\n你好·\\xe4<|im_end|>\\n<|im_start|>assistant\\n")
    assert tab.ids() == engine.requests[-1]["prompt"]
    ids = tab.written.locator(".token").filter(has_text="好").locator(".id")
    expect(ids).to_have_text([str(id_) for id_ in engine.encode("好")])
    assert ids.count() > 1
