"""Reports calls that took far longer than comparable calls. A uniformly slow model is not reported."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import (
    format_steps,
    get_arguments_preview,
    get_display_name,
    join_names,
)
from agentwatch._formatting import format_count, format_duration
from agentwatch._stored_runs import StoredStep

_MIN_SLOWDOWN_FACTOR = 5
_MIN_EXCESS = 5.0  # seconds
_MIN_SHARE = 1 / 3
_MIN_SAMPLE_SIZE = 3


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    durations = _collect_durations(context)
    slow = dict(_find_outliers(context, durations))
    excess_seconds = sum(durations[seq] - expected for seq, expected in slow.items())
    budget_halt = context.find_last_halt("budget") if context.exhausted_unit == "seconds" else None
    if budget_halt:
        half = budget_halt.details.get("limit", 0) / 2
        if excess_seconds < half:
            slow = {seq: 0.0 for seq, seconds in durations.items() if seconds >= half}
    elif excess_seconds < max(_MIN_EXCESS, context.seconds * _MIN_SHARE):
        return
    if not slow:
        return
    steps = context.get_steps(sorted(slow))
    slowest = sorted(steps, key=lambda step: -durations[step.seq])[:3]
    name = get_display_name(slowest[0])
    seqs = [step.seq for step in steps]
    yield Finding(
        "slow_calls",
        f"{format_count(len(steps), 'slow call')} to {join_names(map(get_display_name, steps))} "
        f"({format_steps(seqs)}) took {format_duration(sum(durations[seq] for seq in seqs))}, "
        f"in a run of {format_duration(context.seconds)}.",
        seqs,
        list(_generate_fixes(slowest[0], slow[slowest[0].seq])),
        [_describe_slow_step(step, durations[step.seq], slow[step.seq]) for step in slowest],
        rank=Rank.CAUSE if budget_halt else Rank.SECONDARY,
        weight=1,
        subject=name,
    )


def _collect_durations(context: DiagnosisContext) -> dict[int, float]:
    """Return the durations, by sequence ID, of the steps that succeeded at the first attempt.

    Steps that contain another step or a wait for user input are excluded.
    """
    excluded_seqs = {step.start.parent for step in context.run.steps} | {
        run.start.parent_step for run in context.run.walk()
    }
    excluded_seqs |= {occurrence.step.seq for occurrence in context.occurrences if occurrence.step}
    waits = sorted(event.time for event in context.run.events if events.WAITING.matches(event))
    return {
        step.seq: step.seconds or 0.0
        for step in context.run.steps
        if step.end and step.status == "ok" and step.seq not in excluded_seqs
        if bisect_left(waits, step.start.time) == bisect_left(waits, step.end.time)
    }


def _get_token_counts(step: StoredStep) -> tuple[int, int]:
    usage = step.end.llm.usage if step.end and step.end.llm else None
    return (usage.input_tokens, usage.output_tokens) if usage else (0, 0)


def _estimate_workload(step: StoredStep) -> float:
    """Return the workload of `step` in output tokens. An input token takes about 1% of the time."""
    input_tokens, output_tokens = _get_token_counts(step)
    return max(output_tokens + input_tokens / 100, 1)


def _find_outliers(context: DiagnosisContext, durations: dict[int, float]) -> Iterator[tuple[int, float]]:
    """Yield the sequence ID and the expected seconds of each step far slower than comparable steps."""
    comparable_steps: dict[tuple[str, str], list[StoredStep]] = defaultdict(list)
    for step in context.get_steps(durations):
        # A tool's duration depends on its arguments, so only identical calls are comparable.
        comparable_steps[
            get_display_name(step), "" if step.start.kind == "llm" else step.start.input_hash
        ].append(step)
    for steps in comparable_steps.values():
        if len(steps) < _MIN_SAMPLE_SIZE:
            continue
        seconds = median(durations[step.seq] for step in steps)
        workload = median(map(_estimate_workload, steps))
        for step in steps[1:]:  # the first call may load a model or fill a cache
            expected = seconds * max(_estimate_workload(step) / workload, 1)
            if durations[step.seq] > expected * _MIN_SLOWDOWN_FACTOR and not _has_different_result(
                step, steps[0]
            ):
                yield step.seq, expected


def _has_different_result(step: StoredStep, first: StoredStep) -> bool:
    """Return whether the tool `step` and `first` differ in output, which suggests a different workload."""
    return step.start.kind != "llm" and bool(
        step.end and first.end and step.end.output_hash != first.end.output_hash
    )


def _describe_slow_step(step: StoredStep, seconds: float, expected: float) -> Evidence:
    text = f"{get_display_name(step)} took {format_duration(seconds)}"
    output_tokens = _get_token_counts(step)[1]
    if output_tokens:
        text += f" to write {format_count(output_tokens, 'token')}"
    if expected:
        text += f"; calls like it take {format_duration(expected)}"
    arguments = get_arguments_preview(step) if step.start.kind == "tool" else ""
    return Evidence(text + ". It was called with" * bool(arguments), arguments, step.seq)


def _generate_fixes(step: StoredStep, expected: float) -> Iterator[str]:
    limit = math.ceil(expected * 3) if expected else "SECONDS"
    if step.start.kind == "llm":
        yield f"Time out a slow call and retry: `with guard.timeout({limit}), guard.retry():`."
        yield "Ask for a shorter answer, or use a faster model."
    else:
        yield f"Set a timeout on {step.start.name}: `@watch_tool(timeout={limit})`."
        yield "Run calls that do not depend on each other at the same time."
