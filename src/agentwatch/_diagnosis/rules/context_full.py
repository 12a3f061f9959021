"""Reports a prompt that exceeds or nearly fills the model's context window."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    describe_failures,
    format_failure_subject,
    get_display_name,
)
from agentwatch._diagnosis.rules.parse_failure import TRUNCATION_REASONS

_MIN_CONTEXT_SHARE = 0.9
_FIXES = [
    "Summarise or drop old turns before the prompt nears the window.",
    "Truncate large tool results before they are added to the history.",
    "Use a model with a larger window. Retrying the same prompt cannot help.",
]


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    groups = context.get_failure_groups("context_overflow")
    for group in groups:
        description = (
            f"{format_failure_subject(group)} was refused: "
            "the prompt is larger than the model's context window"
        )
        evidence = [*describe_failures(context, group), *_describe_prompt_growth(context)]
        yield build_failure_finding(context, group, "context_full", description, _FIXES, evidence)
    if groups or not context.model_calls:
        return
    step, call = context.model_calls[-1]
    is_truncated = call.finish_reason in (*TRUNCATION_REASONS, "model_context_window_exceeded")
    if (call.context_share or 0) >= _MIN_CONTEXT_SHARE and (is_truncated or context.run.status != "finished"):
        summary = f"The last prompt (step {step.seq}) filled {call.context_share:.0%} of the context window"
        yield Finding(
            "context_full",
            summary + (", and its answer was truncated." if is_truncated else "."),
            [step.seq],
            list(_FIXES),
            list(_describe_prompt_growth(context)),
            rank=Rank.CAUSE if is_truncated else Rank.SECONDARY,
            subject=get_display_name(step),
        )


def _describe_prompt_growth(context: DiagnosisContext) -> Iterator[Evidence]:
    sizes = [(step.seq, call.usage.input_tokens) for step, call in context.model_calls if call.usage]
    if len(sizes) > 1:
        (first, first_size) = sizes[0]
        (last, last_size) = sizes[-1]
        yield Evidence(
            f"The prompt went from {first_size:,} tokens at step {first} to {last_size:,} at step {last}"
        )
    results = [
        (step.end.output_size, step) for step in context.run.steps if step.start.kind == "tool" and step.end
    ]
    if results:
        size, step = max(results, key=lambda result: result[0])
        yield Evidence(f"The largest tool result was {size:,} bytes, from {step.start.name}", seq=step.seq)
