"""Tests that a replay executes only live steps, and blocks the connections of all other code."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentwatch import (
    configure,
    current_run,
    testing,
    watch_loop,
    watch_tool,
)
from agentwatch.testing import RecordingError, ReplayMismatch
from tests.testing.agents import executed_calls, search, search_agent


def test_unbound_thread_does_not_execute_tool(record):
    with (
        pytest.raises(ReplayMismatch),
        testing.replay(record(search_agent, "a")),
        ThreadPoolExecutor(1) as pool,
    ):
        search_agent("a")
        pool.submit(search, "stray").exception()
    assert executed_calls == ["a"]


def test_network_is_blocked_except_for_live_steps(record):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def connect_to_server():
            with contextlib.suppress(Exception):
                socket.create_connection(server.getsockname()).close()
                executed_calls.append("connect_to_server")

        file = record(search_agent, "a")
        with pytest.raises(ReplayMismatch, match=r"tried to reach 127\.0\.0\.1"), testing.replay(file):
            connect_to_server()
        assert executed_calls == ["a"]
        with testing.replay(file, live="connect_to_server"):
            search_agent("a")
            watch_tool(connect_to_server)()
        with testing.replay(file, network=True):
            search_agent("a")
            connect_to_server()
        connect_to_server()
    assert executed_calls == ["a", "connect_to_server", "connect_to_server", "connect_to_server"]


def test_live_tool_executes_and_nested_calls_replay(record):
    @watch_tool
    def call_search():
        executed_calls.append("call_search")
        return search("inner")

    run_agent = watch_loop(lambda: (call_search(), search("after")))
    file = record(run_agent)
    with testing.replay(file, live=[call_search]):
        assert run_agent() == ({"hits": ["INNER", 2]}, {"hits": ["AFTER", 3]})
    assert executed_calls == ["call_search", "inner", "after", "call_search"]
    with pytest.raises(RecordingError, match="Add 'call_search' to live="):
        testing.replay(file, live="search")
    with pytest.raises(ValueError, match="live= names serach"), testing.replay(file, live="serach"):
        run_agent()


def test_live_agent_executes_its_tools(record):
    run_agent = watch_loop(
        lambda query: (search("before"), search_agent(query), search("after")), name="lead"
    )
    with testing.replay(record(run_agent, "old"), live="search_agent"):
        assert run_agent("new")[1:] == ([{"hits": ["NEW", 4]}], {"hits": ["AFTER", 3]})
    assert executed_calls == ["before", "old", "after", "new"]


def test_with_step_executes_only_if_live(record):
    @watch_loop
    def run_agent():
        with watch_tool("search", input={"query": "a"}):
            executed_calls.append("sent")

    file = record(run_agent)
    with pytest.raises(RecordingError, match="is a `with` block"):
        testing.replay(file)
    with testing.replay(file, live="search"):
        run_agent()
    with pytest.raises(ReplayMismatch, match="`with` block now"), testing.replay(record(search_agent, "a")):
        run_agent()
    assert executed_calls == ["sent", "sent", "a"]


@pytest.mark.parametrize("enforce", [True, False])
def test_unrecorded_with_step_is_not_executed(record, enforce):
    file = record(search_agent, "a")
    configure(enforce=enforce)
    with pytest.raises(ReplayMismatch), testing.replay(file), watch_loop("search_agent"), watch_tool("send"):
        executed_calls.append("sent")
    assert executed_calls == ["a"]


def test_unfinished_with_step_is_not_executed(tmp_path):
    @watch_loop
    def run_agent():
        with watch_tool("send", input="a"):
            executed_calls.append("sent")
            return testing.save(current_run(), tmp_path / "open.json")

    with pytest.raises(ReplayMismatch, match="`with` block now"), testing.replay(run_agent()):
        run_agent()
    assert executed_calls == ["sent"]


@pytest.mark.parametrize(
    "edit", [{"outcomes": [{"through": True}]}, {"outcomes": [], "inner": [{"name": "gpt-4o"}]}]
)
def test_edited_recording_cannot_execute_tool(record, edit):
    file = record(search_agent, "a")
    data = json.loads(file.read_text())
    data["steps"][0]["call"].update(edit)
    file.write_text(json.dumps(data))
    with pytest.raises(RecordingError, match="step 1 is not an LLM call"), testing.replay(file):
        search_agent("a")
    assert executed_calls == ["a"]
