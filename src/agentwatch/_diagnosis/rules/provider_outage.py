"""Reports a service that responded with a server error."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Finding
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    format_failure_subject,
    join_names,
    suggest_retry,
)


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("outage"):
        statuses = [
            str(occurrence.failure.http_status)
            for occurrence in group.occurrences
            if occurrence.failure.http_status
        ]
        response = f"HTTP {join_names(statuses)}" if statuses else "an error"
        fixes = [suggest_retry(group), "The error is on the server side: check its status page."]
        if group.is_retried:
            fixes.reverse()
        if not group.is_in_tool:
            fixes += [
                "Fall back to another model or provider: `guard.retry(fallbacks=[call_other_model])`.",
                "See whether other runs were affected: `agentwatch calls --since 1h`.",
            ]
        description = (
            f"{format_failure_subject(group)} got {response} from a server that is down or overloaded"
        )
        yield build_failure_finding(context, group, "provider_outage", description, fixes)
