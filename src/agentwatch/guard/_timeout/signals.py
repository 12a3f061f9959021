"""Interrupts a step on the POSIX main thread with a signal from a watchdog thread."""

import math
import signal
import sys
import time
from contextlib import suppress
from types import FrameType

from agentwatch._core.interrupts import uninterruptible
from agentwatch._util import threads
from agentwatch._util.cpython.thread_waits import Empty, SimpleQueue
from agentwatch._util.process_state import ProcessService, process_state
from agentwatch.guard._timeout.stack_check import RETRY_INTERVAL_SECONDS, StackCheck

_MAX_SLEEP_SECONDS = 3600


class SignalInterrupter(StackCheck):
    """Interrupts the main thread with a signal. Requires that `is_available` has returned True."""

    __slots__ = ()

    @uninterruptible
    def start(self) -> None:
        watchdog = _state.watchdog
        assert watchdog is not None
        watchdog.interrupters[self] = None
        wake_time = time.monotonic() + self.deadline.get_remaining()
        if wake_time < watchdog.wake_time:
            watchdog.wake_time = wake_time
            watchdog.wake_requests.put(wake_time)

    def stop(self, error: BaseException | None) -> BaseException | None:
        if _state.watchdog is not None:
            _state.watchdog.interrupters.pop(self, None)
        return error


class _Watchdog:
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
        self.interrupters: dict[SignalInterrupter, None] = {}
        self.wake_time = math.inf
        self.wake_requests: SimpleQueue[float] = SimpleQueue()
        threads.start_preemptive_thread("deadlines", self._run_loop)

    def _run_loop(self) -> None:
        requested_time = 0.0
        while True:
            self.wake_time = math.inf  # an interrupter that starts during this iteration wakes the loop again
            interrupters = list(self.interrupters)
            now = time.monotonic()
            wake_time = now + min((interrupter.get_delay() for interrupter in interrupters), default=math.inf)
            is_due = any(interrupter.is_due() for interrupter in interrupters)
            if sys.platform != "win32" and is_due and signal.getsignal(self.signal_number) is _handle_signal:
                signal.pthread_kill(threads.get_main_os_thread_id(), self.signal_number)
            # Keeping the wake time of a step that has ended saves a wake-up for each short step.
            if requested_time > now:
                wake_time = min(wake_time, requested_time)
            self.wake_time = wake_time
            with suppress(Empty):
                timeout = min(max(wake_time - now, RETRY_INTERVAL_SECONDS), _MAX_SLEEP_SECONDS)
                requested_time = self.wake_requests.get(timeout=timeout)


class _SignalState(ProcessService):
    watchdog: _Watchdog | None = None

    def after_fork_in_child(self) -> None:
        self.watchdog = None


_state = process_state.register(_SignalState())


def is_available() -> bool:
    """Return whether the calling thread can be interrupted. The first call starts the watchdog."""
    if sys.platform == "win32" or threads.get_os_thread_id() != threads.get_main_os_thread_id():
        return False
    if _state.watchdog is None:
        # Never SIGALRM, which the host or pytest-timeout may be using.
        real_time = range(signal.SIGRTMAX - 3, signal.SIGRTMIN, -1) if hasattr(signal, "SIGRTMIN") else ()
        for number in (*real_time, signal.SIGURG):
            if signal.getsignal(number) in (signal.SIG_DFL, _handle_signal):
                break
        else:
            return False
        try:
            signal.signal(number, _handle_signal)
            _state.watchdog = _Watchdog(number)
        except ValueError, RuntimeError:  # in a subinterpreter; or no thread can start, as at shutdown
            return False
    return signal.getsignal(_state.watchdog.signal_number) is _handle_signal


def _handle_signal(_: int, top_frame: FrameType | None) -> None:
    for interrupter in list(_state.watchdog.interrupters) if _state.watchdog is not None else ():
        if interrupter.should_interrupt(top_frame):
            raise interrupter.deadline.interrupt()
