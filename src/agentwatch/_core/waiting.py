"""A wait for a person, during which a run's time limits are paused."""

from agentwatch import _events as events
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.locking import lock
from agentwatch._core.scopes import GuardScope
from agentwatch._core.state import RunState, get_context
from agentwatch._util.process_state import process_state


class Waiting:
    """The context manager that `Run.waiting` returns."""

    def __init__(self, run: RunState, reason: str) -> None:
        self._run = run
        self._reason = reason
        self._scopes: tuple[GuardScope, ...] = ()

    @uninterruptible
    def __enter__(self) -> None:
        self._scopes = tuple({*get_context().guards.scopes, *self._run.guards.scopes})
        with lock:
            self._run.tree.waiter_count += 1
            for scope in self._scopes:
                scope.add_waiter()
        self._run.record_event(events.WAITING, {}, content=self._reason)

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        with lock:
            self._run.tree.waiter_count -= 1
            self._run.tree.last_record_time = process_state.clock.monotonic()
            for scope in self._scopes:
                scope.remove_waiter()
        self._run.record_event(events.RESUMED, {})

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
