"""Browser tests of the report's message graph and sequence diagram."""

import pytest
from playwright.sync_api import expect

from agentwatch import team, watch_loop, watch_message
from tests.support.reports import SELECTED_ROW, send_ring_messages


def test_sequence_diagram_shows_delivery_status(open_report):
    with watch_loop("team"):
        first, _, third = (team.send("writer", text, sender="planner") for text in ("one", "two", "three"))
        for envelope in (first, first, third):
            team.receive(envelope)
        team.send("planner", "done", sender="writer")
        watch_message("writer", "writer", "a note")
    page = open_report()
    expect(page.locator("#messages .preview")).to_have_text(["one", "two", "three", "done", "a note"])
    expect(page.locator("#messages .tag")).to_have_text(["duplicated", "lost", "unread"])
    classes = page.locator(".arrow").evaluate_all("all => all.map(arrow => arrow.classList[1] ?? '')")
    assert classes == ["", "", "", "reverse", "self"]
    expect(page.locator("#pairs tbody tr").first).to_contain_text("1 lost, 1 duplicated")
    assert (page.locator(".edge").count(), page.locator(".edge.lossy").count()) == (3, 1)
    expect(page.locator("#rows .tag")).to_have_text(["received", "duplicate", "received"])
    page.locator("#messages").press("Enter")  # the lost message is selected initially
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "2")


def test_fifty_agents_are_labeled_and_filterable(open_report):
    names = [f"agent-{number}" for number in range(50)]
    with watch_loop("team"):
        send_ring_messages(names[::-1], rounds=2)
    page = open_report()
    expect(page.locator("#lifelines span")).to_have_text(names)
    expect(page.locator(".node text")).to_have_text(names)
    arrow = page.locator(".arrow").first.bounding_box()
    for end, index in ((arrow["x"], 48), (arrow["x"] + arrow["width"], 49)):
        name = page.locator("#lifelines span").nth(index).bounding_box()
        assert end == pytest.approx(name["x"] + name["width"] / 2, abs=1.5)
    page.locator(".node").first.focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#message-count")).to_have_text("4 of 100 messages")
    expect(page.locator("#lifelines span")).to_have_text(names[:3])
    assert page.locator(".edge.highlighted").count() == page.locator("#pairs tbody tr:visible").count() == 2
    page.locator(".node circle").nth(1).click()
    expect(page.locator("#message-count")).to_have_text("100 messages")


def test_remote_child_run_is_listed_with_its_messages(open_report, python):
    with watch_loop("parent") as run:
        source = """
            from agentwatch import watch_loop, watch_message
            with watch_loop("worker"):
                watch_message("worker", "parent", "finished my part")
        """
        python(source, **team.environ({}))
    page = open_report(run.id)
    expect(page.locator("#rows .run")).to_contain_text("In another process")
    expect(page.locator(".notices")).to_contain_text("exclude 1 child run")
    expect(page.locator("#message")).to_contain_text("not in this timelinefinished my part")
