"""Reports that the server rejected the API key or denied permission."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Finding
from agentwatch._diagnosis.finding_text import build_failure_finding, format_failure_subject


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("auth"):
        status = group.last.failure.http_status
        variable_hint = "" if group.is_in_tool else " (such as `OPENAI_API_KEY` or `ANTHROPIC_API_KEY`)"
        fixes = [
            f"Check that the key this process uses{variable_hint} is set, complete and not revoked. "
            "Retrying cannot help.",
            "Check that the key belongs to this endpoint, and that its project may use this resource.",
        ]
        problem = "its key was not accepted"
        if status == 403:
            problem = "it lacks permission"
            fixes.reverse()
        elif status == 407:
            problem = "the proxy requires credentials"
            fixes = ["Set the proxy's user name and password in `HTTPS_PROXY`."]
        yield build_failure_finding(
            context, group, "auth", f"{format_failure_subject(group)} was refused: {problem}", fixes
        )
