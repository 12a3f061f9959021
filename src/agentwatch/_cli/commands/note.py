from typing import Annotated

import typer

from agentwatch import history
from agentwatch._cli.shared import RunArgument, TextArgument, convert_value_errors, open_store

CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def note(
    run: RunArgument,
    text: TextArgument,
    store_anyway: Annotated[
        bool, typer.Option("--store-anyway", help='Also for a run with capture="none".')
    ] = False,
) -> None:
    """Record what fixed a run's failure, for the next run that fails the same way."""
    with open_store() as store, convert_value_errors():
        saved = history.note(run, " ".join(text), store_anyway=store_anyway, store=store)
    if saved.signature:
        print(f"Noted for run {saved.run}. `agentwatch why` will show it for runs that fail the same way.")
    else:
        print(f"Noted for run {saved.run}. That run did not fail, so only `agentwatch search` will show it.")
