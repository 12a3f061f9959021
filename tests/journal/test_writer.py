import contextlib
import gc
import os
import shutil
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentwatch._journal import tail as tail_module
from agentwatch._journal import writer as writer_module
from agentwatch._journal.store import Store
from agentwatch._records import Event, RunEnd, RunStart, StepEnd
from tests.support.journals import Journal, list_segment_paths

JOURNAL_PACKAGE_DIRECTORY = os.path.dirname(writer_module.__file__)
APPEND_CODE = writer_module.JournalWriter.append.__code__


@pytest.fixture
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(writer_module, "_RETRY_SECONDS", 0)


def drain_tail(tail, size=10_000):
    records = []
    while batch := tail.read(size):
        records += batch
    return records


def test_store_files_have_owner_only_permissions(store):
    Journal(store).start_run().end_run()
    Store(store).list_runs()
    for path in [store, *store.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_no_file_is_created_before_first_record(store):
    journal = Journal(store)
    journal.writer.run_maintenance()
    journal.writer.close()
    assert not store.exists()


def test_live_runs_share_one_file_descriptor(store):
    journal = Journal(store)
    journal.start_run()
    before = len(os.listdir("/dev/fd"))
    for _ in range(1000):
        journal.start_run().open()
    assert len(os.listdir("/dev/fd")) <= before
    assert len(Store(store).list_runs(status=["running"])) == 1001


def test_non_json_values_are_sanitized(store, stored):
    class Secret:
        def __repr__(self):
            return "hunter2"

    cyclic_list = []
    cyclic_list.append(cyclic_list)
    journal = Journal(store)
    run = journal.start_run("bad \udc80 name")
    run.add_event("odd", secret=Secret(), cyclic=cyclic_list, keys={(1, 2): 3})
    assert stored().name == "bad \\udc80 name"
    assert stored().events[0].details == {"secret": "<Secret>", "cyclic": ["…"], "keys": {"(1, 2)": 3}}
    assert journal.faults == []


def test_segment_is_readable_without_earlier_segments(store, stored):
    journal = Journal(store, limit=10**6)
    run = journal.start_run()
    run.add_llm_call(usd=1.5)
    hung = run.open("hang")
    run.add_event("waiting", content="approval")
    while len(list_segment_paths(store)) < 3:
        run.add_step()
    assert [event.kind for event in stored().events] == ["waiting"]
    assert [step.seq for step in stored().steps] == list(range(1, run.seq + 1))
    assert stored().usage.usd == Store(store).get_summary().usage.usd == 1.5
    for path in list_segment_paths(store)[:-1]:
        path.unlink()
    assert (stored().status, stored().steps[0].seq, stored().steps[0].status) == ("waiting", hung, "open")
    assert stored().dropped_steps + len(stored().steps) == run.seq
    assert stored().usage.usd == Store(store).get_summary().usage.usd == 1.5


def test_tail_returns_each_record_once_in_order(store):
    journal = Journal(store, limit=10**7)
    run = journal.start_run()
    tail = journal.writer.create_tail()
    for number in range(6000):
        run.add_event("tick", content="x" * (50_000 if number == 7 else 200), number=number)
    assert len(list_segment_paths(store)) > tail_module._MAX_OPEN_FILES
    assert [record.details["number"] for record in drain_tail(tail)] == list(range(6000))
    run.end_run()
    journal.writer.close()
    assert [type(record) for record in drain_tail(tail)] == [RunEnd]


def test_tail_reports_evicted_records_and_continues(store):
    journal = Journal(store, limit=300_000)
    tail = journal.writer.create_tail()
    for _ in range(500):
        journal.start_run().end_run(output="x" * 300)
    late = journal.start_run()
    for _ in range(3000):
        late.add_step()
    records = drain_tail(tail)
    assert "export_lost" in journal.faults
    assert any(isinstance(record, RunStart) and record.run == late.id for record in records)
    assert records[-1].seq == 3000


def test_concurrent_appends_are_all_read_by_tail(store, stored):
    journal = Journal(store, limit=10**7)
    run = journal.start_run()
    tail = journal.writer.create_tail()

    def write_events(name):
        for number in range(1000):
            run.add_event(name, number=number)

    threads = [threading.Thread(target=write_events, args=(str(index),)) for index in range(8)]
    records = []
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        records += tail.read(5000)
    records += drain_tail(tail)
    assert records == stored().events
    assert [record.details["number"] for record in records if record.kind == "3"] == list(range(1000))
    assert len(records) == 8000


def build_line_tracer(action):
    """Return a trace function that calls `action` before each line of `_journal`, like a signal handler."""

    def trace_line(frame, event, _):
        if os.path.dirname(frame.f_code.co_filename) != JOURNAL_PACKAGE_DIRECTORY:
            return None
        if event == "line":
            action()
        return trace_line

    return trace_line


def test_append_is_reentrant_at_every_line(store, stored):
    journal = Journal(store, limit=2 * 10**7)
    tail = journal.writer.create_tail()
    sent = []
    run_id = "a" * 16

    def append_event():
        if (
            len(sent) < 20_000 and sys._getframe(3).f_code is not APPEND_CODE
        ):  # or the deferred queue never empties
            sent.append(len(sent))
            journal.writer.append(Event(run_id, 1, "inner", details={"number": sent[-1]}))

    sys.settrace(build_line_tracer(append_event))
    try:
        run = journal.start_run(run_id=run_id)
        while len(list_segment_paths(store)) < 3:
            run.add_event("outer", content="x" * 5000)
    finally:
        sys.settrace(None)
    assert sent
    for events in (stored().events, [record for record in drain_tail(tail) if isinstance(record, Event)]):
        assert sorted(record.details["number"] for record in events if record.kind == "inner") == sent
    assert journal.faults == []


def test_keyboard_interrupt_loses_at_most_one_record(tmp_path):
    for point in range(1, 400):
        directory = tmp_path / str(point)
        journal = Journal(directory, limit=10**6)
        run = journal.start_run()
        tail = journal.writer.create_tail()
        run.add_event("filler", content="x" * 13_000)  # so that the next record opens a segment
        lines = iter(range(1, point + 1))

        def raise_interrupt(lines=lines, point=point):
            # Skip `append`, whose lines restore a flag or exit a `with`: no signal is handled there.
            frame = sys._getframe(2)
            if next(lines, 0) == point and frame.f_code is not APPEND_CODE:
                raise KeyboardInterrupt

        def append_interrupted(run=run, raise_interrupt=raise_interrupt):
            sys.settrace(build_line_tracer(raise_interrupt))
            with contextlib.suppress(KeyboardInterrupt):
                run.add_event("interrupted", content="x" * 5000)
            sys.settrace(None)

        # Use a separate thread: raising from a trace function can leave the exception set as current.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(append_interrupted).result()
        run.add_step(input="x" * 5000)
        run.end_run()
        journal.writer.close()
        loaded = Store(directory).load_run()
        assert (loaded.status, len(loaded.steps), len(list_segment_paths(directory)) > 1) == (
            "finished",
            1,
            True,
        ), point
        assert [type(record) for record in drain_tail(tail)][-2:] == [StepEnd, RunEnd], point
        if next(lines, None):
            assert point > 1
            return
    pytest.fail("an append has more lines than were tried")


def test_unwritable_store_buffers_for_tail_and_recovers(store, stored, no_retry_delay):
    store.write_text("not a directory")
    journal = Journal(store)
    tail = journal.writer.create_tail()
    ended = journal.start_run("ended")
    run = journal.start_run("live")
    run.add_step()
    ended.end_run()
    assert journal.faults == ["store_unwritable"] * 5
    store.unlink()
    journal.writer.run_maintenance()
    run.add_step()
    assert len(drain_tail(tail)) == 7
    assert (stored(run.id).status, len(stored(run.id).steps), stored(run.id).dropped_steps) == (
        "running",
        1,
        1,
    )
    assert stored(ended.id).status == "finished"


def test_tail_buffer_is_bounded(store, monkeypatch):
    monkeypatch.setattr(tail_module, "_MAX_BUFFERED_BYTES", 10_000)
    store.write_text("not a directory")
    journal = Journal(store)
    run = journal.start_run()
    tail = journal.writer.create_tail()
    for _ in range(100):
        run.add_event("big", content="x" * 900)
    assert len(drain_tail(tail)) == 10
    assert journal.faults.count("export_lost") == 90
    run.add_event("later")
    assert [record.kind for record in drain_tail(tail)] == ["later"]


def test_full_disk_drops_only_unwritten_records(python, stored):
    result = python("""
        import resource, signal
        import agentwatch
        from agentwatch._journal import writer
        from agentwatch import _internal_errors

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        double = agentwatch.watch_tool(lambda number: number * 2)
        with agentwatch.watch_loop("agent"):
            total = double(0)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, -1))
            writer._RETRY_SECONDS = 0
            total += sum(map(double, range(1, 100)))
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        print(total, _internal_errors.error_counts["store_unwritable"])
    """)
    total, dropped = map(int, result.stdout.split())
    run = stored()
    assert (total, run.status) == (9900, "finished")
    assert result.stderr.count("cannot be written") == 1
    assert 0 < dropped < 20
    assert len(run.steps) + run.dropped_steps == 100
    assert sum(step.status == "ok" for step in run.steps) >= 100 - dropped


def test_deleted_store_is_recreated(store, stored):
    journal = Journal(store)
    tail = journal.writer.create_tail()
    run = journal.start_run()
    run.add_step()
    shutil.rmtree(store)
    run.add_step()
    journal.writer.run_maintenance()
    run.add_step()
    assert journal.faults == ["store_deleted"]
    assert (stored().status, [step.seq for step in stored().steps], stored().dropped_steps) == (
        "running",
        [3],
        2,
    )
    assert len(drain_tail(tail)) == 7


def test_store_deleted_between_runs_is_recreated_by_next_run(store, stored):
    journal = Journal(store)
    journal.start_run().end_run()
    shutil.rmtree(store)
    second = journal.start_run().end_run()
    assert stored().id == second
    shutil.rmtree(store)
    journal.writer.close()
    assert (journal.faults, store.exists()) == ([], False)


def test_append_after_close_is_stored(store, stored):
    journal = Journal(store)
    run = journal.start_run()
    journal.writer.close()
    assert stored().status == "died"
    run.end_run()
    assert stored().status == "finished"


def test_close_releases_all_file_descriptors(store):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    journal = Journal(store)
    tail = journal.writer.create_tail()
    journal.start_run().end_run()
    journal.writer.close()
    drain_tail(tail)
    assert len(os.listdir("/dev/fd")) <= before
