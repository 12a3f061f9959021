"""Validates option values. Each function returns `value`, or raises an error that quotes `name`."""

import math
from collections.abc import Collection
from numbers import Integral, Number


def validate_int(name: str, value: object, minimum: int = 0) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise _build_type_error("an integer", name, value)
        value = int(value)
    if value < minimum:
        raise ValueError(f"{name} must be {minimum} or more, not {value}")
    return value


def validate_number(name: str, value: object, *, zero: bool = True) -> float:
    if type(value) is not float and type(value) is not int:
        if isinstance(value, bool) or not (isinstance(value, Number) and hasattr(value, "__float__")):
            raise _build_type_error("a number", name, value)
        value = float(value)  # money often comes as a Decimal
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be finite and {'0 or more' if zero else 'above 0'}, not {value}")
    return value


def _build_type_error(kind: str, name: str, value: object) -> TypeError:
    if callable(value) and name.startswith("guard."):
        return TypeError(f"A guard is called before it decorates: write @{name.partition('(')[0]}(...)")
    return TypeError(f"{name} must be {kind}, not {value!r}")


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def validate_string(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} must be a string that is not empty, not {value!r}")
    return value


def validate_callable[T](name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    return value
