"""Collects the halts of a run: final, recovered from, and reported but not enforced."""

from dataclasses import dataclass

from agentwatch import _events as events
from agentwatch._diagnosis.finding import Rank
from agentwatch._stored_runs import StoredRun


@dataclass(frozen=True, slots=True)
class RecordedHalt:
    reason: str
    message: str
    steps: list[int]
    details: events.HaltDetails
    run: str  # ID of the run in which the halt occurred
    time: int
    enforced: bool
    is_final: bool  # no step started after the halt

    @property
    def rank(self) -> Rank:
        return Rank.OUTCOME if self.is_final else Rank.SECONDARY

    @property
    def summary(self) -> str:
        if not self.enforced:
            return f"{self.message} This was only reported, not enforced."
        return self.message if self.is_final else f"{self.message} The rest of the run continued."


def collect_halts(run: StoredRun) -> list[RecordedHalt]:
    """Return the halts of `run` and its child runs, oldest first."""
    end_halt = run.end.halt if run.end else None
    last_start_time = max((step.start.time for step in run.steps), default=0)
    halts = []
    for event in run.events:
        details = events.HALT.get_details(event)
        if details is None:
            continue
        reason = details.get("reason", "")
        message = details.get("message", "")
        enforced = details.get("enforced", True)
        if end_halt:
            is_final = enforced and (reason, message) == (end_halt.reason, end_halt.message)
        else:
            is_final = enforced and run.status != "finished" and event.time >= last_start_time
        steps = details.get("steps", [])
        halts.append(RecordedHalt(reason, message, steps, details, event.run, event.time, enforced, is_final))
    if run.end and end_halt and not any(halt.is_final for halt in halts):
        # The halt event was recorded in a sibling run.
        halts.append(
            RecordedHalt(
                end_halt.reason,
                end_halt.message,
                end_halt.steps,
                events.get_halt_details(end_halt),
                run.id,
                run.end.time,
                enforced=True,
                is_final=True,
            )
        )
    return halts
