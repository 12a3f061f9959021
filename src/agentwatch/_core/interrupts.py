"""Marks the code that a step's timeout must not interrupt."""

from collections.abc import Callable
from types import CodeType
from typing import Any

UNINTERRUPTIBLE_CODE: set[CodeType] = set()


def uninterruptible[F: Callable[..., Any]](function: F) -> F:
    """Defer timeouts while `function`, or anything that it calls, is running rather than blocked."""
    UNINTERRUPTIBLE_CODE.add(function.__code__)
    return function
