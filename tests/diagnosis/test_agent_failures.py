"""Tests the diagnosis of agent failures: loops, budgets, tools, parsing, context size and latency."""

import itertools
import json
import subprocess
import sys
from contextlib import suppress

import pytest

from agentwatch import Halted, ParseError, configure, cycle, guard, parse, watch_loop, watch_tool
from agentwatch._diagnosis.rendering import render_text
from tests.support.model_server import Reply


@watch_tool(name="search")
def search_index(query):
    return "nothing found"


@watch_tool(name="page")
def fetch_page(number):
    return f"page {number} says {'x' * number}"


@watch_tool(name="read")
def read_file(path):
    return path.read_text()


@pytest.fixture(params=["preview", "none"])
def capture(request):
    configure(capture=request.param)
    return request.param


def run_search_loop(server, send_chat):
    server.script = lambda request: f"Surely try {request.number} will find it"
    for turn in itertools.count():
        send_chat(f"Turn {turn}")
        search_index("cats")


def test_loop_evidence_includes_response_and_tool_result(server, send_chat, get_findings, capture):
    with pytest.raises(Halted) as halt, watch_loop("agent"):
        run_search_loop(server, send_chat)

    (finding,) = get_findings()
    assert finding.kind == "loop"
    assert finding.steps == halt.value.steps
    text = render_text([finding])
    assert ("will find it" in text and "nothing found" in text) == (capture == "preview")


@pytest.mark.parametrize("mode", ["off", "warn"])
def test_loop_ranks_before_exhausted_budget(mode, server, send_chat, get_finding_kinds, capture):
    with pytest.raises(Halted), watch_loop("agent"), guard.loops(mode=mode), guard.budget(8):
        run_search_loop(server, send_chat)
    assert get_finding_kinds() == ["loop", "budget"]


def test_evidence_quotes_tool_call_once(server, send_chat, get_findings):
    server.script = Reply("This one will find it.", tool_calls=[("search", {"query": "cats"})])
    with pytest.raises(Halted), watch_loop("agent"):
        for turn in range(20):
            send_chat(f"Turn {turn}")
            search_index("cats")
    quotes = [evidence.quote for evidence in get_findings()[0].evidence if evidence.quote]
    assert quotes == ["This one will find it.", '{"query":"cats"}', "nothing found"]


def test_same_error_loop_ranks_before_tool_failure(get_finding_kinds):
    with pytest.raises(Halted), watch_loop("agent"):
        for number in range(20):
            with suppress(LookupError), watch_tool("sql", input=f"select {number} from revenue"):
                raise LookupError("no such table")
    assert get_finding_kinds() == ["loop", "tool_failure"]


@pytest.mark.parametrize("response_text", ["", 'I will "look".', "long " * 500])
@pytest.mark.parametrize("query", ["cats", "many cats " * 500])
def test_evidence_separates_response_text_from_tool_calls(
    response_text, query, server, send_chat, get_findings
):
    server.script = Reply(response_text, tool_calls=[("search", {"query": query}), ("page", {"number": 1})])
    with pytest.raises(KeyError), watch_loop("agent"):
        {}[send_chat()]
    *text_evidence, call_evidence, _ = get_findings()[0].evidence
    assert [evidence.quote[:20] for evidence in text_evidence] == [response_text[:20]] * bool(response_text)
    assert call_evidence.text.endswith("asked for")
    if len(response_text + query) < 100:
        assert call_evidence.quote == 'search {"query":"cats"}; page {"number":1}'


def test_loop_is_reported_when_budget_halts_first(server, send_chat, get_finding_kinds):
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(4):
        run_search_loop(server, send_chat)
    assert get_finding_kinds() == ["loop", "budget"]


def test_unenforced_loop_halt_is_reported(get_findings):
    configure(enforce=False)
    with watch_loop("agent"):
        for _ in range(8):
            search_index("cats")
    (finding,) = get_findings()
    assert finding.kind == "loop"


def test_earlier_loop_ranks_after_exhausted_budget(get_finding_kinds):
    with pytest.raises(Halted), watch_loop("agent"), guard.loops(mode="off"), guard.budget(60):
        for _ in range(6):
            search_index("cats")
        for number in itertools.count():
            fetch_page(number)
    assert get_finding_kinds() == ["budget", "loop"]


def test_child_run_loop_is_reported_for_parent(get_findings):
    with watch_loop("parent"):
        with suppress(Halted), watch_loop("child") as child:
            while True:
                search_index("cats")
        fetch_page(1)
    assert (
        [finding.kind for finding in get_findings()]
        == [finding.kind for finding in get_findings(child.id)]
        == ["loop"]
    )
    assert "continued" in get_findings()[0].summary


def test_distinct_calls_yield_only_budget_finding(get_findings, capture):
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(10):
        for number in itertools.count():
            fetch_page(number)
    (finding,) = get_findings()
    assert finding.kind == "budget"
    assert "10 of 10 tool calls" in render_text([finding])


def test_usd_budget_finding_reports_output_tokens(server, send_chat, get_findings):
    server.script = lambda request: Reply(f"Part {request.number}", input_tokens=1000, output_tokens=4000)
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(usd=0.2):
        for turn in range(50):
            send_chat(f"Turn {turn}")
    (finding,) = get_findings()
    assert finding.kind == "budget"
    assert "output" in finding.fixes[0]
    assert f"{4000 * len(server.requests):,} out" in render_text([finding])


def test_unpriced_model_fix_suggests_prices_option(send_chat, get_findings):
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(usd=1):
        send_chat(model="home-made")
        send_chat(model="home-made")
    assert "prices=" in get_findings()[0].fixes[0]


