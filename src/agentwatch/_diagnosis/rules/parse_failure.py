"""Reports a model response that could not be parsed."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_groups import FailureGroup
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import build_failure_finding, describe_response
from agentwatch._records import ModelCall
from agentwatch._stored_runs import StoredStep

TRUNCATION_REASONS = ("length", "max_tokens", "max_output_tokens")


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("parse"):
        response = _find_response(context, group)
        call = response.end.llm if response and response.end else None
        is_truncated = bool(call and call.finish_reason in TRUNCATION_REASONS) or (
            group.last.failure.type == "LengthFinishReasonError"
        )
        description = (
            "The model's answer "
            + ("was truncated at its token limit, and " * is_truncated)
            + "could not be read"
        )
        fixes = [
            "Read it with `parse.json(answer)`, which finds JSON among prose and code fences.",
            "Send the error back to the model and ask again, or use the provider's structured output.",
            "Put an example of the exact form in the prompt.",
        ]
        if group.last.step and group.last.step.start.kind == "parse":
            del fixes[0]
        if is_truncated:
            fixes = ["Raise `max_tokens` on the call, or ask for a shorter answer."]
        yield build_failure_finding(
            context,
            group,
            "parse_failure",
            description,
            fixes,
            _describe_parse_failure(group, response, call),
        )


def _find_response(context: DiagnosisContext, group: FailureGroup) -> StoredStep | None:
    step = group.last.step
    if step is None:
        return context.model_calls[-1][0] if context.model_calls else None
    if step.start.kind == "llm":
        return step
    llm_seq = events.get_step_start_details(step.start).get("llm_step", 0)
    return context.steps_by_seq.get(llm_seq) or context.find_preceding_response(step)


def _describe_parse_failure(
    group: FailureGroup, response: StoredStep | None, call: ModelCall | None
) -> Iterator[Evidence]:
    step = group.last.step
    failure = group.last.failure
    response_evidence = list(describe_response(response))
    if response_evidence:
        yield from response_evidence
    elif step and step.start.kind == "parse" and step.start.input:
        yield Evidence("The text to be read was", step.start.input, step.seq)
    if response and call and call.finish_reason in TRUNCATION_REASONS:
        token_text = f" after {call.usage.output_tokens:,} tokens" if call.usage else ""
        yield Evidence(
            f"It stopped{token_text} with the finish reason {call.finish_reason!r}", seq=response.seq
        )
    if failure.type:
        yield Evidence(f"Reading it raised {failure.type}", failure.message, step.seq if step else 0)
