"""Tests that healthy runs produce no findings."""

import uuid
from contextlib import suppress
from time import sleep

import openai
import pytest

from agentwatch import ParseError, guard, parse, watch_loop, watch_tool
from tests.support.model_server import Reply


def record_tool_call(name, result, *, failed=False, polling=False, **arguments):
    with watch_tool(name, input=arguments, polling=polling) as step:
        step.output(result, failed=failed)


def refactor_files():
    for number in range(50):
        record_tool_call("search", [f"src/{number}.py"], query=f"name_{number}")
        record_tool_call("move", "ok", path=f"src/{number}.py")
        record_tool_call("edit", f"edited lib/{number}.py", path=f"lib/{number}.py")


def poll_with_declaration():
    for number in range(31):
        record_tool_call("status", "pending" if number < 30 else "done", polling=True, job=7)


def poll_with_sleep():
    for number in range(31):
        record_tool_call("status", "pending" if number < 30 else "done", job=7)
        sleep(0.025)


def edit_until_tests_pass():
    for number in range(11):
        record_tool_call("edit", "ok", text=f"return {number}")
        record_tool_call("test", "1 failed" if number < 10 else "1 passed", failed=number < 10)


def fetch_pages():
    for number in range(200):
        record_tool_call("page", [f"row {number}"], number=number)


def delete_records():
    for _ in range(50):
        record_tool_call("delete", "ok", id=str(uuid.uuid4()))


def skip_missing_file():
    with suppress(OSError), watch_tool("read"):
        raise FileNotFoundError
    record_tool_call("write", "ok")


def bypass_failing_tool():
    for number in range(12):
        if number % 3 == 0:
            record_tool_call("grep", "not installed", failed=True, query=number)
        record_tool_call("read", f"text {number}", path=f"{number}.py")
        record_tool_call("edit", "ok", path=f"{number}.py")


HEALTHY_WORKLOADS = [
    refactor_files,
    poll_with_declaration,
    poll_with_sleep,
    edit_until_tests_pass,
    fetch_pages,
    delete_records,
    bypass_failing_tool,
    skip_missing_file,
]


@pytest.mark.parametrize("mode", ["halt", "off"])
@pytest.mark.parametrize("workload", HEALTHY_WORKLOADS)
def test_repetitive_workload_with_progress_has_no_findings(workload, mode, get_finding_kinds):
    with watch_loop("agent"), guard.loops(mode=mode):
        workload()
    assert get_finding_kinds() == []


@pytest.mark.parametrize("workload", HEALTHY_WORKLOADS[:-1])
def test_exhausted_budget_in_healthy_workload_reports_no_loop(workload, get_finding_kinds):
    with pytest.raises(Exception, match="budget"), watch_loop("agent"), guard.budget(20):
        workload()
    assert get_finding_kinds()[0] == "budget"
    assert "loop" not in get_finding_kinds()


def test_successful_retry_has_no_findings(server, send_chat, get_finding_kinds):
    server.script = [Reply(status=429), Reply(status=429), Reply(status=503), "Done."]
    with watch_loop("agent"), guard.retry(initial=0.001):
        send_chat()
    assert get_finding_kinds() == []


def test_recovered_call_and_parse_failures_have_no_findings(server, send_chat, get_finding_kinds):
    server.script = [Reply(status=503), "Prose.", "{}"]
    with watch_loop("agent"):
        for turn in range(3):
            with suppress(openai.APIError, ParseError):
                parse.json(send_chat(f"Turn {turn}"))
    assert get_finding_kinds() == []


def test_latency_proportional_to_output_has_no_findings(server, send_chat, advance_clock, get_finding_kinds):
    def build_reply(request):
        is_long = request.number == 5
        advance_clock(900 if is_long else 80 + request.number)
        return Reply(f"Step {request.number}", output_tokens=4000 if is_long else 300)

    server.script = build_reply
    with watch_loop("agent"):
        for turn in range(6):
            send_chat(f"Turn {turn}")
    assert get_finding_kinds() == []


def test_latency_that_varies_with_arguments_has_no_findings(advance_clock, get_finding_kinds):
    with watch_loop("agent"):
        for command, seconds in [("ls", 0), ("cat a", 0), ("cat b", 0), ("pytest", 100)]:
            with watch_tool("shell", input=command):
                advance_clock(seconds)
    assert get_finding_kinds() == []


@pytest.mark.parametrize(
    "get_usage",
    [
        lambda turn: {"input_tokens": 3000 + 1500 * turn},
        lambda turn: {"input_tokens": 60_000 + 500 * turn, "cached_tokens": 59_000 * (turn > 1)},
        lambda turn: {"input_tokens": 40_000 + 9000 * (turn % 3 == 0) - 5000 * (turn % 2)},
    ],
    ids=["a growing chat", "a large prompt that is cached", "separate documents"],
)
def test_normal_context_usage_has_no_findings(get_usage, server, send_chat, get_finding_kinds):
    server.script = lambda request: Reply(
        f"Step {request.number}", output_tokens=60, **get_usage(request.number)
    )
    with watch_loop("agent"):
        for turn in range(50):
            send_chat(f"Turn {turn}")
    assert get_finding_kinds() == []
