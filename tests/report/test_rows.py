from agentwatch import team, watch_loop, watch_tool
from agentwatch.report import _rows
from tests.support.journals import Journal


def test_excess_events_are_dropped_oldest_first_and_steps_are_kept(store, stored, monkeypatch):
    monkeypatch.setattr(_rows, "MAX_NON_STEP_ROWS", 2)
    run = Journal(store).start_run()
    run.add_step("first")
    for number in range(5):
        run.add_event("nudge", content=str(number))
    gap, step, *events = _rows.build_rows(stored(run.end_run()), (), {1}, {})
    assert (gap.name, step.name) == ("The first 3 events and child runs are omitted", "first")
    assert [row.texts["Details"] for row in events] == ["3", "4"]


def test_opaque_inputs_are_not_marked_as_duplicates(stored):
    @watch_tool
    def accept_value(value):
        return "ok"

    with watch_loop("agent"):
        for value in (iter([1]), iter([2]), "text", "text"):
            accept_value(value)
    assert [row.duplicate_of for row in _rows.build_rows(stored(), (), range(5), {})] == [0, 0, 0, 3]


def test_open_step_of_dead_process_ends_at_last_record(store, stored):
    journal = Journal(store)
    run = journal.start_run(at=10**18)
    seq = run.open("ask")
    run.wait(120)
    run.add_event("stalled", seq, idle=120)
    journal.writer.close()
    step, _ = _rows.build_rows(stored(run.id), (), {seq}, {})
    assert (stored(run.id).status, step.status, step.duration) == ("died", "open", "2m00s")


def test_lock_event_is_formatted_as_text(stored):
    with watch_loop("agent"), team.Lock("database"):
        pass
    [row] = _rows.build_rows(stored(), (), (), {})
    assert row.texts["Details"].startswith("database taken after ")
