import json
from contextlib import suppress

import pytest

from agentwatch import history, watch_loop, watch_tool
from tests.support.journals import run_command_in_process


def record_failed_run(error, name="fetch"):
    with suppress(type(error)), watch_loop("agent") as run, watch_tool(name):
        raise error
    return run.id


def test_json_output_contains_findings(cli):
    run = record_failed_run(KeyError("title"))
    (finding,) = cli("why", run[:6], "--json")["findings"]
    assert (finding["kind"], finding["steps"]) == ("tool_failure", [1])
    assert "KeyError" in finding["summary"]
    assert all(isinstance(fix, str) for fix in finding["fixes"])


def test_healthy_run_has_no_findings(capsys):
    with watch_loop("agent"), watch_tool("fetch"):
        pass
    assert json.loads(run_command_in_process(capsys, "why", "--json")[1])["findings"] == []
    assert "No findings" in run_command_in_process(capsys, "why")[1]


def test_empty_store_and_unknown_run_print_errors(capsys):
    assert "No runs are stored" in run_command_in_process(capsys, "why")[2]
    record_failed_run(KeyError())
    status, _, err = run_command_in_process(capsys, "why", "zzz")
    assert status == 1 and "No run matches" in err


@pytest.mark.parametrize("flags", [[], ["--prompt"]])
def test_control_characters_in_payloads_are_escaped(flags, capsys):
    run = record_failed_run(ValueError("\x1b[2J [bold]loud[/bold] \u202e\x9b"), "fe\x1b]0;tch\x07")
    history.note(run, "a note \x1b[31m")
    out = run_command_in_process(capsys, "why", *flags)[1]
    assert "[bold]loud[/bold]" in out
    assert not set(out) & set("\x1b\x07\u202e\x9b")


def test_note_is_shown_first_for_matching_failure(capsys):
    history.note(record_failed_run(KeyError("title")), "The API renamed title to name.")

    matching_run = record_failed_run(KeyError("title"))
    out = run_command_in_process(capsys, "why", matching_run)[1]
    assert out.index("renamed title") < out.index("tool_failure")
    assert "renamed title" in history.why(matching_run)[0].fixes[0]
    for other in (record_failed_run(OSError()), record_failed_run(KeyError("title"), "store")):
        assert history.why(other)[0].notes == []
