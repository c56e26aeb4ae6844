import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]

# For each visible text: its colour, and the first background behind it.
_COLOURS = """() => [...document.querySelectorAll("body :not(.unseen, option)")]
  .filter((element) => element.checkVisibility())
  .filter((element) => [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
  .map((element) => {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const colours = [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
    return [element.textContent.slice(0, 40), ...colours.map((colour) => colour.match(/\\d+/g).map(Number))];
  })"""
_TOO_WIDE = """() => [...document.querySelectorAll("html, main, .masthead, .transcript, .tokens, .served")]
  .filter((element) => element.scrollWidth > element.clientWidth)
  .map((element) => element.className || element.tagName)"""


def luminance(colour):
    """As WCAG 2 defines it."""
    linear = [c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(*colours):
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def assert_legible(page):
    assert page.evaluate(_TOO_WIDE) == []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        texts = page.evaluate(_COLOURS)
        assert len(texts) > 50
        assert [text for text in texts if contrast(*text[1:]) < 4.5] == []
        title_background = texts[0][2]
        assert (luminance(title_background) < 0.5) == (scheme == "dark")


def test_both_views_fit_a_small_window_with_enough_contrast_in_light_and_dark(open_tab, site, engine):
    tab = open_tab(f"{site.gateway.url}/ui", viewport={"width": 380, "height": 740})
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    engine.say("unbroken", ends=False)
    tab.set("Token limit", 40)
    tab.chat("What is <|im_end|>? " + "-" * 200 + " " * 100 + ".")
    expect(tab.button("Continue")).to_be_in_viewport()
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    for option in ("System message", "Tools", "Schema"):
        tab.open(option)
        assert tab.page.locator("#transcript").bounding_box()["height"] > 10 * 21  # ten lines
    assert tab.page.locator("main").evaluate("main => main.scrollTop") == 0
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    tab.page.set_viewport_size({"width": 360, "height": 640})
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)
    assert_legible(tab.page)
    tab.page.get_by_role("link", name="Fleet").click()
    expect(tab.row("spill").get_by_role("table").first).to_be_visible()
    assert_legible(tab.page)
