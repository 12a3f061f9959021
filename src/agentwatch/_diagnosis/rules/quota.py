"""Reports an account that has no credit left or has exceeded its spending limit."""

from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import (
    build_failure_finding,
    describe_failures,
    format_failure_subject,
)
from agentwatch._formatting import format_cost


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    for group in context.get_failure_groups("quota"):
        evidence = list(describe_failures(context, group))
        if context.run.usage.usd:
            evidence.append(Evidence(f"This run's cost until then: {format_cost(context.run.usage)}"))
        yield build_failure_finding(
            context,
            group,
            "quota",
            f"{format_failure_subject(group)} was refused because the account's quota or credit is exhausted",
            [
                "Add credit or raise the account's spending limit. Retrying cannot help.",
                "See what consumed it: `agentwatch cost --by agent`.",
                "Cap each run, so that one cannot drain the account: `with guard.budget(usd=2.00):`.",
            ],
            evidence,
        )
