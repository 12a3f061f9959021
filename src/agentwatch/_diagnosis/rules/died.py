"""Reports a process that exited without recording the end of the run."""

import math
from collections.abc import Iterator

from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Evidence, Finding
from agentwatch._diagnosis.finding_text import (
    describe_last_finished_step,
    describe_open_steps,
    format_call,
    get_display_name,
    join_names,
)
from agentwatch._formatting import format_timestamp


def generate_findings(context: DiagnosisContext) -> Iterator[Finding]:
    run = context.run
    steps = context.open_steps
    if run.status != "died":
        return
    if steps:
        location = f"during {format_call(steps[-1])} (step {steps[-1].seq})"
    else:
        location = f"after step {run.steps[-1].seq}" if run.steps else "before its first step"
    evidence = [
        *describe_last_finished_step(context),
        *describe_open_steps(context, steps, None),
        Evidence(f"Its last record is from {format_timestamp(run.last_time)}"),
    ]
    fixes = [
        f"Look in the log of {run.start.host} at that time (`dmesg`, `kubectl describe pod`) for a kill: "
        "out of memory, a restart, or a job's time limit.",
        "If it was memory, halt first with `guard.memory(MB)`. If it was SIGTERM, "
        "`run.on_stop(save)` saves the agent's state and records the outcome.",
        "If native code crashed, `python -X faulthandler` prints where.",
    ]
    tools = [step.start.name for step in steps if step.start.kind == "tool"]
    if tools:
        fixes.append(f"Before you run it again, check what {join_names(tools)} left incomplete.")
    yield Finding(
        "died",
        f"Process {run.start.pid} terminated {location}, without recording a reason: it was killed, "
        "or crashed in native code.",
        [step.seq for step in steps or run.steps[-1:]],
        fixes,
        sorted(evidence, key=lambda item: item.seq or math.inf),
        subject=f"{run.name}:{get_display_name(steps[-1]) if steps else ''}",
    )
