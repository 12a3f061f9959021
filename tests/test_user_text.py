"""Tests that user text is masked, omitted under capture="none", and exported only with export_content."""

import os
from contextlib import suppress

import pytest

import agentwatch
from agentwatch import Stopped, guard, history, team, watch_llm, watch_loop, watch_message, watch_tool
from agentwatch._journal import control
from agentwatch._runtime.tracing_listeners import _PendingEvents
from agentwatch.history import _control
from tests.support.journals import Journal, run_command_in_process
from tests.support.outputs import ROUTES, capture_spans, read_store_text
from tests.support.waiting import wait_until

SECRET = "Zq81xkYw"
TEXT = f"Alice: password={SECRET}"
MASKED_TEXT = "Alice: password=[masked]"


def send_stop(run, store):
    control.send_message(store, run.id, "stop", TEXT)  # unmasked, as if the sender did not know the secret
    wait_until(lambda: run._state.halt)


def send_nudge(run, store):
    control.send_message(store, run.id, "nudge", TEXT)
    wait_until(lambda: any(event.kind == "nudge" for event in history.load().events))
    # The provider route also keeps the event for the run's span.
    wait_until(lambda: run._state.get_extension(_PendingEvents) or run._state.start_record.route == "journal")
    assert run.advice() == MASKED_TEXT


def raise_halt(run, store):
    raise Stopped(TEXT, customer=TEXT)


def wait_for_user(run, store):
    with run.waiting(TEXT):
        pass


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("capture", "export_content"), [("preview", False), ("preview", True), ("none", True)]
)
@pytest.mark.parametrize("supply_text", [send_stop, send_nudge, raise_halt, wait_for_user])
def test_user_text_follows_content_settings(supply_text, capture, export_content, route, store, capsys):
    with (
        capture_spans(route, capture=capture, export_content=export_content) as spans,
        suppress(Stopped),
        watch_loop("agent") as run,
    ):
        supply_text(run, store)
    span_text = "".join(spans)
    warnings = capsys.readouterr().err
    assert SECRET not in span_text + warnings + read_store_text(store)
    assert ("Alice" in read_store_text(store)) == (capture != "none")
    assert ("Alice" in span_text) == (capture != "none" and export_content)
    assert export_content or "Alice" not in warnings


def test_stop_reason_appears_in_exception_and_diagnosis(store, capsys):
    with capture_spans("provider") as spans, pytest.raises(Stopped) as raised, watch_loop("agent") as run:
        send_stop(run, store)
    assert MASKED_TEXT in str(raised.value)
    assert MASKED_TEXT in history.why()[0].summary
    assert "The run was stopped with `agentwatch stop`." in spans[0]


def test_names_are_masked(store):
    name = f"https://app:{SECRET}@db/shop"
    with capture_spans("provider", export_content=True) as spans, watch_loop(name):
        with guard.rate(100, key=lambda tool, arguments: name), watch_tool(name), watch_llm(name, model=name):
            pass
        watch_message(name, name + "2", "hello")
        mailbox = team.Mailbox(name)
        mailbox.put("hello")
        mailbox.get()
        team.receive(team.send(name, "hello"))
        with team.Lock(name):
            pass
    assert "https://app:[masked]@db/shop" in "".join(spans)
    assert SECRET not in "".join(spans) + read_store_text(store)


def test_shared_budget_name_is_masked(store):
    name = f"https://app:{SECRET}@db/shop"
    tool = watch_tool(lambda index: index)
    with (
        capture_spans("provider") as spans,
        pytest.raises(agentwatch.BudgetExceeded),
        watch_loop("agent"),
        guard.budget(tool_calls=1, name=name),
    ):
        tool(1)
        tool(2)
    assert "https://app:[masked]@db/shop" in "".join(spans)
    assert SECRET not in "".join(spans) + read_store_text(store)


@pytest.mark.parametrize(("capture", "stored_reason"), [("preview", MASKED_TEXT), ("none", "")])
def test_control_files_contain_masked_text(capture, stored_reason, store, capsys, monkeypatch):
    monkeypatch.setattr(_control, "_DELIVERY_TIMEOUT_SECONDS", 0)
    run = Journal(store).start_run(capture=capture)
    assert f"The run gets: {MASKED_TEXT}" in run_command_in_process(capsys, "nudge", run.id, TEXT)[2]
    notice = run_command_in_process(capsys, "stop", run.id, "--reason", TEXT)[2]
    assert ("the reason was not passed on" in notice) == (capture == "none")
    assert [path.read_text() for path in sorted((store / "control").iterdir())] == [
        MASKED_TEXT,
        stored_reason,
    ]


def test_stale_control_file_is_deleted_by_running_process(store):
    stale_file = control.send_message(store, "dead", "nudge", "old")
    recent_file = control.send_message(store, "frozen", "nudge", "new")
    os.utime(stale_file, (0, 0))
    with watch_loop("agent"):
        wait_until(lambda: not stale_file.exists())
    assert recent_file.exists()


def test_note_requires_flag_under_capture_none(store, capsys):
    run_id = Journal(store).start_run(capture="none").end_run()
    status, _, errors = run_command_in_process(capsys, "note", run_id, TEXT)
    assert (status, history.notes()) == (1, [])
    assert "--store-anyway" in errors
    run_command_in_process(capsys, "note", run_id, TEXT, "--store-anyway")
    assert [note.text for note in history.notes()] == [MASKED_TEXT]


@pytest.mark.expects_internal_error
@pytest.mark.parametrize(
    ("capture", "error", "expected"),
    [
        ("preview", ValueError(TEXT), f"ValueError: {MASKED_TEXT}"),
        ("none", ValueError(TEXT), "ValueError"),
        ("none", FileNotFoundError(2, TEXT, "Alice.txt"), f"FileNotFoundError: {os.strerror(2)}"),
    ],
)
def test_callback_error_message_follows_capture_setting(capture, error, expected, capsys):
    def raise_error(result):
        raise error

    agentwatch.configure(capture=capture)
    watch_tool(failed=raise_error)(lambda: None)()
    logged = capsys.readouterr().err
    assert expected in logged
    assert ("Alice" in logged) == (capture == "preview")
