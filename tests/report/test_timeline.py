"""Browser tests of the report's timeline and details panel."""

import threading

from playwright.sync_api import expect

from agentwatch import bind, history, watch_llm, watch_loop, watch_tool
from agentwatch.report import _rows
from tests.support.journals import Journal
from tests.support.reports import (
    SELECTED_ROW,
    get_bar_extent,
    list_visible_seqs,
    read_metrics,
    record_loop,
    record_tool_call,
)


def test_loop_steps_are_marked_and_linked_from_finding(open_report):
    record_loop()
    page = open_report()
    expect(page.locator("#status")).to_have_text("halted: loop")
    expect(page.locator(".finding .kind").first).to_have_text("loop")
    assert list_visible_seqs(page, "[data-loop=repeats]") == [6, 8, 10, 12]
    assert list_visible_seqs(page, "[data-loop=between]") == [7, 9, 11]

    page.locator(".chips a", has_text="8").click()
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "8")
    expect(page.locator(SELECTED_ROW)).to_be_in_viewport()
    expect(page.locator("#details")).to_contain_text("The same input and result as step 6")
    expect(page.locator("#details pre")).to_have_text(['query: "nothing"', "nothing"])

    page.keyboard.press("Home")
    page.locator(".chips a", has_text="8").click()  # the URL fragment does not change
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "8")

    page.get_by_role("button", name="Show these 4 steps alone").click()
    assert list_visible_seqs(page) == [6, 8, 10, 12]
    page.locator(".evidence a", has_text="11").click()  # the filter hides this step
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "11")
    page.go_back()
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "8")


def test_llm_text_and_tool_calls_are_shown_separately(open_report):
    @watch_llm
    def call_model(text):
        tool_call = {"type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
        return {"choices": [{"message": {"content": text, "tool_calls": [tool_call]}}]}

    with watch_loop("agent"):
        call_model("I will look."), call_model(None)
    page = open_report()
    expect(page.locator("#rows .preview")).to_have_text(["I will look.", 'read {"path":"a.py"}'])
    expect(page.locator("#details h3")).to_have_text(["Input", "Output", "Asked for"])


def test_timeline_supports_keyboard_navigation(open_report):
    record_loop()
    page = open_report()
    press = page.keyboard.press
    press("/")
    page.keyboard.type("PAGE 1")
    assert list_visible_seqs(page) == [4]
    press("ControlOrMeta+a")
    page.keyboard.type("#7")
    for key, seq in [("Enter", 7), ("ArrowUp", 6), ("Home", 1), ("ArrowUp", 1), ("ArrowDown", 2)]:
        press(key)
        assert list_visible_seqs(page, "[aria-selected=true]") == [seq]
    expect(page.locator("#rows")).to_have_attribute("aria-activedescendant", "rows-1")
    press("Tab")
    expect(page.locator("#details")).to_be_focused()
    for key in ("Tab", "Tab", "ArrowRight"):  # each chart is one tab stop
        press(key)
    expect(page.locator("#cost-chart a").nth(1)).to_be_focused()
    press("Enter")
    expect(page.locator(SELECTED_ROW)).to_have_attribute("data-seq", "3")
    expect(page.locator("#rows")).to_be_focused()


def test_long_timeline_renders_only_visible_rows(open_report, store):
    run = Journal(store).start_run(at=10**18)
    for number in range(1, 10_001):
        seq = run.open("fetch", input=f"item-{number}.")
        run.wait(1)
        run.close(seq, "timeout" if number == 4321 else "ok")
    page = open_report(run.end_run(), "#step-9000")
    expect(page.locator(SELECTED_ROW)).to_contain_text("item-9000.")
    expect(page.locator(SELECTED_ROW)).to_be_in_viewport()
    assert len(list_visible_seqs(page)) < 40
    assert get_bar_extent(page, 9000)[1] - get_bar_extent(page, 9000)[0] > 6, (
        "the axis follows the rows in view"
    )
    page.keyboard.press("End")
    expect(page.locator(SELECTED_ROW)).to_contain_text("item-10000.")
    expect(page.locator(SELECTED_ROW)).to_be_in_viewport()
    page.locator("#map").click()
    expect(page.locator('#rows [data-seq="5000"]')).to_be_visible()
    assert page.locator("#map .error").count() == 1
    page.locator("#filter").select_option("failed")
    assert list_visible_seqs(page) == [4321]
    expect(page.locator("#count")).to_have_text("1 of 10,000 steps")
    page.locator("#search").fill("(no such [text")
    expect(page.locator("#count")).to_have_text("0 of 10,000 steps")


def test_large_integer_is_shown_without_precision_loss(open_report):
    with watch_loop("agent"):
        record_tool_call("refund", {"order": 9007199254740993}, None)
    expect(open_report().locator("#details pre").first).to_contain_text("9007199254740993")


def test_open_step_is_shown_for_live_and_dead_runs(open_report, spawn):
    child = spawn("""
        from agentwatch import watch_loop, watch_tool
        with watch_loop("agent") as run, watch_tool("ask"):
            print(run.id)
            input()
    """)
    run = child.stdout.readline().strip()
    page = open_report(run)
    expect(page.locator("#status")).to_have_text("running")
    expect(page.locator(".notices")).to_contain_text("had not ended")
    expect(page.locator("#details")).to_contain_text("open for")
    child.kill()
    child.wait()
    page = open_report(run)
    expect(page.locator("#status")).to_have_text("died")
    expect(page.locator(".finding .kind")).to_have_text("died")
    expect(page.locator(f"{SELECTED_ROW} .status")).to_have_text("open")
    assert page.locator(".notices").count() == 0


def test_parallel_child_runs_group_their_steps_and_overlap(open_report):
    barrier = threading.Barrier(2, timeout=60)

    def run_child(name):
        with watch_loop(name):
            for index in range(2):
                with watch_tool(f"{name}-tool", input=index):
                    barrier.wait()

    with watch_loop("parent") as run:
        threads = [threading.Thread(target=bind(run_child), args=[name]) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    page = open_report(run.id)
    names = page.locator("#rows .name").all_inner_texts()
    assert sorted([names[:3], names[3:]]) == [["a", "a-tool", "a-tool"], ["b", "b-tool", "b-tool"]]
    first_extent, _, second_extent, _ = (get_bar_extent(page, seq) for seq in list_visible_seqs(page))
    assert max(first_extent[0], second_extent[0]) < min(first_extent[1], second_extent[1])
    left = [label.bounding_box()["x"] for label in page.locator("#rows .name").all()]
    assert left[0] == left[3] < left[1]

    child = history.load(run.id).children[0]
    page = open_report(child.id)
    assert list_visible_seqs(page) == [step.seq for step in child.steps]
    expect(page.locator("header")).to_contain_text(f"started by run {run.id[:10]}")


def test_dropped_and_omitted_steps_are_counted(open_report, store, monkeypatch):
    monkeypatch.setattr(_rows, "MAX_STEPS", 10)
    run = Journal(store).start_run()
    run.seq = 100
    for number in range(50):
        run.add_step(status="timeout" if number == 20 else "ok")
    page = open_report(run.end_run())
    assert read_metrics(page)["Steps"] == "150"
    assert list_visible_seqs(page) == [101, 102, 121, *range(144, 151)]
    expect(page.locator("#rows .gap")).to_contain_text(
        ["100 steps no", "18 steps omitted", "22 steps omitted"]
    )
    expect(page.locator(".notices li")).to_contain_text(["no longer has 100 steps", "10 of 50 steps"])
