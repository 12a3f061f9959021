"""Validates the name and timeout arguments of the public `team` API."""

from agentwatch._core.names import sanitize_name
from agentwatch._core.state import RunState
from agentwatch._util import validation


def validate_name(option: str, value: object) -> str:
    """Return the name of `value` if it is a run, or else the sanitized string `value`."""
    if isinstance(value, RunState):
        return value.name
    return sanitize_name(validation.validate_string(option, value))


def validate_timeout(timeout: float | None, block: bool = True) -> float | None:
    """Return `timeout` in seconds, or 0 if `block` is false."""
    if not block:
        return 0
    return None if timeout is None else validation.validate_number("timeout", timeout)
