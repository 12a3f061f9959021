from agentwatch import history
from agentwatch._cli import terminal
from agentwatch._cli.shared import (
    UNDELIVERED_MESSAGE,
    RunArgument,
    TextArgument,
    convert_value_errors,
    open_store,
)
from agentwatch._payloads import mask

CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def nudge(run: RunArgument, text: TextArgument) -> None:
    """Send advice to a live run in any process. run.advice() returns it."""
    with open_store() as store, convert_value_errors():
        run_id = store.find_run_id(run)
        advice = " ".join(text)
        is_delivered = history.nudge(run_id, advice, store=store)
        masked = mask(advice)
        if masked != advice:
            terminal.print_warning(f"A secret in the nudge was masked. The run gets: {masked}")
        if is_delivered:
            print(f"Run {run_id} received the nudge. Its next call of run.advice() will return it.")
        else:
            print(UNDELIVERED_MESSAGE.format(run=run_id, message="nudge"))
