"""Reports calls that the provider rejected for exceeding a request or token rate limit."""

from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_groups import FailureGroup
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    describe_failures,
    format_failure_subject,
    get_display_name,
    suggest_retry,
)
from agentwatch._formatting import format_count, format_duration


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("request_limit", "token_limit"):
        is_token_limit = group.kind == "token_limit"
        unit = "tokens" if is_token_limit else "requests"
        attempt = _find_last_rejection(group)
        limit = _parse_limit(attempt.get("headers", {}), unit) if attempt else None
        throttle_fix = (
            "Send fewer tokens: trim the history and large tool results, and lower `max_tokens`, which "
            "some providers count in advance."
            if is_token_limit
            else f"Pace the calls to stay under the limit: `with guard.rate({limit or 'CALLS'}, per=60):`."
        )
        server_hints = [f"reported its limit as {limit:,} {unit}"] if limit else []
        wait = attempt.get("retry_after") if attempt else None
        if wait:
            server_hints.append(f"asked for a wait of {format_duration(wait)}")
        server_evidence = [Evidence(f"The server {' and '.join(server_hints)}")] if server_hints else []
        retry_fix = suggest_retry(group)
        yield build_failure_finding(
            context,
            group,
            "rate_limit",
            f"{format_failure_subject(group)} hit a rate limit on {unit}",
            [
                *(
                    [throttle_fix, retry_fix]
                    if group.is_retried or is_token_limit
                    else [retry_fix, throttle_fix]
                ),
                "If other programs share the key, their calls count too. Use a key of its own, or ask for a "
                "higher limit.",
            ],
            [
                *describe_failures(context, group),
                *server_evidence,
                *_describe_preceding_minute(context, group, is_token_limit),
            ],
        )


def _find_last_rejection(group: FailureGroup) -> events.AttemptDetails | None:
    step_events = group.last.step.events if group.last.step else []
    attempts = map(events.ATTEMPT.get_details, reversed(step_events))
    return next((attempt for attempt in attempts if attempt and attempt.get("kind") == group.kind), None)


def _parse_limit(headers: dict[str, str], unit: str) -> int | None:
    """Return the limit on `unit` from OpenAI's or Anthropic's response `headers`, or None."""
    value = headers.get(f"x-ratelimit-limit-{unit}") or headers.get(f"anthropic-ratelimit-{unit}-limit", "")
    return int(value) if value.isdecimal() else None


def _describe_preceding_minute(
    context: DiagnosisContext, group: FailureGroup, is_token_limit: bool
) -> Iterator[Evidence]:
    if not group.steps:
        return
    first = group.steps[0]
    since = first.start.time - 60 * 10**9
    earlier_steps = [
        step
        for step in context.run.steps
        if step.seq < first.seq
        and step.start.time >= since
        and get_display_name(step) == get_display_name(first)
    ]
    tokens = sum(
        step.end.llm.usage.tokens
        for step in earlier_steps
        if step.end and step.end.llm and step.end.llm.usage
    )
    if earlier_steps:
        sent = format_count(len(earlier_steps), "call") + f" with {tokens:,} tokens" * bool(
            tokens and is_token_limit
        )
        yield Evidence(f"In the minute before step {first.seq}, this run made {sent}")
