"""Provides an implicit run for a step or cycle that starts outside a run."""

import threading
from typing import Any

from agentwatch._core.operation import Operation
from agentwatch._core.run_operation import RunOperation, add_run_scope
from agentwatch._core.state import ExecutionContext, get_context, get_runtime
from agentwatch._internal_errors import has_warned, warn_once

_UNBOUND_THREAD = (
    "A step ran outside any run while another thread has one going, so that run's guards do not cover it. "
    "If it belongs to the run, hand the thread agentwatch.bind(function)."
)


class ImplicitRun(Operation):
    """Enters the run that an enclosing guard shares among its steps, or else a single-step run."""

    _own_run: RunOperation | None = None

    def __init__(self, name: str, *, is_expected: bool = False) -> None:
        self._name = name
        self._is_expected = is_expected  # such as a message to a team from the thread that started it

    def start(self) -> ExecutionContext:
        """Enter the run, and return its context."""
        outer = get_context()
        if outer.guards.create_implicit_run is not None:
            run = outer.guards.create_implicit_run(self._name)
        else:
            if not self._is_expected:
                warn_if_thread_is_unbound()
            self._own_run = RunOperation(self._name, is_implicit=True)
            run = self._own_run.start_run(outer)
        guards = add_run_scope(outer.guards, run.scope)
        self.enter_context(ExecutionContext(run, None, guards, outer.boundary, outer), run.span)
        return self.context

    def close(self, result: Any, error: BaseException | None) -> Any:
        if self.is_entered:
            self.exit_context()
            if self._own_run is not None:
                self._own_run.finalize(None, error)
        return result

    def finalize_interrupted(self, error: BaseException) -> None:
        if self._own_run is not None:
            self._own_run.finalize_interrupted(error)


def warn_if_thread_is_unbound() -> None:
    """Warn once if this thread has no run while another thread has one."""
    if has_warned(_UNBOUND_THREAD):
        return
    live_runs = list(get_runtime().live_runs.values())
    thread_ids = {run.thread_id for run in live_runs if not run.start_record.lone}
    if thread_ids and threading.get_ident() not in thread_ids:
        warn_once("unbound_thread", _UNBOUND_THREAD)
