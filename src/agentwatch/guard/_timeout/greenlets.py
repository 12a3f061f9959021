"""Interrupts a step whose greenlet is waiting in gevent's event loop."""

import sys
from typing import Any

from agentwatch.guard._timeout.stack_check import RETRY_INTERVAL_SECONDS, StackCheck

_MAX_TIMER_SECONDS = 3600


class GreenletInterrupter(StackCheck):
    """Interrupts a greenlet with a gevent timer. Requires that `is_available` has returned True."""

    __slots__ = ("_greenlet", "_loop", "_timer")

    def start(self) -> None:
        gevent = sys.modules["gevent"]
        self._greenlet = gevent.getcurrent()
        self._loop = gevent.get_hub().loop
        self._start_timer()

    def stop(self, error: BaseException | None) -> BaseException | None:
        if hasattr(self, "_timer"):
            self._timer.close()
        return error

    def _start_timer(self) -> None:
        delay = min(max(self.get_delay(), RETRY_INTERVAL_SECONDS), _MAX_TIMER_SECONDS)
        self._timer: Any = self._loop.timer(delay)
        self._timer.start(self._handle_timer, update=True)

    def _handle_timer(self) -> None:
        self._timer.close()
        self._start_timer()
        if self.should_interrupt(self._greenlet.gr_frame):
            self._greenlet.throw(self.deadline.interrupt())


def is_available() -> bool:
    """Return whether the calling code can block in gevent's event loop."""
    hubs = sys.modules.get("gevent._hub_local")
    if hubs is None:
        return False
    monkey = sys.modules.get("gevent.monkey")
    return hubs.get_hub_if_exists() is not None or (monkey is not None and monkey.is_anything_patched())
