"""Marks a run as waiting while its framework blocks on human input."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from agentwatch._core import wrappers
from agentwatch._core.state import get_context
from agentwatch._core.waiting import Waiting


def mark_waiting_for_input() -> AbstractContextManager[None]:
    """Return a context manager in which the current run counts as waiting for human input."""
    run = get_context().run
    return nullcontext() if run is None else Waiting(run, "input from a person")


def intercept_human_input(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `method`, which blocks on human input, inside `mark_waiting_for_input`."""

    async def await_input() -> Any:
        with mark_waiting_for_input():
            return await method(*args, **kwargs)

    if wrappers.get_callable_kind(method) == "async":
        return await_input()
    with mark_waiting_for_input():
        return method(*args, **kwargs)