def test_uncaught_tool_error_is_reported_with_stack(server, send_chat, tmp_path, get_findings, capture):
    server.script = "notes.txt"
    with pytest.raises(FileNotFoundError), watch_loop("agent"):
        read_file(tmp_path / send_chat())
    (finding,) = get_findings()
    assert (finding.kind, finding.steps) == ("tool_failure", [2])
    assert "read_file" in [function for _, _, function in finding.stack]


def test_repeated_tool_failure_lists_all_steps(tmp_path, get_findings):
    with pytest.raises(Halted), watch_loop("agent"), guard.failures(3):
        for number in range(9):
            with suppress(OSError):
                read_file(tmp_path / f"{number}.txt")
    (finding,) = get_findings()
    assert (finding.kind, finding.steps) == ("tool_failure", [1, 2, 3])


def test_tool_failure_evidence_includes_later_response(server, send_chat, get_findings):
    @watch_tool(failed=lambda status: status != 0)
    def run_tests(status):
        return subprocess.call([sys.executable, "-S", "-c", f"raise SystemExit({status})"])

    server.script = "All tests pass."
    with watch_loop("agent"):
        for status in (1, 2, 3):
            run_tests(status)
        send_chat()
    (finding,) = get_findings()
    assert finding.kind == "tool_failure"
    assert "Afterwards the model said: All tests pass." in render_text([finding])


def test_cycle_failures_outside_steps_are_reported_as_crash(get_finding_kinds):
    with pytest.raises(Halted), watch_loop("agent"), guard.failures(3):
        for number in range(9):
            with suppress(KeyError), cycle():
                {}[fetch_page(number)]
    assert get_finding_kinds() == ["crashed"]


@pytest.mark.parametrize("parse_response", [parse.json, json.loads])
def test_invalid_json_response_is_reported_as_parse_failure(
    parse_response, server, send_chat, get_findings, capture
):
    server.script = "Sure, here you go!"
    with pytest.raises(ValueError), watch_loop("agent"):
        parse_response(send_chat())
    (finding,) = get_findings()
    assert finding.kind == "parse_failure"
    assert ("Sure, here you go!" in render_text([finding])) == (capture == "preview")


def test_truncated_response_fix_suggests_max_tokens(server, send_chat, get_findings):
    server.script = Reply('{"items": [1, 2,', finish_reason="length")
    with pytest.raises(ParseError), watch_loop("agent"):
        parse.json(send_chat())
    assert "max_tokens" in get_findings()[0].fixes[0]


def test_parse_failure_ranks_before_exhausted_budget(server, send_chat, get_finding_kinds):
    server.script = lambda request: "{}" if request.number % 3 == 0 else f"Prose, take {request.number}"
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(6):
        for turn in range(9):
            with suppress(ParseError):
                parse.json(send_chat(f"Turn {turn}"))
    assert get_finding_kinds() == ["parse_failure", "budget"]


def test_crash_fix_includes_file_and_line(get_findings, capture):
    with pytest.raises(ZeroDivisionError) as raised, watch_loop("agent"):
        len(fetch_page(1)) / 0
    (finding,) = get_findings()
    assert finding.kind == "crashed"
    assert f"{__file__}:{raised.tb.tb_lineno}" in finding.fixes[0]


def test_truncation_at_context_limit_is_reported_as_context_full(server, send_chat, get_finding_kinds):
    server.script = Reply("The ans", input_tokens=127_990, finish_reason="length")
    with watch_loop("agent"):
        send_chat()
    assert get_finding_kinds() == ["context_full"]


def test_repeated_large_result_is_reported_as_context_bloat(
    tmp_path, server, send_chat, get_findings, capture
):
    manual = tmp_path / "manual.txt"
    manual.write_text("A line of the manual.\n" * 1000)
    server.script = lambda request: f"Step {request.number}"
    text = ""
    with watch_loop("agent"):
        for number in range(4):
            text += read_file(manual) + fetch_page(number)
            send_chat(text)
    (finding,) = get_findings()
    assert (finding.kind, finding.steps) == ("context_bloat", [1, 4, 7, 10])


def test_context_bloat_fix_names_tool_with_large_result(tmp_path, server, send_chat, get_findings):
    log = tmp_path / "build.log"
    log.write_text("compiled a module\n" * 8000)
    server.script = lambda request: f"Step {request.number}"
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(tokens=200_000):
        text = send_chat() + read_file(log)
        for number in range(20):
            text += fetch_page(number)
            send_chat(text)
    bloat, budget = get_findings()
    assert (bloat.kind, budget.kind) == ("context_bloat", "budget")
    assert "read returns" in bloat.fixes[0]


def test_slow_call_ranks_before_exhausted_time_budget(server, send_chat, get_findings):
    send_chat()  # the client's first call is slow
    server.script = Reply("At last.", delay=0.5)
    with pytest.raises(Halted), watch_loop("agent"), guard.budget(seconds=0.5):
        send_chat()
        send_chat()
    assert [(finding.kind, finding.steps) for finding in get_findings()] == [
        ("slow_calls", [1]),
        ("budget", [1]),
    ]


def test_latency_outliers_are_reported_as_slow_calls(server, send_chat, advance_clock, get_findings):
    def build_reply(request):
        advance_clock(90 if request.number in (4, 7) else 2)
        return f"Step {request.number}"

    server.script = build_reply
    with watch_loop("agent"):
        for turn in range(8):
            send_chat(f"Turn {turn}")
    (finding,) = get_findings()
    assert (finding.kind, finding.steps) == ("slow_calls", [4, 7])
