"""Builds the timeline rows. All text is formatted here, so the page's script only lays it out."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

from msgspec import Struct

from agentwatch import _events as events
from agentwatch._diagnosis import Finding
from agentwatch._formatting import format_cost, format_count, format_duration, format_error, shorten_run_id
from agentwatch._journal.aggregates import RunSummary
from agentwatch._outline import (
    ROUTINE_EVENTS,
    Entry,
    format_event,
    format_frames,
    format_step_name,
    get_end_time,
    normalize_preview,
    parse_response_preview,
    walk_entries,
)
from agentwatch._records import Event, Failure, ModelCall
from agentwatch._stored_runs import StoredRun, StoredStep
from agentwatch._util.terminal_escaping import escape_terminal_text
from agentwatch._wait_text import format_wait
from agentwatch.report import _overview

MAX_STEPS = 50_000
MAX_NON_STEP_ROWS = 20_000  # events and child runs
_MAX_ATTEMPTS = 20

type _Field = tuple[str, str]  # label and text; omitted if the text is empty


class Row(Struct, omit_defaults=True, gc=False):
    kind: str  # a step kind, "run", "event" or "gap"
    name: str
    depth: int = 0
    seq: int = 0
    status: str = ""
    tag: str = ""
    loop: str = ""  # see `classify_loop_steps`
    duplicate_of: int = 0  # sequence ID of the latest earlier step with the same name and input
    same_result: bool = False  # whether the output equals that of `duplicate_of`
    begin: float = -1  # seconds since the run started; -1 for a gap
    end: float = -1
    begin_text: str = ""
    end_text: str = ""
    duration: str = ""
    preview_label: str = ""  # the label of the text to show in the row
    texts: dict[str, str] = {}
    fields: dict[str, str] = {}


def classify_loop_steps(run: StoredRun, findings: Sequence[Finding]) -> dict[int, str]:
    """Return the loop role of each step of `run` that lies within a loop, by sequence ID.

    The role is "repeats" for a repeated step, and "between" for another step of the same run between
    them.
    """
    repeating = {seq for finding in findings if finding.kind in ("loop", "livelock") for seq in finding.steps}
    spans: dict[str, range] = {}
    for step in run.steps:
        if step.seq in repeating:
            first = spans[step.start.run].start if step.start.run in spans else step.seq
            spans[step.start.run] = range(first, step.seq + 1)
    return {
        step.seq: "repeats" if step.seq in repeating else "between"
        for step in run.steps
        if step.seq in spans.get(step.start.run, ())
    }


def select_steps(run: StoredRun, findings: Sequence[Finding]) -> set[int]:
    """Return the sequence IDs of at most `MAX_STEPS` steps of `run`, to keep the page responsive."""
    seqs = [step.seq for step in run.steps]
    quota = MAX_STEPS // 5
    cited = (evidence.seq for finding in findings for evidence in finding.evidence)
    in_findings = (seq for finding in findings for seq in finding.steps[-quota:])
    unsuccessful = (step.seq for step in reversed(run.steps) if step.status != "ok")
    by_priority = chain(
        cited, seqs[:quota], islice(in_findings, quota), islice(unsuccessful, quota), reversed(seqs)
    )
    stored = set(seqs)
    return set(islice(dict.fromkeys(seq for seq in by_priority if seq in stored), MAX_STEPS))


def build_rows(
    run: StoredRun,
    remote_children: Sequence[RunSummary],
    included_seqs: Collection[int],
    loop_roles: Mapping[int, str],
) -> list[Row]:
    builder = _RowBuilder(run)
    duplicates = _find_duplicate_calls(run)
    rows = []
    if run.dropped_steps:
        rows.append(Row("gap", f"{format_count(run.dropped_steps, 'step')} no longer stored"))
    entries = [
        (depth, entry) for depth, entry in walk_entries(run, remote_children) if not _is_routine(entry)
    ]
    excess = max(len(entries) - len(run.steps) - MAX_NON_STEP_ROWS, 0)
    if excess:
        rows.append(Row("gap", f"The first {excess:,} events and child runs are omitted"))
    omitted_count = 0
    for depth, entry in entries:
        if isinstance(entry, StoredStep):
            if entry.seq not in included_seqs:
                omitted_count += 1
                continue
            if omitted_count:
                rows.append(_build_gap_row(omitted_count))
                omitted_count = 0
            row = builder.build_step_row(entry)
            row.loop = loop_roles.get(entry.seq, "")
            original = duplicates.get(entry.seq)
            if original and original.seq in included_seqs:
                row.duplicate_of = original.seq
                row.same_result = (
                    _get_comparable_output_hash(original) == _get_comparable_output_hash(entry) != ""
                )
        elif omitted_count or excess:
            excess = max(excess - 1, 0)
            continue
        else:
            row = (
                builder.build_event_row(entry)
                if isinstance(entry, Event)
                else builder.build_child_run_row(entry)
            )
        if row.kind == "event" and rows and rows[-1].loop:
            row.loop = "between"
        row.depth = depth
        rows.append(row)
    return rows + [_build_gap_row(omitted_count)] * bool(omitted_count)


class _RowBuilder:
    def __init__(self, root: StoredRun) -> None:
        self._root = root
        self._runs = {run.id: run for run in root.walk()}
        self._ends = {run.id: get_end_time(run) for run in root.walk()}

    def build_step_row(self, step: StoredStep) -> Row:
        start = step.start
        end = step.end
        error = end.error if end else None
        end_time = end.time if end else self._ends[start.run]
        row = self._create_row(start.kind, format_step_name(start), start.time, end_time)
        row.seq = step.seq
        row.status = step.status
        attempts = [format_event(event) for event in step.events if events.ATTEMPT.matches(event)]
        output, calls = parse_response_preview(end) if end else ("", [])
        row.texts = _escape_fields(
            [
                ("Error", _format_step_error(error, output) if error else ""),
                ("Input", normalize_preview(start.input)),
                ("Output", output),
                ("Asked for", "\n".join(calls)),
                ("Stack", "\n".join(format_frames(error.frames)) if error else ""),
                ("HTTP attempts", "\n".join(attempts[-_MAX_ATTEMPTS:])),
            ]
        )
        row.preview_label = next((label for label in _rank_preview_labels(step) if label in row.texts), "")
        details = (start.details or {}) | ((end and end.details) or {})
        row.tag = next((key for key in ("duplicate", "late", "received") if details.get(key)), "")
        row.fields = _escape_fields(
            [
                ("Run", self._runs[start.run].name if start.run != self._root.id else ""),
                ("Cycle", f"{start.cycle:,}" if start.cycle else ""),
                *_list_model_fields(start.model, (end and end.llm) or ModelCall()),
                ("Asked for", ", ".join(end.llm.tool_calls) if end and end.llm and not calls else ""),
                *((key.replace("_", " ").capitalize(), str(value)) for key, value in details.items()),
                ("Input size", format_count(start.input_size, "byte") if start.input_size else ""),
                ("Output size", format_count(end.output_size, "byte") if end and end.output_size else ""),
                ("Input hash", start.input_hash),
                ("Output hash", end.output_hash if end else ""),
            ]
        )
        return row

    def build_child_run_row(self, run: StoredRun | RunSummary) -> Row:
        row = self._create_row("run", run.name, run.start.time, self._ends.get(run.id) or get_end_time(run))
        row.status = run.status
        remote_note = f"In another process. Its steps: agentwatch report {shorten_run_id(run.id)}"
        if isinstance(run, StoredRun):
            row.preview_label = "Ending"
            preview = _overview.format_outcome(run)
        else:
            row.preview_label = "Where"
            preview = remote_note
        row.texts = _escape_fields(
            [("Input", normalize_preview(run.start.input)), (row.preview_label, preview)]
        )
        usage_fields = [("Tokens", f"{run.usage.tokens:,}"), ("Cost", format_cost(run.usage))] * bool(
            run.usage.calls
        )
        row.fields = _escape_fields(
            [("Reason", run.reason or ""), ("Cycles", f"{run.cycles:,}"), *usage_fields, ("ID", run.id)]
        )
        return row

    def build_event_row(self, event: Event) -> Row:
        row = self._create_row("event", event.kind, event.time, event.time)
        text = format_event(event)
        cycle = events.CYCLE.get_details(event)
        if events.BLOCKED.matches(event):
            text = format_wait(event.details)
        elif cycle is not None:
            row.name = escape_terminal_text(f"cycle {cycle.get('cycle')}")
            text = event.content
        stalled = events.STALLED.get_details(event)
        stack = "\n".join(format_frames(stalled.get("stack"))) if stalled else ""
        row.duration = ""
        row.preview_label = "Details"
        row.texts = _escape_fields([("Details", text), ("Stack", stack)])
        row.fields = _escape_fields([("State hash", str(cycle.get("state_hash", "")) if cycle else "")])
        return row

    def _create_row(self, kind: str, name: str, start_time: int, end_time: int) -> Row:
        begin, end = (
            max(timestamp - self._root.start.time, 0) / 1e9
            for timestamp in (start_time, max(start_time, end_time))
        )
        return Row(
            kind,
            escape_terminal_text(name),
            begin=round(begin, 6),
            end=round(end, 6),
            begin_text=format_duration(begin),
            end_text=format_duration(end),
            duration=format_duration((end_time - start_time) / 1e9),
        )


def _format_step_error(error: Failure, output: str) -> str:
    return "Marked as failed" if not error.type and error.message == output else format_error(error)


def _rank_preview_labels(step: StoredStep) -> list[str]:
    error = step.end.error if step.end else None
    if error:
        return ["Error"] if error.type else ["Output", "Error"]
    return ["Output", "Asked for", "Input"] if step.start.kind == "llm" else ["Input", "Output"]


def _find_duplicate_calls(run: StoredRun) -> dict[int, StoredStep]:
    """Map the sequence ID of each repeated call in `run` to the latest earlier identical call.

    Steps with a partial input hash are skipped, because different inputs can share one.
    """
    latest_by_call: dict[tuple[str, str, str], StoredStep] = {}
    duplicates = {}
    for step in run.steps:
        start = step.start
        if not start.input_hash.startswith("partial:") and not events.get_step_start_details(start).get(
            "received"
        ):
            call = (start.run, start.name, start.input_hash)
            if call in latest_by_call:
                duplicates[step.seq] = latest_by_call[call]
            latest_by_call[call] = step
    return duplicates


def _get_comparable_output_hash(step: StoredStep) -> str:
    digest = step.end.output_hash if step.end and step.start.kind != "message" else ""
    return "" if digest.startswith("partial:") else digest


def _is_routine(entry: Entry) -> bool:
    if not isinstance(entry, Event) or entry.kind not in ROUTINE_EVENTS:
        return False
    return "state_hash" not in (events.CYCLE.get_details(entry) or ())


def _build_gap_row(step_count: int) -> Row:
    return Row("gap", f"{format_count(step_count, 'step')} omitted; agentwatch show --steps has them")


def _list_model_fields(model: str, call: ModelCall) -> Iterator[_Field]:
    yield "Model", " · ".join(filter(None, [call.model or model, call.provider]))
    usage = call.usage
    if usage:
        estimated = " (estimated)" * bool(usage.estimated_calls)
        yield "Tokens", f"{usage.input_tokens:,} in, {usage.output_tokens:,} out{estimated}"
        parts = {
            "read from cache": usage.cache_read_tokens,
            "written to cache": usage.cache_write_tokens,
            "reasoning": usage.reasoning_tokens,
        }
        yield "Of which", ", ".join(f"{count:,} {label}" for label, count in parts.items() if count)
        yield "Cost", format_cost(usage)
    if call.context_share is not None:
        yield "Context used", f"{call.context_share:.0%}"
    if call.first_chunk_seconds is not None:
        yield "First chunk", format_duration(call.first_chunk_seconds)
    yield "Finish reason", call.finish_reason


def _escape_fields(fields: Iterable[_Field]) -> dict[str, str]:
    return {
        escape_terminal_text(label): escape_terminal_text(text, lines=True) for label, text in fields if text
    }
