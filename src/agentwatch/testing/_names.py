"""Resolves the options that name steps or runs."""

from collections.abc import Callable, Iterable
from typing import Any

from agentwatch._core.guard_operation import STEP_OPTIONS_ATTRIBUTE
from agentwatch._util import validation

type _Name = str | Callable[..., Any]
type Names = _Name | Iterable[_Name]


def resolve_names(option_name: str, value: Any) -> list[str]:
    """Return the names in `value`. A watched function resolves to the name of its steps or runs."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str)
    return [_resolve_name(option_name, item) for item in (value if is_collection else [value])]


def _resolve_name(option_name: str, value: Any) -> str:
    options = getattr(value, STEP_OPTIONS_ATTRIBUTE, None)
    if options is not None:
        return str(options.name)
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__.rpartition("<locals>.")[2])
    return validation.validate_string(option_name, value)
