"""Classifies a thread as blocked or runnable from its stack. An unrecognized stack counts as runnable."""

import signal
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any
lazy import asyncio

from agentwatch._util.cpython import asyncio_tasks, blocked_threads
from agentwatch._util.cpython.asyncio_tasks import get_module_name
from agentwatch.guard._timeout.worker_thread import WorkerThread
from agentwatch.team._deadlock.wait import block_thread

_LIBRARY_NAME = __name__.partition(".")[0]
_STEP_THREAD_CODE = WorkerThread._run_jobs.__code__
# The threads of this library and of OpenTelemetry.
_BACKGROUND_THREAD_PREFIXES = (f"{_LIBRARY_NAME}-", "Otel")


def is_blocked_indefinitely(top_frame: FrameType) -> bool:
    """Return whether only another thread can wake the thread whose innermost frame is `top_frame`."""
    if top_frame.f_code is _STEP_THREAD_CODE:
        step_thread: WorkerThread = top_frame.f_locals["self"]
        return step_thread._jobs.empty()
    loop = asyncio_tasks.find_idle_loop(top_frame)
    if loop is not None:
        return not any(map(_is_awaiting_external_future, sys.modules["asyncio"].all_tasks(loop)))
    return blocked_threads.is_waiting_for_thread(top_frame)


def _is_awaiting_external_future(task: asyncio.Task[Any]) -> bool:
    """Return whether `task` awaits a bare future, which a native thread unknown to Python may complete."""
    module_name = get_module_name(asyncio_tasks.get_innermost_frame(task))
    if module_name.startswith(("asyncio.", f"{__package__}.")):
        return False
    return not asyncio_tasks.find_awaited_tasks(task)


def has_application_signal_handler() -> bool:
    """Return whether the application handles a signal other than SIGINT and SIGTERM."""
    handlers = map(signal.getsignal, signal.valid_signals() - {signal.SIGINT, signal.SIGTERM})
    return any(
        callable(handler) and not _is_library_module(str(getattr(handler, "__module__", "")))
        for handler in handlers
    )


def _is_library_module(module_name: str) -> bool:
    return module_name.startswith(f"{_LIBRARY_NAME}.")


def is_in_semaphore_wait(top_frame: FrameType) -> bool:
    """Return whether `top_frame` is blocked on a `Mailbox` or a `Lock`."""
    return top_frame.f_code is block_thread.__code__


def can_resume(top_frame: FrameType) -> bool:
    """Return whether the thread of `top_frame`, in a declared wait, is notified, has a timeout or polls."""
    if blocked_threads.is_in_blocking_module(top_frame) or _is_library_module(get_module_name(top_frame)):
        return not (
            is_blocked_indefinitely(top_frame) or blocked_threads.is_polling_without_timeout(top_frame)
        )
    return "sleep" in top_frame.f_code.co_names


def is_background_thread(thread: threading.Thread | None, top_frame: FrameType | None) -> bool:
    """Return whether `thread`, whose innermost frame is `top_frame`, never runs application code."""
    if thread is None:
        return False
    if thread.name.startswith(_BACKGROUND_THREAD_PREFIXES):
        return not _is_step_thread(top_frame)
    return type(thread).__module__.startswith("tqdm.")


def _is_step_thread(frame: FrameType | None) -> bool:
    """Return whether `frame` is on the thread of a step with `in_place=False`."""
    while frame is not None and frame.f_code is not _STEP_THREAD_CODE:
        frame = frame.f_back
    return frame is not None


def read_context_switches(thread: threading.Thread) -> object:
    """Return a value that is constant while `thread` is blocked, but not while it awaits a CPU or the GIL.

    The value is None on platforms other than Linux.
    """
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_bytes()
    except OSError:
        return None
    return object() if b"\nState:\tR" in status else status.partition(b"voluntary_ctxt_switches")[2]
