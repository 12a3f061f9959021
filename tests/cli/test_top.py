import json
import os
import pty
import signal
import subprocess
import sys
import time

from agentwatch import history
from agentwatch._records import ModelCall, Usage
from tests.support.journals import SECOND, Journal, run_command_in_process
from tests.support.waiting import wait_until


def test_top_lists_live_runs_of_all_processes_by_urgency(store, capsys):
    one = Journal(store)
    other = Journal(store)
    dead = Journal(store)
    one.start_run("hung", at=time.time_ns() - 500 * SECOND).open("fetch")
    other.start_run("asking").add_event("waiting", content="approval")
    busy = other.start_run("busy")
    busy.close(busy.open("think", "llm"), llm=ModelCall(usage=Usage(usd=0.5, calls=1), context_share=0.42))
    other.start_run("helper", parent=busy).open("search")
    one.start_run("over").end_run()
    dead.start_run("killed")
    dead.writer.close()
    hung, asking, busy = json.loads(run_command_in_process(capsys, "top", "--json")[1])
    assert (hung["status"], hung["step"]["name"], hung["idle_seconds"] > 499) == ("stalled", "fetch", True)
    assert (asking["status"], asking["waiting_for"]) == ("waiting", "approval")
    assert (busy["step"]["name"], busy["cost_usd"], busy["context_share"]) == ("search", 0.5, 0.42)
    out = run_command_in_process(capsys, "top")[1]
    assert out.startswith("3 live runs · 1 stalled · 1 waiting · 1 running · $0.5000 spent")
    assert all(text in out for text in ("#1 fetch", "for approval", "42%"))


def test_top_reports_cross_process_deadlock(spawn, capsys):
    program = """
        import sys
        from agentwatch import team, watch_loop

        with watch_loop(sys.argv[1]), team.waiting_for(sys.argv[2]):
            sys.stdin.read()
    """
    spawn(program, "planner", "coder")
    wait_until(history.top)
    spawn(program, "coder", "planner")
    wait_until(lambda: sum(bool(run.blocked) for run in history.top()) == 2)
    out = run_command_in_process(capsys, "top")[1]
    assert "Deadlock: planner → coder → planner" in out and "deadlock  waits for coder" in out


def test_top_refreshes_terminal_until_ctrl_c(store):
    journal = Journal(store)
    journal.start_run("first")
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "agentwatch", "top"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}

    def read_until(text):
        output = b""
        while text not in output:
            output += os.read(master_fd, 65536)

    def restore_sigint():  # a shell starts background processes with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=slave_fd, env=environment, preexec_fn=restore_sigint) as top:
        os.close(slave_fd)
        read_until(b"first")
        journal.start_run("second")
        read_until(b"second")
        top.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")  # leaves the alternate screen
    os.close(master_fd)
    assert top.returncode == 0
