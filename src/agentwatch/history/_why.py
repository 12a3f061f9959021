"""Diagnoses a run, using its related runs and the notes on earlier failures."""

from collections.abc import Iterable, Iterator

from agentwatch._diagnosis import Finding, Rank, diagnose_run
from agentwatch._formatting import format_age, shorten_run_id
from agentwatch._journal import notes
from agentwatch._journal.store import Store
from agentwatch._stored_runs import StoredRun
from agentwatch._util import validation
from agentwatch.history import _related_runs
from agentwatch.history._shared import StoreArgument, open_store

_MAX_NOTES = 3


def why(run: str | StoredRun = "last", *, store: StoreArgument = None) -> list[Finding]:
    """Diagnose why a run stopped, hung or was expensive.

    Args:
        run: An ID prefix, "last" or a loaded run.
        store: The store directory, by default the configured one.

    Returns:
        The findings, most likely cause first. The list is empty for a healthy run.

    Raises:
        RunNotFound: `run` matches no run, or more than one.
        StoreError: The store cannot be read.
    """
    with open_store(store) as reader:
        stored = (
            run if isinstance(run, StoredRun) else reader.load_run(validation.validate_string("run", run))
        )
        return diagnose_with_notes(reader, stored, iter_related_runs(reader, stored))


def diagnose_with_notes(store: Store, stored: StoredRun, related_runs: Iterable[StoredRun]) -> list[Finding]:
    findings = diagnose_run(stored, related_runs)
    stored_notes = notes.read_notes(store.directory) if findings else []
    for finding in findings:
        if finding is findings[0] or finding.rank is not Rank.SECONDARY:
            matching_notes = [note for note in stored_notes if note.signature == finding.signature]
            finding.notes = [_format_note(note, stored) for note in matching_notes[:_MAX_NOTES]]
            finding.fixes[:0] = finding.notes
    return findings


def _format_note(note: notes.Note, run: StoredRun) -> str:
    subject = (
        "this run" if note.run == run.id else f"run {shorten_run_id(note.run)}, which failed the same way"
    )
    return f"Note on {subject} ({format_age(note.time)}): {note.text}"


def iter_related_runs(store: Store, run: StoredRun) -> Iterator[StoredRun]:
    """Yield the runs related to `run` lazily, so that none is loaded unless a rule needs it."""
    yield from _related_runs.find_related_runs(store, run.id)
