"""Warns when a function opens a `with` block and returns a streaming response, which is read after it."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from agentwatch._core import monitoring, responses
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.response_bodies import BodyWrapper
from agentwatch._internal_errors import warn_once
from agentwatch._util.process_state import ProcessService, process_state


class _Callers(ProcessService, set[FrameType]):
    """The frames of the calls that have entered a `with` block and have not yet returned."""

    def after_fork_in_child(self) -> None:
        self.clear()


_callers = process_state.register(_Callers())


def watch_return_value(caller: FrameType) -> None:
    # `__exit__` cannot see the value of a `return` statement.
    if responses.is_framework_imported() and monitoring.subscribe_to_events(caller.f_code, _CALLBACKS):
        _callers.add(caller)


@uninterruptible
def _check_return_value(code: CodeType, _offset: int, value: object) -> None:
    if (caller := sys._getframe(1)) not in _callers:
        return
    _callers.discard(caller)
    if type(value).__module__ == "starlette.middleware.base":
        return  # `call_next` streams every response, from a task that has inherited the run and guards
    body = responses.find_streaming_body(value)
    if body is not None and not isinstance(body.iterable, BodyWrapper):
        warn_once(
            "unguarded_response",
            f"{code.co_qualname} returned a streaming response, whose body runs after the function's `with` "
            "blocks have exited, without their run and guards. Use watch_loop and the guards as decorators "
            "on the function, or move the `with` statement into the body's generator.",
        )


@uninterruptible
def _discard_caller(_code: CodeType, _offset: int, _error: BaseException) -> None:
    _callers.discard(sys._getframe(1))


_CALLBACKS: dict[int, Callable[..., None]] = {
    sys.monitoring.events.PY_RETURN: _check_return_value,
    sys.monitoring.events.PY_UNWIND: _discard_caller,
}
