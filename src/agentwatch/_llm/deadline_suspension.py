"""Pauses deadlines during agentwatch's own waits, so that they cannot make the user's step time out."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentwatch._core.delays import Delay
from agentwatch._core.locking import lock
from agentwatch._llm.state import LlmCall
from agentwatch.guard._timeout.deadline import Deadline
from agentwatch.guard._timeout.middleware import get_timer


def get_enclosing_deadlines(call: LlmCall) -> list[Deadline]:
    """Return the deadlines of the LLM steps that enclose `call`."""
    return [timer.deadline for timer in map(get_timer, call.enclosing_steps) if timer is not None]


@contextmanager
def suspend_deadlines(deadlines: list[Deadline]) -> Iterator[None]:
    with lock:
        for deadline in deadlines:
            deadline.add_waiter()
    try:
        yield
    finally:
        with lock:
            for deadline in deadlines:
                deadline.remove_waiter()


class DeadlineExemptDelay:
    """A delay whose duration does not count toward `deadlines`."""

    def __init__(self, delay: Delay, deadlines: list[Deadline]) -> None:
        self._delay = delay
        self._deadlines = deadlines

    def wait(self) -> None:
        with suspend_deadlines(self._deadlines):
            self._delay.wait()

    async def wait_async(self) -> None:
        with suspend_deadlines(self._deadlines):
            await self._delay.wait_async()
