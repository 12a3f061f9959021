"""Reports a run that has been idle for a long time, or was idle when it ended."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import (
    UNINTERRUPTIBLE_FIX,
    describe_last_finished_step,
    describe_open_steps,
    format_call,
    get_display_name,
)
from agentwatch._formatting import format_duration, shorten_run_id
from agentwatch._records import Event
from agentwatch._stored_runs import StoredStep

_ACTIVITY_EVENT_KINDS = (events.PROGRESS.name, events.CYCLE.name, events.WAITING.name)


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    run = context.run
    event = _find_unresolved_stall(context)
    if run.status != "stalled" and (event is None or run.status in ("finished", "failed", "waiting")):
        return
    is_live = context.is_live
    details = events.STALLED.get_details(event) if event else None
    if run.status == "stalled" or event is None or details is None:
        since = run.last_time
    else:
        idle_start = event.time - int(details.get("idle", 0) * 1e9)
        since = max([idle_start, run.start.time, *(step.start.time for step in run.steps)])
    end_time = run.end.time if run.end else context.now if is_live or event is None else event.time
    steps = [step for step in run.steps if step.end is None or (event and step.end.time >= event.time)]
    location = "outside any step"
    if steps:
        location = f"in {format_call(steps[-1])} (step {steps[-1].seq})"
    idle = format_duration((end_time - since) / 1e9)
    timeout = details.get("timeout") if details else None
    overdue = [step for step in steps if event and step.seq == event.seq]
    if timeout is not None and overdue:
        steps = overdue
        location = f"in {format_call(steps[0])} (step {steps[0].seq}), which is overdue"
        location += f": its timeout is {format_duration(timeout)}"
    stack = [(file, line, name) for file, line, name in details.get("stack", [])] if details else []
    evidence = [*describe_open_steps(context, steps, end_time)] or [*describe_last_finished_step(context)]
    max_seconds = _get_max_successful_seconds(context, steps[-1]) if steps else 0
    if max_seconds:
        evidence.append(Evidence(f"The slowest such call before it took {format_duration(max_seconds)}"))
    yield Finding(
        "stalled",
        f"The run has been idle for {idle}, {location}. Process {run.start.pid} is still alive."
        if is_live
        else f"The run had been idle for {'at least ' * (run.end is None)}{idle} before it ended, "
        f"{location}.",
        [step.seq for step in steps or run.steps[-1:]],
        list(_generate_fixes(context, steps[-1] if steps else None, is_live, is_overdue=timeout is not None)),
        evidence,
        stack,
        Rank.OUTCOME if is_live else Rank.CAUSE,
        0.5,
        get_display_name(steps[-1]) if steps else run.name,
    )


def _find_unresolved_stall(context: DiagnosisContext) -> Event | None:
    """Return the last "stalled" event, or None if there is none or the run has progressed since."""
    event = next(filter(events.STALLED.matches, reversed(context.run.events)), None)
    if event is None:
        return None
    # Other steps can progress while one is overdue.
    if "timeout" in (events.STALLED.get_details(event) or ()):
        is_stalled = any(
            step.seq == event.seq and step.status in ("open", "cancelled") for step in context.run.steps
        )
        return event if is_stalled else None
    has_progressed = any(
        step.start.time > event.time
        or (step.end and step.end.time > event.time and step.status != "cancelled")
        for step in context.run.steps
    ) or any(other.time > event.time and other.kind in _ACTIVITY_EVENT_KINDS for other in context.run.events)
    return None if has_progressed else event


def _get_max_successful_seconds(context: DiagnosisContext, stalled_step: StoredStep) -> float:
    name = get_display_name(stalled_step)
    succeeded = (step for step in context.run.steps if step.status == "ok" and get_display_name(step) == name)
    return max((step.seconds or 0 for step in succeeded), default=0)


def _generate_fixes(
    context: DiagnosisContext, step: StoredStep | None, is_live: bool, *, is_overdue: bool
) -> Iterator[str]:
    if is_overdue:
        yield UNINTERRUPTIBLE_FIX
    elif step is None:
        yield "Put the code that blocks in a step with a timeout: `@watch_tool(timeout=60)`."
    elif step.start.kind == "llm":
        yield "Time out an unresponsive call and retry: `with guard.timeout(60), guard.retry():`."
    else:
        yield (
            f"Set a timeout on {step.start.name}, `@watch_tool(timeout=60)`, or on every step: "
            "`guard.timeout(60)`."
        )
    if is_live:
        yield (
            f"To end it now, press Ctrl-C in it or kill process {context.run.start.pid} on "
            f"{context.run.start.host}. "
            f"`agentwatch stop {shorten_run_id(context.run.id)}` halts it once it resumes."
        )
    limit = f"`AGENTWATCH_STALL_AFTER` from {context.run.start.stall_after:g} seconds"
    yield (
        'If it waits for a person, say so: `with run.waiting("approval"):`. If it is only slow, raise '
        f"{'its timeout' if is_overdue else limit}."
    )
