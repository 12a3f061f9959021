"""Reports agents that waited for each other in a cycle."""

from collections.abc import Iterator, Sequence

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import join_names
from agentwatch._diagnosis.team_analysis import TeamAnalysis
from agentwatch._diagnosis.wait_cycles import get_wait_details
from agentwatch._formatting import shorten_run_id
from agentwatch._wait_text import format_wait, format_wait_cycle

type _Waits = Sequence[events.WaitDetails]


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    halt = context.find_last_halt("deadlock")
    if halt is not None:
        waits = halt.details.get("waits", [])
        if not halt.enforced:
            outcome = "This was only reported: no member was woken."
        else:
            outcome = f"Deadlock was raised in {waits[0]['agent'] if waits else 'one'}, to free the others."
        is_hung = not halt.enforced and context.run.status != "finished"
        evidence = [Evidence(format_wait(wait)) for wait in waits]
        yield _build_finding(waits, outcome, halt.steps, evidence, Rank.CAUSE if is_hung else halt.rank)
    team = TeamAnalysis.get_or_create(context)
    for cycle in team.cycles:
        starts = {run.id: run.start for root in (context.run, *context.related) for run in root.walk()}
        evidence = [
            Evidence(
                f"{format_wait(get_wait_details(wait))} (run {shorten_run_id(wait.run)}, "
                f"process {starts[wait.run].pid} on {starts[wait.run].host})"
            )
            for wait in cycle.waits
        ]
        steps = [wait.seq for wait in cycle.waits if wait.seq and wait.run in team.own_run_ids]
        outcome = "No one process can see the whole cycle, so nothing was raised."
        finding = _build_finding(
            [get_wait_details(wait) for wait in cycle.waits], outcome, steps, evidence, Rank.CAUSE
        )
        if context.run.end is None and context.run.status != "died":
            finding.fixes.append(
                f"To break it now, stop one member: `agentwatch stop {shorten_run_id(context.run.id)}`."
            )
        yield finding


def _build_finding(
    waits: _Waits, outcome: str, steps: list[int], evidence: list[Evidence], rank: Rank
) -> Finding:
    agents = [wait.get("agent", "") for wait in waits]
    summary = f"The agents waited for each other in a cycle: {format_wait_cycle(agents)}. {outcome}"
    subject = ",".join(sorted(set(agents)))
    return Finding("deadlock", summary, steps, list(_generate_fixes(waits)), evidence, [], rank, 2.0, subject)


def _generate_fixes(waits: _Waits) -> Iterator[str]:
    kinds = {wait.get("on") for wait in waits}
    locks = sorted({wait.get("name", "") for wait in waits if wait.get("on") == "lock"})
    if any(wait.get("blocks_loop") for wait in waits):
        yield "In a task, wait with `async with lock`, `await box.get_async()` or `await box.put_async(...)`."
    if len(locks) > 1:
        yield f"Have every agent acquire the locks in the same order, such as {join_names(locks)}."
    if locks and (len(locks) == 1 or kinds != {"lock"}):
        yield f"Release {join_names(locks)} before waiting for another agent, or acquiring it again."
    if "room" in kinds:
        yield "Have each agent read its own mailbox between sends, or give the mailboxes a larger `maxsize`."
    if kinds & {"message", "agent"}:
        yield "Have one agent send before it waits, and ensure that each replies on every path, even errors."
    yield "Set a `timeout=` on one of the waits, and decide what that agent does when it expires."
