"""Prints the steps of a live run as they are recorded, for `show --follow`."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._cli import json_output, terminal, timeline
from agentwatch._cli.shared import print_json
from agentwatch._journal.aggregates import RunSummary
from agentwatch._journal.follow import follow_run
from agentwatch._journal.store import Store
from agentwatch._records import Event, RunStart, StepEnd, StepStart
from agentwatch._stored_runs import StoredStep

_INITIAL_STEP_COUNT = 20
_SKIPPED_EVENTS = (events.EXPORTED, events.PROGRESS, events.ATTEMPT)


def print_json_lines(store: Store, run: RunSummary) -> None:
    for entry, _ in _follow_entries(store, run, first_seq=0):
        if isinstance(entry, StoredStep):
            print_json({"is": "step"} | json_output.serialize_step(entry), one_line=True)
        elif isinstance(entry, Event):
            print_json({"is": "event"} | json_output.serialize_event(entry), one_line=True)
    store.refresh()
    print_json({"is": "run"} | json_output.serialize_run(store.get_summary(run.id)), one_line=True)


def print_timeline(store: Store, run: RunSummary, full: bool) -> None:
    layout = timeline.Timeline(run.start, full=full)
    first_seq = run.step_count - _INITIAL_STEP_COUNT if run.start.root == run.id else 0
    terminal.print_lines([*timeline.format_heading(run), []], truncate=False)
    terminal.print_lines(
        [layout.format_header(), *([layout.format_gap("earlier steps not shown")] if first_seq > 0 else [])]
    )
    for entry, is_new in _follow_entries(store, run, first_seq):
        if isinstance(entry, StoredStep):
            layout.register_start(entry.start)
            lines = layout.format_step(entry.start, entry.end, with_input=is_new)
        elif isinstance(entry, Event):
            lines = layout.format_event(entry)
        else:
            layout.register_start(entry)
            lines = iter([layout.format_child_run(entry, [])])
        terminal.print_lines(lines, truncate=not full)
        if isinstance(entry, StoredStep) and entry.end:
            layout.unregister_step(entry.seq)
    store.refresh()
    terminal.print_lines(timeline.format_outcome(store.get_summary(run.id)), truncate=False)


def _follow_entries(
    store: Store, run: RunSummary, first_seq: int
) -> Iterator[tuple[StoredStep | Event | RunStart, bool]]:
    """Yield each new entry of `run` after step `first_seq`, and whether it is yielded for the first time.

    A step that ends before the next record or poll is yielded once. Any other step is yielded while it
    is open, and again when it ends.
    """
    unreported: dict[int, StepStart] = {}
    reported: dict[int, StepStart] = {}
    is_in_range = first_seq <= 0
    for record in follow_run(store, run.id):
        if isinstance(record, StepEnd):
            start = unreported.pop(record.seq, None)
            known_start = start or reported.pop(record.seq, None)
            if known_start and is_in_range:
                yield StoredStep(known_start, record), start is not None
            continue
        if isinstance(record, Event) and any(kind.matches(record) for kind in _SKIPPED_EVENTS):
            continue
        is_in_range = (
            is_in_range or record is None or (isinstance(record, StepStart) and record.seq > first_seq)
        )
        if is_in_range:
            for start in unreported.values():
                yield StoredStep(start), True
            reported |= unreported
            unreported.clear()
        if isinstance(record, StepStart):
            unreported[record.seq] = record
        elif is_in_range and (
            isinstance(record, Event) or (isinstance(record, RunStart) and record.run != run.id)
        ):
            yield record, True
