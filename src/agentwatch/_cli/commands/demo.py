import subprocess
import sys
import tempfile
import time
from typing import Annotated

import typer

from agentwatch import _events as events
from agentwatch._cli import terminal, timeline
from agentwatch._cli.commands.why import print_findings
from agentwatch._cli.shared import CommandError, load_settings
from agentwatch._demo import SCENARIOS
from agentwatch._formatting import shorten_run_id
from agentwatch._journal import layout
from agentwatch._journal.store import Store
lazy from agentwatch import history

_POLL_INTERVAL_SECONDS = 0.05


def demo(
    scenario: Annotated[
        str, typer.Argument(metavar="SCENARIO", help=f"One of: {', '.join(SCENARIOS)}.")
    ] = "loop",
) -> None:
    """Run a scripted agent that fails, and diagnose it. Needs no API key and no network."""

    scenario = scenario.lower().replace("_", "-")
    if scenario not in SCENARIOS:
        raise CommandError(f"There is no demo {scenario!r}. There are: {', '.join(SCENARIOS)}.")
    store_directory = load_settings().store
    layout.validate_store_path(store_directory)
    terminal.print_lines(
        [[SCENARIOS[scenario]], [("The model is scripted; the tools and guards are real.", "dim")]],
        truncate=False,
    )
    with (
        tempfile.TemporaryDirectory(prefix="agentwatch-demo-") as working_directory,
        Store(store_directory) as store,
    ):
        command = [sys.executable, "-P", "-m", "agentwatch._demo", scenario, working_directory]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as agent:
            try:
                run = store.load_run(_wait_for_failure(scenario, agent, store))
                findings = history.why(run, store=store)
            finally:
                agent.kill()
    _print_shell_prompt(f"agentwatch show {shorten_run_id(run.id)}")
    timeline.print_run(run)
    _print_shell_prompt(f"agentwatch why {shorten_run_id(run.id)}")
    print_findings(run, findings)
    footer = ["The demo has now killed the hung process."] * (scenario == "hang")
    footer.append(
        f"Other failures: agentwatch demo {' | '.join(name for name in SCENARIOS if name != scenario)}"
    )
    terminal.print_lines([[(line, "dim")] for line in footer], truncate=False)


def _wait_for_failure(scenario: str, agent: subprocess.Popen[str], store: Store) -> str:
    """Wait until the `agent` process has exited or stalled, and return its run ID."""
    assert agent.stdout
    run_id = agent.stdout.readline().strip()
    if scenario in ("hang", "kill"):
        agent.stdout.readline()  # the confirmation prompt on which the tool blocks
    if scenario == "kill":
        agent.kill()
    while scenario == "hang" and agent.poll() is None:
        if any(events.STALLED.matches(event) for event in store.load_run(run_id).events):
            return run_id
        time.sleep(_POLL_INTERVAL_SECONDS)
    if (agent.wait() and scenario != "kill") or not run_id:
        raise CommandError(f"The demo's agent ended with exit status {agent.returncode}; its error is above.")
    return run_id


def _print_shell_prompt(command: str) -> None:
    terminal.print_lines([[], [(f"$ {command}", "bold cyan")]])
