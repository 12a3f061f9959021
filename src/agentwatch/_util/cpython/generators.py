"""Distinguishes the ways in which a generator can be suspended."""

import inspect
import opcode
from types import CodeType, FrameType

_SEND = opcode.opmap["SEND"]


def is_in_yield_from(frame: FrameType) -> bool:
    """Return whether `frame` belongs to a generator that is delegating with `yield from`."""
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_code[frame.f_lasti] == _SEND


def is_await_event(code: CodeType, value: object) -> bool:
    """Return whether a `PY_YIELD` event of `code` with `value` is an `await` in an async generator."""
    is_async = code.co_flags & inspect.CO_ASYNC_GENERATOR
    return bool(is_async) and type(value).__name__ != "async_generator_wrapped_value"
