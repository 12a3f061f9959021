"""Reports a process that ran out of memory or approached its memory limit."""

from collections import Counter
from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import build_failure_finding, format_failure_subject

_LARGE_RESULT = 1_000_000  # bytes


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    run = context.run
    halts = [halt for halt in context.halts if halt.details.get("unit") == "memory_mb"]
    warnings = [
        details
        for details in map(events.WARNING.get_details, run.events)
        if details and details.get("kind") == "memory"
    ]
    memory_errors = [
        group
        for group in context.get_failure_groups("error", "tool_error")
        if group.last.failure.type == "MemoryError"
    ]
    if memory_errors:
        description = f"{format_failure_subject(memory_errors[0])} ran out of memory"
        finding = build_failure_finding(context, memory_errors[0], "memory", description, ())
        finding.weight += 1
    elif halts:
        finding = Finding("memory", halts[-1].summary, halts[-1].steps, rank=halts[-1].rank)
    elif warnings:
        details = warnings[-1]
        summary = (
            f"The process reached {details['used']:,} MB of memory, "
            f"near its limit of {details['limit']:,g} MB."
        )
        finding = Finding("memory", summary, details.get("steps", []), rank=Rank.SECONDARY)
        if run.status == "died":
            finding.summary += " Then it died, as it would if the system had killed it for its memory."
            finding.rank = Rank.CAUSE
    else:
        return
    if warnings and (memory_errors or halts):
        details = warnings[-1]
        finding.evidence.append(
            Evidence(f"It was warned at {details['used']:,} MB", seq=max(details["steps"], default=0))
        )
    if run.end and run.end.peak_memory:
        finding.evidence.append(Evidence(f"The peak was {run.end.peak_memory / 1e6:,.0f} MB"))
    finding.fixes = [
        "Find what grows from cycle to cycle, with `tracemalloc`: "
        "often a history or a cache that is never trimmed.",
        "If the work needs this much, raise the limit in `guard.memory(MB)`."
        if halts or warnings
        else "Halt cleanly before memory runs out: `with guard.memory(MB):`.",
    ]
    _add_large_result_evidence(context, finding)
    finding.subject = run.name
    yield finding


def _add_large_result_evidence(context: DiagnosisContext, finding: Finding) -> None:
    sizes: Counter[str] = Counter()
    for step in context.run.steps:
        sizes[step.start.name] += step.end.output_size if step.end else 0
    for name, size in sizes.most_common(1):
        if size >= _LARGE_RESULT:
            finding.evidence.append(Evidence(f"The results of {name} add up to {size / 1e6:,.0f} MB"))
            finding.fixes.insert(
                0, f"Do not keep all that {name} returns: write it to a file, or keep a summary."
            )
