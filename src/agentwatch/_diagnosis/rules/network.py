"""Reports a connection that could not be established or was dropped."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Finding
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    format_failure_subject,
    get_display_name,
    suggest_retry,
)


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("connection"):
        names = {get_display_name(step) for step in group.steps}
        has_succeeded = any(
            step.status == "ok" and get_display_name(step) in names for step in context.run.steps
        )
        end = group.last.step.end if group.last.step else None
        is_mid_stream = bool(end and end.llm and end.llm.first_chunk_seconds is not None)
        address = "its address" if group.is_in_tool or not names else "the client's `base_url`"
        fixes = [
            f"Check {address}, that the server is up, and DNS, "
            f"firewall and `HTTPS_PROXY` on {context.run.start.host}.",
            suggest_retry(group),
        ]
        problem = (
            "lost its connection in mid-answer"
            if is_mid_stream
            else "could not connect, or lost its connection"
        )
        description = f"{format_failure_subject(group)} {problem}"
        yield build_failure_finding(
            context,
            group,
            "network",
            description,
            reversed(fixes) if has_succeeded or is_mid_stream else fixes,
        )
