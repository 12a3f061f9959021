"""Reports a lock for which agents waited during a significant share of the run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import format_times, join_names
from agentwatch._diagnosis.team_analysis import TeamAnalysis
from agentwatch._diagnosis.wait_cycles import get_wait_details
from agentwatch._formatting import format_duration
from agentwatch._records import Event


class _LockWait(NamedTuple):
    seconds: float
    holder: str
    waiter: str | None  # None if only the run identifies the waiter
    event: Event


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    team = TeamAnalysis.get_or_create(context)
    waits_by_lock: defaultdict[str, list[_LockWait]] = defaultdict(list)
    for event in context.run.events:
        lock = events.LOCK.get_details(event)
        if lock and "behind" in lock:
            waits_by_lock[lock["name"]].append(
                _LockWait(lock["waited"], lock["behind"], lock.get("holder"), event)
            )
    for event in () if context.find_last_halt("deadlock") or team.cycles else team.last_waits:
        blocked = get_wait_details(event)
        if blocked["on"] == "lock":
            wait = _LockWait(team.get_wait_seconds(event), "".join(blocked["for"]), None, event)
            waits_by_lock[blocked["name"]].append(wait)
    for name, waits in waits_by_lock.items():
        total = sum(wait.seconds for wait in waits)
        if team.is_significant_wait(total):
            yield _build_finding(name, waits, total, context, team)


def _build_finding(
    name: str, waits: list[_LockWait], total: float, context: DiagnosisContext, team: TeamAnalysis
) -> Finding:
    micros_by_holder: Counter[str] = Counter()
    for wait in waits:
        micros_by_holder[wait.holder] += round(wait.seconds * 1e6)
    holder = micros_by_holder.most_common(1)[0][0]
    longest = max(waits, key=lambda wait: wait.seconds)
    names = {run.id: run.name for run in context.run.walk()}
    waiters = join_names(wait.waiter or names[wait.event.run] for wait in waits)
    return Finding(
        "contention",
        f"{waiters} waited {format_times(len(waits))} for the lock {name}, "
        f"for {format_duration(total)} in all, in a run of {format_duration(context.seconds)}.",
        sorted({wait.event.seq for wait in waits if wait.event.seq}),
        [
            f"Hold the lock {name} for less time: move model and tool calls out of its `with`.",
            "Split it into one lock for each file, row or key.",
        ],
        [
            Evidence(f"The longest wait was {format_duration(longest.seconds)}", seq=longest.event.seq),
            Evidence(f"{format_duration(micros_by_holder[holder] / 1e6)} of the waiting was behind {holder}"),
        ],
        rank=team.rank,
        weight=0.6,
        subject=name,
    )
