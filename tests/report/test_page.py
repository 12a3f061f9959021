"""Browser tests of the report's totals, charts, escaping and layout."""

import contextlib
import re
import socket

import pytest
from playwright.sync_api import expect

import agentwatch
from agentwatch import Halted, history, report, watch_llm, watch_loop, watch_message, watch_tool
from agentwatch._hash_keys import read_store_key
from agentwatch._records import Usage
from tests.support.browser import MonitoredPage
from tests.support.journals import Journal
from tests.support.reports import (
    list_visible_seqs,
    read_metrics,
    record_loop,
    record_tool_call,
    send_ring_messages,
)


def test_charts_are_to_scale_and_link_to_cycle(open_report):
    record_loop()
    page = open_report()
    assert read_metrics(page) | {"Duration": ""} == {
        "Duration": "",
        "Cycles": "7",
        "Steps": "13",
        "Tokens": "31.5k",
        "Cost": "$0.0700",
    }
    expect(page.locator("#tokens-chart .ticks span")).to_have_text(["8,000", "4,000", "0"])
    chart_height = page.locator("#tokens-chart svg").bounding_box()["height"]
    heights = [rect.bounding_box()["height"] for rect in page.locator("#tokens-chart rect.input").all()]
    assert [round(8000 * height / chart_height) for height in heights] == list(range(1000, 8000, 1000))
    assert page.locator("#cost-chart .band").count() == 4
    page.locator("#cost-chart a").nth(2).hover()
    expect(page.locator("#cost-chart .readout")).to_have_text("Cycle 3: 3,000 in, 500 out, $0.0100")
    page.locator("#cost-chart a").nth(2).click()
    expect(page.locator("#details")).to_contain_text("Step 5 · LLM call")


def test_estimated_and_unpriced_costs_are_marked(open_report, store):
    journal = Journal(store)
    run = journal.start_run()
    run.add_llm_call(input_tokens=100, usd=0.5, estimated_calls=1)
    run.add_llm_call("private", input_tokens=100, unpriced_calls=1)
    page = open_report(run.end_run())
    assert (read_metrics(page)["Tokens"], read_metrics(page)["Cost"]) == ("~200", "~$0.5000+")
    expect(page.locator("#by-model td:last-child")).to_have_text(["~$0.5000", "unpriced"])
    assert page.locator("#cost-chart a.estimated").count() == page.locator(".unpriced").count() == 1

    run = journal.start_run()
    run.add_llm_call(input_tokens=100, unpriced_calls=1)
    page = open_report(run.end_run(usage=Usage(100, calls=1, unpriced_calls=1)))
    assert read_metrics(page)["Cost"] == "unpriced"
    expect(page.locator("#cost-chart")).to_contain_text("No call has a known price.")


def test_markup_in_names_and_payloads_is_escaped(open_report):
    markup = '</script><!--<script>"\'></title></q></option><img src=x onerror="document.title=1">{{7*7}}'
    with contextlib.suppress(Halted), watch_loop(markup, input=markup) as run:
        with watch_loop(markup + "child"), watch_llm(markup, model=markup, input={markup: 1}) as step:
            step.usage(input_tokens=1, output_tokens=1)
        with contextlib.suppress(ValueError), watch_tool("fails"):
            raise ValueError(markup)
        watch_message(markup, "b\u202e", markup)
        for _ in range(9):
            record_tool_call(markup, markup, "\x1b[31m\u202e\ud800" + markup)
    history.note(run.id, markup)
    page = open_report(run.id)
    assert page.title() == f"{markup}: halted · agentwatch"
    for selector in (
        "h1",
        ".note",
        ".evidence",
        "#by-model",
        "#by-agent",
        "#pairs",
        "#message",
        "#lifelines",
    ):
        expect(page.locator(selector).first).to_contain_text(markup)
    for seq in (1, 2, 3, 4):
        page.locator(f'#rows [data-seq="{seq}"]').click()
        expect(page.locator("#details")).to_contain_text(markup)
    expect(page.locator("#details")).to_contain_text(r"\x1b[31m\u202e")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert not re.search("[\x1b\u202e]", page.locator("body").inner_text())


