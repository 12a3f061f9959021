"""Finds the stack frame whose `with` statement is entering or exiting a block."""

import inspect
import sys
from collections.abc import Container
from types import FrameType

from agentwatch._util.cpython.generators import is_in_yield_from

GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_PROTOCOL_METHODS = frozenset(("__enter__", "__exit__", "__aenter__", "__aexit__"))
# Packages that run a generator as setup and teardown, with a substring of the name of the calling function.
_FIXTURE_RUNNERS = {"_pytest": "", "pluggy": "", "pytest_asyncio": "", "pytest_trio": "", "anyio": "fixture"}


def find_with_frame(known_frames: Container[object] = ()) -> FrameType:
    """Return the nearest caller that is in `known_frames`, or outside agentwatch and any context manager."""
    frame = sys._getframe(2)  # the direct caller is always in agentwatch
    while (caller := frame.f_back) is not None and frame not in known_frames and _is_context_manager(frame):
        frame = caller
    return frame


def _is_context_manager(frame: FrameType) -> bool:
    code = frame.f_code
    if not code.co_flags & GENERATOR_FLAGS:
        return code.co_name in _PROTOCOL_METHODS or _get_package(frame) in ("agentwatch", "contextlib")
    caller = frame.f_back
    while caller is not None and is_in_yield_from(caller):
        caller = caller.f_back
    if caller is None:
        return False
    if caller.f_code.co_name in _PROTOCOL_METHODS:
        return True
    name_part = _FIXTURE_RUNNERS.get(_get_package(caller))
    return name_part is not None and name_part in caller.f_code.co_name


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
