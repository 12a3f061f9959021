"""Collects every failure of a run exactly once: failed steps, and failed attempts within steps."""

from dataclasses import dataclass

from agentwatch import _events as events
from agentwatch._records import Failure
from agentwatch._stored_runs import StoredRun, StoredStep

AGENT_ERROR_KINDS = ("tool_error", "parse", "error")  # all other kinds are external


@dataclass(frozen=True, slots=True, eq=False)
class FailureOccurrence:
    failure: Failure
    step: StoredStep | None = None  # None if the failure occurred outside any step
    is_retried: bool = False  # another attempt of the same step followed or was scheduled
    wait: float = 0.0  # backoff in seconds before that attempt, or 0 if unknown

    @property
    def is_exception(self) -> bool:
        """Whether the failure is an exception, as opposed to a result that was marked as failed."""
        return self.is_retried or bool(self.failure.type)


def collect_failures(run: StoredRun) -> list[FailureOccurrence]:
    propagated_errors = _find_propagated_errors(run)
    occurrences: list[FailureOccurrence] = []
    for step in run.steps:
        error = step.end.error if step.end else None
        if step.events:
            occurrences += _collect_failed_attempts(step, error)
        if error and (step.seq, error.type) not in propagated_errors:
            occurrences.append(FailureOccurrence(error, step))
    return occurrences


def _find_propagated_errors(run: StoredRun) -> set[tuple[int, str]]:
    """Return (sequence ID, exception type) for each step error that may come from a nested step."""
    parent_steps = {descendant.id: descendant.start.parent_step for descendant in run.walk()}
    return {
        (step.start.parent or parent_steps.get(step.start.run, 0), step.end.error.type)
        for step in run.steps
        if step.end and step.end.error and step.end.error.type
    }


def _collect_failed_attempts(step: StoredStep, error: Failure | None) -> list[FailureOccurrence]:
    # Retry events and a client's HTTP attempts can describe the same failures, so use the longer list.
    retries: list[FailureOccurrence] = []
    attempts: list[FailureOccurrence] = []
    for event in step.events:
        retry = events.RETRY.get_details(event)
        failed_attempt = events.FALLBACK.get_details(event) if retry is None else retry
        if failed_attempt is not None:
            kind = failed_attempt.get("kind", "error")
            failure = Failure("", kind, event.content, [], failed_attempt.get("http_status"))
            wait = retry.get("wait") if retry else None
            retries.append(FailureOccurrence(failure, step, is_retried=True, wait=wait or 0.0))
        attempt = events.ATTEMPT.get_details(event)
        if attempt and attempt.get("kind"):
            failure = Failure("", attempt["kind"], event.content, [], attempt.get("status"))
            attempts.append(
                FailureOccurrence(failure, step, is_retried=True, wait=attempt.get("retry_after") or 0.0)
            )
    if attempts and error and attempts[-1].failure.kind == error.kind:
        attempts.pop()  # the last attempt is counted as `error`
    return max(retries, attempts, key=len)