def test_content_security_policy_blocks_requests(browser, tmp_path):
    record_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        page = MonitoredPage(browser, report.write("last", tmp_path).as_uri()).page
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        violations = page.evaluate(
            """address => new Promise(resolve => {
                const seen = [];
                document.addEventListener("securitypolicyviolation", event => {
                    if (seen.push(event.effectiveDirective) === 2) resolve(seen.sort());
                });
                new Image().src = address;
                fetch(address).catch(() => {});
                setTimeout(() => resolve(seen), 20000);
            })""",
            url,
        )
        page.close()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert violations == ["connect-src", "img-src"]


def test_empty_run_shows_empty_state(open_report):
    with watch_loop("idle"):
        pass
    page = open_report()
    expect(page.locator("#findings")).to_contain_text("No findings. The run finished normally.")
    expect(page.locator("#no-steps")).to_be_visible()
    expect(page.locator("header")).not_to_contain_text("Input")
    assert page.locator("#timeline-card:visible, #spending, #team").count() == 0


def test_capture_none_shows_loop_without_content(open_report, store):
    agentwatch.configure(capture="none")
    record_loop(text="confidential")
    page = open_report()
    assert "confidential" not in page.content()
    assert list_visible_seqs(page, "[data-loop=repeats]") == [6, 8, 10, 12]
    expect(page.locator(".notices")).to_contain_text('capture="none"')
    stored_hash = history.load().steps[11].start.input_hash
    expect(page.locator("#details")).to_contain_text(read_store_key(store).rehash(stored_hash))


@pytest.mark.parametrize("width", [320, 900])
def test_narrow_viewport_has_no_horizontal_overflow(open_report, width):
    long_text = "unbroken" * 20
    with watch_loop(long_text, input=long_text) as run:
        send_ring_messages([f"{long_text}{number}" for number in range(20)])
        record_loop(long_text, long_text, long_text)
    page = open_report(run.id, width=width)
    assert page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    for selector in (
        "#theme",
        "#search",
        "#filter",
        "#details",
        "#rows .time",
        "#cost-chart svg",
        ".summary",
    ):
        box = page.locator(selector).first.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width, selector


# Returns the lowest WCAG contrast ratio between any visible text and its background.
_MIN_CONTRAST_SCRIPT = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const getLuminance = colours => {
        for (const colour of colours) { context.fillStyle = colour; context.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(value => value / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const listBackgrounds = node =>
        node ? [...listBackgrounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
    const hasText = node => [...node.childNodes].some(value => value.nodeType === 3 && value.data.trim());
    return Math.min(...[...document.querySelectorAll("body *")]
        .filter(node => hasText(node) && node.checkVisibility())
        .map(node => getLuminance(listBackgrounds(node)) / getLuminance([getComputedStyle(node).color]))
        .map(ratio => Math.max(ratio, 1 / ratio)));
}"""


def test_both_themes_meet_contrast_ratio_and_toggle(open_report):
    with watch_loop("team") as run:
        send_ring_messages(["a", "b"])
        record_tool_call("lint", 1, "bad", failed=True)
        record_loop()
    page = open_report(run.id, color_scheme="dark")
    for background in ("rgb(15, 17, 22)", "rgb(246, 247, 249)"):
        expect(page.locator("body")).to_have_css("background-color", background)
        assert page.evaluate(_MIN_CONTRAST_SCRIPT) >= 4.5
        page.locator("#theme").click()


def test_findings_render_without_javascript(browser, tmp_path):
    record_loop()
    page = MonitoredPage(browser, report.write("last", tmp_path).as_uri(), java_script_enabled=False).page
    assert "search was called 4 times" in page.locator("#findings").inner_text()
    assert page.locator("#timeline noscript p").is_visible()
