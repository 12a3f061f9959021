"""Sends control messages to a live run in any process."""

import time

from agentwatch._journal import control
from agentwatch._journal.aggregates import LIVE_STATUSES
from agentwatch._journal.store import StoreError
from agentwatch._payloads import mask
from agentwatch._util import validation
from agentwatch.history._shared import StoreArgument, open_store, validate_text

_DELIVERY_TIMEOUT_SECONDS = 3.0


def stop(run: str, reason: str = "", *, store: StoreArgument = None) -> bool:
    """Halt a live run in any process with `Stopped`.

    Args:
        run: An ID prefix or "last".
        reason: The text for the halt message. It is masked, and omitted under capture="none".
        store: The store directory, by default the configured one.

    Returns:
        True if the run received the message within 3 seconds, or False if it is still pending.

    Raises:
        RunNotFound: `run` matches no run, or more than one.
        StoreError: The run is not live, or the store cannot be written.
        ValueError: `reason` is only whitespace, or exceeds 10,000 characters.
    """
    return _deliver_message(run, "stop", reason and mask(validate_text(reason)), store)


def nudge(run: str, text: str, *, store: StoreArgument = None) -> bool:
    """Send `text` to a live run in any process, whose `advice()` then returns it.

    Args:
        run: An ID prefix or "last".
        text: The advice. It is masked.
        store: The store directory, by default the configured one.

    Returns:
        True if the run received the message within 3 seconds, or False if it is still pending.

    Raises:
        RunNotFound: `run` matches no run, or more than one.
        StoreError: The run is not live, or the store cannot be written.
        ValueError: `text` is blank, or exceeds 10,000 characters.
    """
    return _deliver_message(run, "nudge", mask(validate_text(text)), store)


def _deliver_message(run: str, kind: control.MessageKind, text: str, store: StoreArgument) -> bool:
    with open_store(store) as reader:
        summary = reader.get_summary(validation.validate_string("run", run))
        if summary.status not in LIVE_STATUSES:
            raise StoreError(f"Run {summary.id} is not live: its status is {summary.status}.")
        if kind == "stop" and summary.start.capture == "none":
            text = ""
        try:
            message_path = control.send_message(reader.directory, summary.id, kind, text)
        except OSError as error:
            raise StoreError(f"The store at {reader.directory} cannot be written: {error}") from error
        deadline = time.monotonic() + _DELIVERY_TIMEOUT_SECONDS
        while message_path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        reader.refresh()
        if message_path.exists() and (status := reader.get_summary(summary.id).status) not in LIVE_STATUSES:
            message_path.unlink(missing_ok=True)
            raise StoreError(f"Run {summary.id} ended before the {kind} reached it: its status is {status}.")
        return not message_path.exists()
