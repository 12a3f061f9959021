import os
from pathlib import Path

from agentwatch import history
from agentwatch._journal import layout
from agentwatch._journal.store import Store
from tests.support.journals import Journal, get_journal_size, list_segment_paths

LIMIT = 400_000


def write_short_run(journal, text="filler"):
    run = journal.start_run()
    for _ in range(10):
        run.add_step(output=text * 20)
    return run.end_run()


def test_eviction_removes_oldest_ended_runs_and_keeps_live_run(store, stored):
    journal = Journal(store, LIMIT)
    live = journal.start_run("live")
    ids = []
    for number in range(400):
        ids.append(write_short_run(journal))
        if number % 40 == 0:
            live.add_step()
        assert get_journal_size(store) <= LIMIT
    remaining_ids = [run.id for run in Store(store).list_runs(status=["finished"])][::-1]
    assert len(remaining_ids) > 30 and remaining_ids == ids[-len(remaining_ids) :]
    assert ([step.seq for step in stored(live.id).steps], stored(live.id).status) == (
        list(range(1, 11)),
        "running",
    )
    assert journal.faults == []


def test_size_limit_holds_when_oldest_segment_cannot_be_deleted(store, monkeypatch):
    def fail_unlink(path, missing_ok=False, original_unlink=Path.unlink):
        if path.name.endswith("-00000001.jsonl"):  # as on Windows, while the file is open
            raise PermissionError(path)
        original_unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", fail_unlink)
    journal = Journal(store, LIMIT)
    for _ in range(400):
        write_short_run(journal)
    assert get_journal_size(store) <= LIMIT
    assert set(journal.faults) == {"store_cap"}


def test_hung_run_leaves_no_small_segments(store, stored):
    journal = Journal(store, LIMIT)
    hung = journal.start_run("hung")
    hung.open("hang")
    for _ in range(400):
        write_short_run(journal)
    assert [step.status for step in stored(hung.id).steps] == ["open"]
    assert min(path.stat().st_size for path in list_segment_paths(store)[:-1]) > 4096


def test_endless_run_evicts_oldest_steps_and_counts_them(store, stored):
    journal = Journal(store, LIMIT)
    run = journal.start_run("endless")
    for number in range(5000):
        run.add_llm_call(usd=1)
        if number == 4800:
            other = Journal(store, LIMIT)
            recent = write_short_run(other)
            other.writer.close()
    assert get_journal_size(store) <= LIMIT
    loaded = stored(run.id)
    assert loaded.dropped_steps > 0 and len(loaded.steps) > 400
    assert [step.seq for step in loaded.steps] == list(range(loaded.dropped_steps + 1, 5001))
    assert (loaded.usage.usd, loaded.cycles, Store(store).get_summary(run.id).usage.usd) == (5000, 5000, 5000)
    assert stored(recent).status == "finished"


def test_dropped_steps_are_counted_from_segment_header(store, stored):
    run = Journal(store, LIMIT).start_run()
    while len(list_segment_paths(store)) < 2:
        run.add_step()
    first, last = list_segment_paths(store)
    first.unlink()
    last.write_bytes(
        last.read_bytes().splitlines(keepends=True)[0]
    )  # simulates a kill after the first header line
    loaded = stored(run.id)
    assert loaded.steps == [] and run.seq - 1 <= loaded.dropped_steps == loaded.cycles <= run.seq


def test_eviction_keeps_foreign_files_and_notes(store):
    journal = Journal(store, 2 * LIMIT)
    first = write_short_run(journal, "forgettable")
    history.note(first, "raise the quota")
    assert history.search("forgettable")
    foreign_paths = [store / "mine.txt", store / "journal" / "mine.jsonl", store / "writers" / "mine.lock"]
    foreign_paths.append(store / "journal" / f"v2-{'0' * 24}-00000001.jsonl")
    for path in foreign_paths:
        path.write_text("keep")
        os.utime(path, (0, 0))
    for _ in range(400):
        write_short_run(journal)
    assert all(path.exists() for path in foreign_paths)
    assert first not in [run.id for run in history.runs()]
    assert history.search("forgettable") == []
    assert first.encode() not in (store / layout.INDEX).read_bytes()
    assert [(hit.run, hit.field) for hit in history.search("quota")] == [(first, "note")]


def test_size_limit_holds_for_processes_that_exit_without_closing(python, store):
    program = """
        import os
        import agentwatch

        echo = agentwatch.watch_tool(lambda number: "x" * 200 + str(number))
        with agentwatch.watch_loop("warm"):
            echo(0)
        for _ in range(100):
            if os.fork() == 0:
                with agentwatch.watch_loop("short"):
                    for number in range(10):
                        echo(number)
                os._exit(0)
            os.wait()
    """
    python(program, AGENTWATCH_STORE_LIMIT_MB="0.2")
    assert 80_000 < get_journal_size(store) <= 200_000
    assert len(Store(store).load_run().steps) == 10


def test_size_limit_holds_with_concurrent_writers_and_reader(spawn, store):
    program = """
        import os, sys
        import agentwatch
        from agentwatch import _internal_errors

        echo = agentwatch.watch_tool(lambda number: "x" * 200 + str(number))
        for _ in range(16):
            if os.fork() == 0:
                for _ in range(40):
                    with agentwatch.watch_loop("worker"):
                        for number in range(20):
                            echo(number)
                os._exit(len(_internal_errors.error_counts))
        sys.exit(any([os.wait()[1] for _ in range(16)]))
    """
    writers = spawn(program, AGENTWATCH_STORE_LIMIT_MB="2")
    reader = Store(store)
    max_size = 0
    while writers.poll() is None:
        max_size = max(max_size, get_journal_size(store))
        assert {run.status for run in reader.list_runs()} <= {"running", "finished"}
        assert reader.list_problems() == []
    assert writers.returncode == 0, writers.stderr.read()
    assert max(max_size, get_journal_size(store)) <= 2_000_000
    for run in reader.list_runs():
        loaded = reader.load_run(run.id)
        assert (loaded.status, len(loaded.steps) + loaded.dropped_steps) == ("finished", 20)
    assert len(reader.list_runs()) > 16
