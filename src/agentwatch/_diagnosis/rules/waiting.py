"""Reports a run that is waiting for user input, or was waiting when it ended."""

from collections import defaultdict
from collections.abc import Iterator

from agentwatch import _events as events
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding, Rank
from agentwatch._diagnosis.finding_text import describe_last_finished_step, describe_open_steps
from agentwatch._formatting import format_duration, shorten_run_id
from agentwatch._records import Event


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    run = context.run
    if run.reason == "paused" and run.end:
        error = run.end.error
        yield Finding(
            "waiting",
            "The run paused to wait for a person. Nothing has failed.",
            [step.seq for step in run.steps[-1:]],
            ["Provide the answer and start the agent again; that is recorded as a new run."],
            [Evidence(f"It raised {error.type}", error.message)] if error else [],
            subject=run.name,
        )
        return
    wait = _find_open_wait(context) if run.status in ("waiting", "died") else None
    if wait:
        target = f"for {wait.content!r}" if wait.content else "for a person"
        if run.status == "died":
            summary = f"The run was waiting {target} when its process died."
            fixes = ["Save the agent's state before a long wait, so that a new process can resume it."]
        else:
            summary = (
                f"The run has been waiting {target} for {format_duration((context.now - wait.time) / 1e9)}. "
                "Its clocks are paused."
            )
            fixes = [
                f"Give process {run.start.pid} on {run.start.host} the answer that it waits for.",
                f"`agentwatch stop {shorten_run_id(run.id)}` halts it once the wait is over.",
            ]
        yield Finding(
            "waiting",
            summary,
            [step.seq for step in context.open_steps or run.steps[-1:]],
            fixes,
            [*describe_open_steps(context, context.open_steps, None)]
            or [*describe_last_finished_step(context)],
            rank=Rank.SECONDARY if run.status == "died" else Rank.OUTCOME,
            subject=run.name,
        )


def _find_open_wait(context: DiagnosisContext) -> Event | None:
    waits: dict[str, list[Event]] = defaultdict(list)
    for event in context.run.events:
        if events.WAITING.matches(event):
            waits[event.run].append(event)
        elif events.RESUMED.matches(event) and waits[event.run]:
            waits[event.run].pop()
    return max(
        (wait for run_waits in waits.values() for wait in run_waits), key=lambda wait: wait.time, default=None
    )
