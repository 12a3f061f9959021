"""Reports an exception that no more specific rule explains."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_groups import FailureGroup
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    describe_step,
    format_error_name,
    format_failure_subject,
)
from agentwatch._diagnosis.rendering import is_library_file
from agentwatch._formatting import shorten_run_id


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("error"):
        failure = group.last.failure
        step = group.last.step
        if failure.type == "MemoryError":
            continue
        if step is None and not failure.type:
            fixes = [
                "The cycles failed in their own code, outside any step. "
                "Log the exception that the loop catches."
            ]
            yield build_failure_finding(context, group, "crashed", "The loop kept failing", fixes)
        elif step is None:
            yield _build_finding_outside_steps(context, group)
        elif not group.last.is_exception:
            fixes = [
                "Compare the answer with what the step's `failed=` test expects, and say so in the prompt."
            ]
            yield build_failure_finding(
                context, group, "parse_failure", "The model's answer was marked as failed", fixes
            )
        else:
            error_text = f"HTTP {failure.http_status}" if failure.http_status else failure.type or "an error"
            description = f"{format_failure_subject(group)} failed with {error_text}"
            rejection_fix = (
                "The provider refused the request itself: check the model's name, "
                "the parameters and the messages."
            )
            fixes = [rejection_fix] if failure.http_status else list(_generate_fixes(context, group))
            yield build_failure_finding(context, group, "crashed", description, fixes)


def _build_finding_outside_steps(context: DiagnosisContext, group: FailureGroup) -> Finding:
    failure = group.last.failure
    user_frames = [frame for frame in failure.frames if not is_library_file(frame[0])] or failure.frames
    description = f"{format_error_name(failure)} was raised" + (
        f" in {user_frames[-1][2]}" if user_frames else ""
    )
    steps = context.run.steps[-1:]
    evidence = [item for step in steps for item in describe_step(step)]
    evidence.append(Evidence(f"The run {'then ' * bool(steps)}raised {failure.type}", failure.message))
    finding = build_failure_finding(
        context, group, "crashed", description, _generate_fixes(context, group), evidence
    )
    finding.steps = [step.seq for step in steps]
    return finding


def _generate_fixes(context: DiagnosisContext, group: FailureGroup) -> Iterator[str]:
    user_frames = [frame for frame in group.last.failure.frames if not is_library_file(frame[0])]
    if user_frames:
        yield f"Start at {user_frames[-1][0]}:{user_frames[-1][1]}, the last line of your code that ran."
    yield (
        "For a model prompt that includes the failing source: "
        f"`agentwatch why {shorten_run_id(context.run.id)} --prompt`."
    )
    if context.run.start.capture != "full":
        yield (
            "Record with `AGENTWATCH_CAPTURE=full`, "
            "and `testing.replay(RUN)` will repeat the next crash offline."
        )
