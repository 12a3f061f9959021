import json
import os

import pytest

from agentwatch import LoopDetected, history, team, watch_loop, watch_tool
from agentwatch._journal.store import Store
from tests.support.waiting import wait_until


def get_child_run_names(store, run):
    children = Store(store).list_remote_children(run.id)
    assert all(child.start.trace == run.trace_id and child.start.pid != os.getpid() for child in children)
    return sorted(child.name for child in children)


def test_subprocess_inherits_parent_run_from_environment(python, store):
    program = """
        from agentwatch import watch_loop
        with watch_loop("child"):
            pass
    """
    with watch_loop("parent") as run:
        python(program, **team.environ())
    assert get_child_run_names(store, run) == ["child"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_worker_uses_submitting_run_as_parent(python, store, method):
    program = """
        import multiprocessing, sys
        from concurrent.futures import ProcessPoolExecutor
        from agentwatch import team, watch_loop

        @watch_loop
        def compute_square(number):
            return number * number

        if __name__ == "__main__":
            with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
                for name in ("first", "second"):
                    with watch_loop(name) as run:
                        assert list(pool.map(team.carry(compute_square), [2, 3])) == [4, 9]
                    print(run.id, run.trace_id)
    """
    lines = python(program, method).stdout.splitlines()
    assert len(lines) == 2
    for run, trace in map(str.split, lines):
        assert [child.start.trace for child in Store(store).list_remote_children(run)] == [trace] * 2


def test_http_headers_propagate_parent_run(spawn, store, stored):
    import requests

    server = spawn("""
        from http.server import BaseHTTPRequestHandler, HTTPServer
        from agentwatch import team, watch_loop

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with team.continue_from(self.headers), watch_loop("service"):
                    pass
                self.send_response(204)
                self.end_headers()

        server = HTTPServer(("127.0.0.1", 0), Handler)
        print(server.server_port)
        server.serve_forever()
    """)
    url = f"http://127.0.0.1:{int(server.stdout.readline())}"
    with watch_loop("client") as run:
        with watch_tool("ask"):
            requests.get(url, headers=team.headers(), timeout=60)
        requests.get(url, headers={"traceparent": "malformed"}, timeout=60)
    (child,) = Store(store).list_remote_children(run.id)
    assert (child.start.trace, child.start.parent_span) == (run.trace_id, stored(run.id).steps[0].start.span)
    assert stored().start.trace != run.trace_id


def test_tracestate_keeps_other_vendors_and_replaces_own_entry():
    incoming = {
        b"Traceparent": f"00-{'a' * 32}-{'b' * 16}-01",
        "tracestate": f"x=1,agentwatch={'c' * 16},y=2",
    }
    with team.continue_from(incoming), watch_loop("agent") as run:
        assert team.headers()["tracestate"] == f"agentwatch={run.id},x=1,y=2"
    assert (run.trace_id, run._state.start_record.parent_run) == ("a" * 32, "c" * 16)
    assert team.headers() == {}


def test_envelope_propagates_parent_run():
    with watch_loop("a") as sender:
        envelope = team.send("b", "task")
    with team.continue_from(envelope), watch_loop("b") as run:
        pass
    assert (run.trace_id, run._state.start_record.parent_run) == (sender.trace_id, sender.id)


def test_forked_child_resets_streams_locks_and_detector(python):
    program = """
        import json, os, threading, time
        from agentwatch import Deadlock, team
        from agentwatch.team._deadlock.wait import wait_registry
        lock, mailbox = team.Lock("repo"), team.Mailbox("reader")
        threading.Thread(target=lambda: (lock.acquire(), mailbox.get()), daemon=True).start()
        while not wait_registry.waits:
            time.sleep(0.01)
        team.send("b", "before")
        if os.fork() == 0:
            mailbox.put("mine")
            assert mailbox.get_nowait() == "mine"
            try:
                with lock, lock:
                    pass
            except Deadlock:
                print(json.dumps(team.send("b", "child")), flush=True)
            os._exit(0)
        os.wait()
        print(json.dumps(team.send("b", "parent")))
    """
    envelopes = map(json.loads, python(program).stdout.splitlines())
    assert [team.receive(envelope).duplicate for envelope in envelopes] == [False, False]


ECHO_PROGRAM = """
    import json, sys
    from agentwatch import guard, team, watch_loop
    with guard.loops(mode="off"), watch_loop("support"):
        for line in sys.stdin:
            team.receive(json.loads(line))
            print(json.dumps(team.send("billing", "Not mine. Please take this ticket.")))
"""


def exchange_messages(other, envelope):
    print(json.dumps(envelope), file=other.stdin, flush=True)
    team.receive(json.loads(other.stdout.readline()))


def test_livelock_is_detected_across_processes(spawn):
    other = spawn(ECHO_PROGRAM)
    with (
        pytest.raises(LoopDetected, match=r"billing, support|support, billing"),
        watch_loop("billing") as run,
    ):
        for _ in range(100):
            exchange_messages(other, team.send("support", "This ticket is for you."))
    assert history.why(run.id)[0].kind == "livelock"


def test_message_loss_is_detected_across_processes(spawn):
    other = spawn(ECHO_PROGRAM)
    with watch_loop("billing") as run:
        sent = [team.send("support", {"ticket": number}) for number in range(3)]
        for envelope in (sent[0], sent[2]):
            exchange_messages(other, envelope)
    assert history.why(run.id)[0].summary == "Of 3 messages from billing to support, 1 never arrived."


MEMBER_PROGRAM = """
    import sys, threading, time
    from agentwatch import bind, team, watch_loop
    name, other, variant = sys.argv[1:]
    lock = team.Lock("repo")

    def wait_for_other():
        with team.waiting_for(other, timeout=600 if variant == "timed" else None):
            while variant == "polling":
                time.sleep(0.01)
            threading.Event().wait()

    if variant == "lock":
        def hold_lock_and_wait():
            with watch_loop("helper"), lock:
                wait_for_other()
        threading.Thread(target=hold_lock_and_wait, daemon=True).start()
        while not lock.locked():
            time.sleep(0.01)
    with watch_loop(name) as run:
        print(run.id)
        lock.acquire() if variant == "lock" else wait_for_other()
"""


def start_ring(spawn, store, *variants):
    names = ["planner", "coder", "tester"][: len(variants)]
    members = [
        spawn(MEMBER_PROGRAM, *arguments)
        for arguments in zip(names, names[1:] + names[:1], variants, strict=True)
    ]
    runs = [member.stdout.readline().strip() for member in members]
    wait_until(lambda: all(run.blocked for run in Store(store).list_runs()))
    return members, runs


def get_deadlock_findings(cli, run):
    return [finding for finding in cli("why", run, "--json")["findings"] if finding["kind"] == "deadlock"]


def test_why_and_top_report_cycle_across_processes(spawn, store, cli):
    members, runs = start_ring(spawn, store, "plain", "lock", "polling")
    first = cli("why", runs[0], "--json")["findings"][0]
    assert first["kind"] == "deadlock"
    assert "coder waits for the lock repo, held by helper" in str(first["evidence"])
    for output in (first["summary"], cli("top", "--once").stdout):
        for link in ("planner → coder", "coder → helper", "helper → tester", "tester → planner"):
            assert link in output

    cli("stop", runs[0])
    assert "Stopped" in members[0].communicate(timeout=60)[1]
    assert get_deadlock_findings(cli, runs[0])
    assert not get_deadlock_findings(cli, runs[1])
    for member in members:
        member.kill()
        member.wait()
    assert get_deadlock_findings(cli, runs[1])


def test_wait_with_timeout_is_not_reported_as_cycle(spawn, store, cli):
    _, runs = start_ring(spawn, store, "plain", "timed")
    assert not get_deadlock_findings(cli, runs[0])
