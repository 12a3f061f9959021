from typing import Annotated

import typer

from agentwatch import history
from agentwatch._cli import terminal
from agentwatch._cli.shared import UNDELIVERED_MESSAGE, RunArgument, convert_value_errors, open_store


def stop(
    run: RunArgument, reason: Annotated[str, typer.Option(help="The reason, stored with the run.")] = ""
) -> None:
    """Halt a live run in any process: its next step raises Stopped."""
    with open_store() as store, convert_value_errors():
        run_id = store.find_run_id(run)
        is_reason_dropped = reason and store.get_summary(run_id).start.capture == "none"
        if history.stop(run_id, reason, store=store):
            print(f"Run {run_id} received the stop request. It will start no further step.")
        else:
            print(UNDELIVERED_MESSAGE.format(run=run_id, message="stop"))
    if is_reason_dropped:
        terminal.print_warning('The run has capture="none", so the reason was not passed on or stored.')
