"""Identifies the standard library call that a thread is blocked in, from its innermost frame."""

import sys
import threading
from types import FrameType

from agentwatch._util.cpython.asyncio_tasks import get_module_name
from agentwatch._util.cpython.conditions import find_condition_waiter

_JOIN_CODE = threading.Thread.join.__code__
_IO_POLL_FUNCTIONS = (("selectors", "select"), ("asyncio.windows_events", "_poll"))
_BLOCKING_MODULES = ("threading", "queue", "selectors", "asyncio.windows_events")


def get_top_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread, by thread ID."""
    return sys._current_frames()


def find_joined_thread(frame: FrameType) -> threading.Thread | None:
    """Return the thread that `frame` joins without a timeout, or None."""
    for candidate in (frame, frame.f_back):
        if candidate is not None and candidate.f_code is _JOIN_CODE:
            return candidate.f_locals["self"] if candidate.f_locals["timeout"] is None else None
    return None


def is_waiting_for_thread(frame: FrameType) -> bool:
    """Return whether `frame` is in a wait of `threading` or a thread pool that only another thread ends."""
    if find_condition_waiter(frame):
        return frame.f_locals["timeout"] is None
    joined_thread = find_joined_thread(frame)
    if joined_thread is not None:
        return joined_thread.is_alive()
    match get_module_name(frame), frame.f_code.co_name:
        case ("threading", "_shutdown"):
            return True
        case ("concurrent.futures.thread", "_worker"):
            return bool(frame.f_locals["work_queue"].empty())
    return False


def is_polling_without_timeout(frame: FrameType) -> bool:
    """Return whether `frame` waits for I/O in a selector or proactor without a timeout."""
    function = get_module_name(frame), frame.f_code.co_name
    return function in _IO_POLL_FUNCTIONS and frame.f_locals["timeout"] in (None, -1)


def is_in_blocking_module(frame: FrameType) -> bool:
    """Return whether `frame` belongs to a standard library module whose blocking calls are recognized."""
    return get_module_name(frame) in _BLOCKING_MODULES
