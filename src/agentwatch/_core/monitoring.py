"""Subscribes to `sys.monitoring` events of single code objects. All other code runs uninstrumented."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType

from agentwatch._internal_errors import warn_once

_TOOL_NAME = "agentwatch"
_TOOL_IDS = (4, 3)  # the others are reserved for debuggers, coverage, profilers and optimizers
_NO_TOOL_ID = (
    "sys.monitoring tool IDs 3 and 4 are both in use, so `with` blocks cannot follow generators or detect "
    "streaming responses. On generators and endpoints, use watch_loop and guards as decorators."
)


def subscribe_to_events(code: CodeType, callbacks: dict[int, Callable[..., None]]) -> bool:
    """Enable the events in `callbacks` for `code`, permanently. Return False if no tool ID is free."""
    if (tool_id := _acquire_tool_id()) is None:
        warn_once("monitoring", _NO_TOOL_ID)
        return False
    enabled_events = sys.monitoring.get_local_events(tool_id, code)
    events = enabled_events | sum(callbacks)
    if events != enabled_events:
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool_id, event, callback)
        sys.monitoring.set_local_events(tool_id, code, events)
    return True


def _acquire_tool_id() -> int | None:
    for tool_id in _TOOL_IDS:
        if sys.monitoring.get_tool(tool_id) == _TOOL_NAME:
            return tool_id
    for tool_id in _TOOL_IDS:
        with suppress(ValueError):  # another tool has it, or another thread has just acquired it
            sys.monitoring.use_tool_id(tool_id, _TOOL_NAME)
        if sys.monitoring.get_tool(tool_id) == _TOOL_NAME:
            return tool_id
    return None
