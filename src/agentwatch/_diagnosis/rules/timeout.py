"""Reports a step that exceeded an agentwatch timeout or its client's timeout."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_groups import FailureGroup
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import (
    UNINTERRUPTIBLE_FIX,
    build_failure_finding,
    describe_failures,
    format_failure_subject,
    get_display_name,
    suggest_retry,
)
from agentwatch._formatting import format_count, format_duration


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("timeout"):
        step = group.last.step
        is_step_timeout = group.last.failure.type == "StepTimeout"
        durations = [
            other.seconds or 0
            for other in context.run.steps
            if step and other.status == "ok" and get_display_name(other) == get_display_name(step)
        ]
        evidence = list(describe_failures(context, group))
        if step and step.seconds is not None:
            comparison = (
                f"; the slowest call that succeeded took {format_duration(max(durations))}"
                if durations
                else ""
            )
            evidence.append(Evidence(f"It lasted {format_duration(step.seconds)}{comparison}"))
        description = (
            f"{format_failure_subject(group)} {'exceeded its timeout' if is_step_timeout else 'timed out'}"
        )
        yield build_failure_finding(
            context,
            group,
            "timeout",
            description,
            _build_fixes(group, is_step_timeout, bool(durations)),
            evidence,
        )
    yield from _find_late_steps(context)


def _find_late_steps(context: DiagnosisContext) -> Iterator[Finding]:
    steps = [
        step for step in context.run.steps if step.end and events.get_step_end_details(step.end).get("late")
    ]
    if not steps:
        return
    slowest = max(steps, key=lambda step: step.seconds or 0)
    succeeded_count = sum(step.status == "ok" for step in steps)
    yield Finding(
        "timeout",
        f"{format_count(len(steps), 'call')} completed after the timeout, and {succeeded_count:,} succeeded.",
        [step.seq for step in steps],
        [UNINTERRUPTIBLE_FIX, "If it needs this long, raise its timeout."],
        [
            Evidence(
                f"The slowest, to {get_display_name(slowest)}, took {format_duration(slowest.seconds or 0)}",
                "",
                slowest.seq,
            )
        ],
        rank=Rank.SECONDARY,
        subject="late",
    )


def _build_fixes(group: FailureGroup, is_step_timeout: bool, has_succeeded: bool) -> list[str]:
    raise_limit_fix = (
        "If it needs this long, raise the limit in `guard.timeout(SECONDS)` or in the step's own `timeout=`. "
        "The shorter of the two applies."
        if is_step_timeout
        else "If it needs this long, raise its client's timeout: this limit was not agentwatch's."
    )
    latency_fix = (
        "If it hangs, look at what the last frame of the stack waits for."
        if group.is_in_tool or not group.steps
        else "Ask for a shorter answer, or stream it: a stream's timeout applies to each chunk."
    )
    retry_fix = suggest_retry(group)
    return (
        [retry_fix, latency_fix, raise_limit_fix]
        if has_succeeded and not group.is_retried
        else [raise_limit_fix, latency_fix, retry_fix]
    )
