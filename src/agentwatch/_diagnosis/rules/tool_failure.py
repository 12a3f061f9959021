"""Reports a tool that raised an exception or repeatedly returned failures."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_groups import FailureGroup
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    describe_failures,
    format_failure_subject,
    join_names,
)
from agentwatch._formatting import shorten_run_id


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("tool_error"):
        if group.last.failure.type == "MemoryError":
            continue
        if group.rank is Rank.SECONDARY and not group.last.is_exception and _is_part_of_loop(context, group):
            continue  # the loop finding already shows these results
        errors = join_names(
            occurrence.failure.type for occurrence in group.occurrences if occurrence.failure.type
        )
        description = f"{format_failure_subject(group)} " + (
            f"failed with {errors}" if errors else "returned a failure"
        )
        evidence = list(describe_failures(context, group))
        inputs = {step.start.input_hash for step in group.steps}
        if len(group.steps) > 1:
            arguments_text = (
                "the same arguments" if len(inputs) == 1 else f"{len(inputs):,} sets of arguments"
            )
            arguments_text = "different arguments" if len(inputs) == len(group.steps) else arguments_text
            evidence.append(Evidence(f"The {len(group.steps):,} failed calls had {arguments_text}"))
        yield build_failure_finding(
            context,
            group,
            "tool_failure",
            description,
            _generate_fixes(context, group, len(inputs)),
            evidence,
        )


def _is_part_of_loop(context: DiagnosisContext, group: FailureGroup) -> bool:
    return any(loop.halts and group.steps[-1].seq in loop.steps for loop in context.loops if group.steps)


def _generate_fixes(context: DiagnosisContext, group: FailureGroup, input_count: int) -> Iterator[str]:
    step = group.last.step
    name = step.start.name if step else "the tool"
    uncaught = context.run.status == "failed" and group.rank is Rank.OUTCOME
    if step and context.find_preceding_response(step) and uncaught:
        yield (
            "If the model's arguments were wrong, "
            f"catch the error and return it to the model as the result of {name}."
        )
    if (
        len({(occurrence.failure.type, occurrence.failure.message) for occurrence in group.occurrences}) > 1
        and input_count > 1
    ):
        yield f"Its errors vary with its arguments: tell the model exactly what input {name} takes."
    elif input_count > 1:
        yield (
            f"It fails in the same way for any input: check {name} itself and what it depends on, "
            "and its description in the prompt."
        )
    else:
        yield f"Call {name} manually with the same arguments, and fix what it reports."
    if context.model_calls and not uncaught:
        yield "Make sure the model sees the whole error, and that the error says what to try instead."
    if group.last.failure.frames:
        yield (
            "For a model prompt that includes the failing source: "
            f"`agentwatch why {shorten_run_id(context.run.id)} --prompt`."
        )
    if len(group.steps) > 3 and not context.find_last_halt("failures"):
        yield "Stop such a run sooner: `with guard.failures(3):`."
