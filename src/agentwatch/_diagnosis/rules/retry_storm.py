"""Reports a call whose retries outnumber its original attempts."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.failure_occurrences import AGENT_ERROR_KINDS, FailureOccurrence
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import format_steps, format_times, get_display_name
from agentwatch._formatting import format_count, format_duration

_MIN_RETRY_COUNT = 8  # more than the default attempts of a single call
_MIN_BACKOFF = 0.1  # seconds


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    retries: dict[str, list[FailureOccurrence]] = defaultdict(list)
    manual_retry_seqs = _find_immediate_retries(context)
    for occurrence in context.occurrences:
        if occurrence.step and (
            occurrence.is_retried
            or (occurrence.step.seq in manual_retry_seqs and occurrence.failure.kind not in AGENT_ERROR_KINDS)
        ):
            retries[get_display_name(occurrence.step)].append(occurrence)
    steps = Counter(get_display_name(step) for step in context.run.steps) if retries else Counter()
    for name, occurrences in retries.items():
        manual_count = sum(not occurrence.is_retried for occurrence in occurrences)
        if len(occurrences) >= max(_MIN_RETRY_COUNT, steps[name] - manual_count):
            yield _build_finding(context, name, occurrences, steps[name] - manual_count, manual_count)


def _find_immediate_retries(context: DiagnosisContext) -> set[int]:
    """Return the sequence IDs of the failed steps that the application repeated without backoff."""
    return {
        step.seq
        for step, next_step in pairwise(context.run.steps)
        if step.end
        and step.end.error
        and (next_step.start.name, next_step.start.input_hash) == (step.start.name, step.start.input_hash)
        and 0 <= next_step.start.time - step.end.time < _MIN_BACKOFF * 1e9
    }


def _build_finding(
    context: DiagnosisContext, name: str, retries: list[FailureOccurrence], call_count: int, manual_count: int
) -> Finding:
    seqs = list(dict.fromkeys(occurrence.step.seq for occurrence in retries if occurrence.step))
    causes = Counter(occurrence.failure.http_status or occurrence.failure.kind for occurrence in retries)
    evidence = [
        Evidence(f"{format_count(number, 'attempt')} failed with {'HTTP ' * isinstance(cause, int)}{cause}")
        for cause, number in causes.most_common(3)
    ]
    waited = sum(occurrence.wait for occurrence in retries)
    if waited:
        evidence.append(Evidence(f"The waits between attempts add up to {format_duration(waited)}"))
    fixes = [
        "Slow down before the server has to refuse: `with guard.rate(CALLS, per=60):`."
        if causes[429] * 2 >= len(retries)
        else "The service is failing often: check its health, or fall back to another.",
        "Make fewer attempts, further apart: `guard.retry(attempts=3, initial=2)`.",
    ]
    if manual_count:
        evidence.append(
            Evidence(f"The program itself repeated a failed call at once {format_times(manual_count)}")
        )
        fixes.insert(
            0,
            "Replace the program's own retry loop with `guard.retry()`, which backs off and limits attempts.",
        )
    return Finding(
        "retry_storm",
        f"{name} was retried {len(retries):,} times for {format_count(call_count, 'call')} "
        f"({format_steps(seqs)}).",
        seqs,
        fixes,
        evidence,
        rank=Rank.SECONDARY,
        weight=1.5,
        subject=name,
    )
