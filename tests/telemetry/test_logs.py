import json
import logging
import re

import pytest
import structlog

from agentwatch import Halted, add_run_ids, configure, guard, watch_llm, watch_loop, watch_tool
from agentwatch._records import Event
from agentwatch._settings import Settings
from agentwatch._telemetry.logs import Logs
from tests.support.traced_records import RUN, START_TIME


@watch_tool
def echo_text(text):
    return text


@watch_loop(name="agent")
def run_agent():
    replies = iter([ConnectionError("reset"), "one", "two"])

    @watch_llm
    def call_model():
        reply = next(replies)
        if isinstance(reply, Exception):
            raise reply
        return reply

    with guard.budget(2), guard.retry(initial=0.001):
        while True:
            echo_text(call_model())


def run_until_halted():
    with pytest.raises(Halted) as caught:
        run_agent()
    return caught.value.run


def test_default_level_writes_only_warnings_to_stderr(capsys):
    run = run_until_halted()
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(rf"\S+ agentwatch warning {run.id[:8]} halt: The budget of 2 cycles .*\n", err)


def test_debug_level_logs_cycles_steps_and_guard_decisions(capsys):
    configure(log="debug")
    run_until_halted()
    lines = [" ".join(line.split()[4:]) for line in capsys.readouterr().err.splitlines()]
    expected = [
        "run_started agent",
        "c1 cycle left=(cycles=1)",
        "c1 #1 llm_started call_model",
        "c1 #1 retry call_model attempt=1",
        "c1 #1 llm_ended call_model in ",
        'c1 #2 tool_started echo_text input={"text":"one"}',
        "c1 #2 tool_ended echo_text in ",
        "c2 cycle left=(cycles=0)",
        "c2 #3 llm_started",
        "c2 #3 llm_ended",
        "c2 #4 tool_started",
        "c2 #4 tool_ended",
        "halt: The budget",
        "run_halted agent",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_console_and_file_levels_are_independent(tmp_path, capsys):
    path = tmp_path / "logs" / "agent.jsonl"
    configure(log="off", log_file=path)
    run = run_until_halted()
    events = [json.loads(line) for line in path.read_text().splitlines()]
    assert capsys.readouterr().err == ""
    assert [(event["level"], event["event"], event.get("seq")) for event in events] == [
        ("info", "run_started", None),
        ("info", "retry", 1),
        ("warning", "halt", None),
        ("info", "run_halted", None),
    ]
    assert {event["run_id"] for event in events} == {run.id}
    assert path.stat().st_mode & 0o077 == 0


def test_unwritable_log_file_warns_once(tmp_path, capsys):
    configure(log_file=tmp_path, log_file_level="debug")
    assert echo_text("a") == "a"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "AGENTWATCH_LOG_FILE" in warning


def test_control_characters_in_payloads_are_escaped(capsys):
    configure(log="debug")
    echo_text("\x1b[2J\nfake line\x9b\u202e")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2
    assert all(line.isprintable() for line in lines)


def test_warnings_include_message_and_omit_payload(capsys):
    logs = Logs(Settings())
    logs.log_record(Event(RUN, START_TIME, "stalled", 3, {"idle": 120.0, "stack": []}, content="PRIVATE"))
    logs.log_record(Event(RUN, START_TIME, "halt", 0, {"message": "Spent.", "enforced": False}))
    logs.log_warning("store", "It is full.", error="OSError: 28")
    assert [line.partition("warning ")[2] for line in capsys.readouterr().err.splitlines()] == [
        f"{RUN[:8]} stalled: No progress for 120 s in step 3. To see where: agentwatch why {RUN}",
        f"{RUN[:8]} halt (not enforced): Spent.",
        "store: It is full. (OSError: 28)",
    ]


def test_application_logging_configuration_is_unchanged(tmp_path, caplog):
    handlers = list(logging.root.handlers)
    configure(log="debug", log_file=tmp_path / "log")
    run_until_halted()
    assert (structlog.is_configured(), logging.root.handlers, caplog.records) == (False, handlers, [])


def test_add_run_ids_adds_ids_to_application_events():
    captured = structlog.testing.LogCapture()
    log = structlog.wrap_logger(None, [add_run_ids, captured])
    with watch_loop("agent") as run, watch_tool("search"):
        log.info("inside")
    log.info("outside")
    assert [(entry.get("run_id"), entry.get("seq")) for entry in captured.entries] == [
        (run.id, 1),
        (None, None),
    ]
