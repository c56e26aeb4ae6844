import re

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("page")]
ALIASES = {
    "brief": "Leads to agent. Defaults: max_reasoning_tokens: 3",
    "safe": "Leads to idle. Falls back to agent.",
    "split": "Leads to chat (95%), agent (5%).",
}


def colour_of(locator):
    return locator.first.evaluate("element => getComputedStyle(element.querySelector('.badge') ?? element).color")


def readable(token):
    return token["piece"].replace("Ġ", "·").replace("Ċ", "\\n")


def test_a_quarantined_replica_shows_both_sequences_side_by_side(open_tab, site):
    tab = open_tab(f"{site.gateway.url}/ui/#fleet")
    finding = next(each for each in site.gateway.replicas()[1]["findings"] if each["check"] == "tokenize")
    index, ours, theirs = (finding["difference"][name] for name in ("index", "expected", "actual"))
    row = tab.row("spill")
    expect(tab.page.get_by_text("10 models, 9 of 11 replicas ready")).to_be_visible()
    expect(row.locator("summary")).to_contain_text(re.compile("tgi · bitsandbytes-nf4.*quarantined.*Tier 1"))
    report = row.get_by_role("listitem").filter(has=tab.page.get_by_text("tokenize", exact=True))
    expect(report.get_by_text(finding["cause"].replace("`", ""))).to_be_visible()
    expect(report.get_by_text(finding["fix"])).to_be_visible()

    parting = report.locator("tr.first")
    sides = [text for side in (ours, theirs) for text in (f"differs: {side[index]['id']}", readable(side[index]))]
    assert parting.locator("th, td").all_text_contents() == [str(index), *sides]
    left, right = (parting.locator("td.id").nth(side).bounding_box() for side in (0, 1))
    assert left["y"] == right["y"] and left["x"] < right["x"]
    assert report.locator("tbody tr:first-child .differs").count() == 0

    report.get_by_role("button", name="Show all").click()
    for column, tokens in (("nth-child(2)", ours), ("nth-last-child(2)", theirs)):
        shown = report.locator(f"td.id:{column}").all_text_contents()
        assert [int(text.removeprefix("differs: ")) for text in shown] == [token["id"] for token in tokens]
    # The backend's extra tokens shift the rest, whose equal tokens must still share a row.
    assert len(theirs) > len(ours)
    last = report.locator("tbody tr").last.locator("td").all_text_contents()
    assert last == [str(ours[-1]["id"]), readable(ours[-1])] * 2


def test_load_and_state_follow_the_gateway_and_the_reader_keeps_their_place(tab, engine, site, cleanup):
    engine.say("One two", fault="hang", fault_after=1)
    tab.send("Count")
    expect(tab.answer).to_have_text("One")
    tab.page.get_by_role("link", name="Fleet").click()
    expect(tab.row("main")).to_contain_text("Load 1 / 4")
    expect(tab.section("pair").locator(".traits .badge")).to_have_text(["passed", "passed"])
    show_all = tab.section("broken").get_by_role("button", name="Show all")
    show_all.click()
    tab.row("spill").locator("summary").press("Enter")

    cleanup.callback(site.wait_until_settled)
    cleanup.callback(engine.start)
    engine.stop()
    row = tab.row("main")
    expect(row.locator("> summary")).to_contain_text(re.compile("down.*Load 0 / 4.*Old checks"))
    outage = row.locator(".callout").inner_text()
    assert f"gets no requests. The last check found: no answer. Check that its engine runs at {engine.url}" in outage
    assert "Cannot connect" not in outage and "Cannot connect" in row.locator(".callout").text_content()
    expect(row.get_by_text("These checks are old")).to_be_visible()
    expect(tab.section("pair").locator(".traits")).to_contain_text("it is from before left went down.old right:")
    expect(tab.section("agent").locator(".traits")).to_contain_text("warning sql is on 0 of 1 ready replica")
    assert colour_of(row.get_by_text("passed", exact=True)) != (green := colour_of(still_passed := tab.row("Files")))
    expect(tab.section("broken").get_by_role("button", name="Show the first difference only")).to_be_visible()
    expect(tab.row("spill").locator("summary")).to_be_focused()
    expect(tab.row("spill").locator(".report")).to_be_hidden()

    tab.page.route("**/admin/status?*", lambda route: route.abort())
    expect(tab.page.get_by_text("The gateway does not answer. What follows is its last report.")).to_be_visible()
    assert colour_of(still_passed) != green


def test_files_that_fail_name_the_check_and_its_remedy_in_both_views(tab):
    words = re.compile("failed the check pins: a text no longer has its pinned ids. Restore the tokenizer")
    tab.choose("broken")
    tab.send("Hi")
    tab.expect_alert(words)
    tab.go_to("Fleet")
    broken = tab.section("broken")
    expect(broken.locator("> .callout")).to_contain_text(words)
    texts = broken.locator("tbody td:last-child").all_text_contents()
    assert texts[0].startswith("你 1/") and "好" in "".join(texts) and not re.search(r"[ĠĊ]|\\x", "".join(texts))


def test_reply_formats_adapters_agreement_aliases_tasks_and_draining_are_shown(tab, site):
    offered = ["chat", "small", "agent", "sql", "broken", "idle", "eyes", "pair", "cpp", "hosted", *ALIASES]
    expect(tab.model.get_by_role("option")).to_have_text(offered)
    tab.go_to("Fleet")
    expect(tab.section("agent").locator(".traits")).to_contain_text("Reasoning<think>REASONING</think>AnswerANSWER")
    expect(tab.section("agent").locator(".traits")).to_contain_text('Tool call<tool_call>\\n{"name":·"NAME"')
    expect(tab.section("agent").locator(".traits")).to_contain_text("sql is on 1 of 2 ready replicas: first")
    expect(tab.section("agent").locator(".traits")).to_contain_text("warning odd: its logprobs differ by 1.00 a token")
    expect(tab.section("small").locator(".traits")).to_contain_text("Reasoningnone")
    expect(tab.section("vectors")).to_contain_text(re.compile("embeds.*Route/v1/embeddings"))
    expect(tab.section("Aliases").locator("dd")).to_have_text(list(ALIASES.values()))
    fingerprint = site.gateway.chat(model="pair").system_fingerprint
    expect(tab.section("pair").locator(".traits")).to_contain_text(f"Defaultstemperature: 0.6Fingerprint{fingerprint}")
    expect(tab.section("chat").locator(".traits")).to_contain_text(re.compile("fp_.* on main.*fp_.* on spill.*bitsand"))
    expect(tab.section("hosted")).to_contain_text(f"theirs0 in flightHost{site.host.url}Defaultsseed: 7")
    tab.row("leaving").get_by_text("draining").click()
    expect(tab.row("leaving").get_by_text("it gets no new requests")).to_be_visible()
