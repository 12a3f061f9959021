import os
import signal
from concurrent.futures import ThreadPoolExecutor

from agentwatch._journal import locks
from agentwatch._journal.store import Store
from tests.support.waiting import wait_until


def test_killed_zombie_process_with_live_child_reads_as_died(spawn, store):
    parent = spawn("""
        import os, sys
        import agentwatch

        with agentwatch.watch_loop("parent"):
            if os.fork() == 0:
                with agentwatch.watch_loop("child"):
                    print("ready")
                    sys.stdin.read()
                os._exit(0)
            sys.stdin.read()
    """)
    assert parent.stdout.readline() == "ready\n"

    def get_statuses():
        return {run.name: run.status for run in Store(store).list_runs(everything=True)}

    assert get_statuses() == {"parent": "running", "child": "running"}
    os.kill(parent.pid, signal.SIGKILL)
    wait_until(lambda: get_statuses() == {"parent": "died", "child": "running"})


def test_concurrent_probes_do_not_report_writer_as_alive(store):
    writer = "0" * 24
    fd = locks.acquire_liveness_lock(store, writer)
    assert locks.is_alive(store, writer)
    os.close(fd)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda _: locks.is_alive(store, writer), range(2000)))
