"""Reads the stack of another thread or of a suspended coroutine."""

import gc
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_MAX_DEPTH = 1000  # tasks can await each other in a cycle
_FRAME_ATTRIBUTES = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))
_WRAPPER_TYPE_NAMES = ("FutureIter", "async_generator_asend", "anext_awaitable")


def get_thread_frames(thread_id: int) -> list[FrameType]:
    """Return the frames of the thread `thread_id`, outermost first. The result is empty if it has ended."""
    top = sys._current_frames().get(thread_id)
    return [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []


def iterate_awaited_frames(awaitable: Any) -> Iterator[FrameType]:
    """Yield the frames of `awaitable` and of the tasks that it awaits, outermost first."""
    for _ in range(_MAX_DEPTH):
        for frame_attribute, awaited_attribute in _FRAME_ATTRIBUTES:
            frame = getattr(awaitable, frame_attribute, None)
            if frame is not None:
                yield frame
                awaitable = getattr(awaitable, awaited_attribute, None)
                break
        else:
            awaitable = _unwrap_awaitable(awaitable)
            if awaitable is None:
                return


def _unwrap_awaitable(awaitable: Any) -> Any:
    """Return the object that `awaitable`, which has no frame, wraps or awaits, or None."""
    if hasattr(awaitable, "get_coro"):
        return awaitable.get_coro()
    if type(awaitable).__name__ in _WRAPPER_TYPE_NAMES:
        return next((value for value in gc.get_referents(awaitable) if not isinstance(value, type)), None)
    return next((child for child in getattr(awaitable, "_children", ()) if not child.done()), None)  # gather
