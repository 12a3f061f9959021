"""Reads and validates the standard OTEL_* environment variables.

Other programs share them, so an invalid value causes a warning and is treated as unset, as the specification
requires. No message includes a value, since any value can contain a credential.
"""

import math
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from urllib.parse import unquote

from agentwatch._settings import Settings
from agentwatch._telemetry.attributes import SERVICE_NAME
from agentwatch._util.process_state import ProcessService, process_state

MAX_MILLISECONDS = 2**31 - 1  # the specification's range, and its substitute for "no limit"
_CONTENT_MODES = ("true", "false", "no_content", "span_only", "event_only", "span_and_event")


class _WarningHandlers(ProcessService):
    """Holds the callbacks that receive warnings about invalid variables. `reset` does not remove them."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[str], None]] = []


_warning_handlers = process_state.register(_WarningHandlers())


class UnusableExporterError(ValueError):
    """Raised if an exporter cannot be created and has no safe default. The message names the variable."""


def add_warning_handler(handler: Callable[[str], None]) -> None:
    """Register `handler` for warnings. It must deduplicate them, because variables are read repeatedly."""
    _warning_handlers.callbacks.append(handler)


def clear_warning_handlers() -> None:
    _warning_handlers.callbacks.clear()


def emit_warning(message: str) -> None:
    for handler in _warning_handlers.callbacks:
        handler(message)


def warn_ignored_variable(variable: str, requirement: str) -> None:
    emit_warning(f"{variable} is ignored: it must be {requirement}.")


def read_variable(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def read_choice(variable: str, choices: Collection[str], default: str) -> str:
    """Return the lowercase value of `variable`, or `default` if it is unset or not in `choices`."""
    value = read_variable(variable).lower() or default
    if value in choices:
        return value
    warn_ignored_variable(variable, f"one of {', '.join(choices)}")
    return default


def read_number(
    variable: str, default: float, *, minimum: float = 0, maximum: float = MAX_MILLISECONDS
) -> float:
    """Return the numeric value of `variable`, or `default` if it is unset or out of range."""
    try:
        value = float(read_variable(variable) or default)
    except ValueError:
        value = math.nan
    if minimum <= value <= maximum:
        return value
    warn_ignored_variable(variable, f"a number from {minimum} to {maximum}")
    return default


def split_pairs(variable: str) -> list[tuple[str, str] | None]:
    """Return the entries of the key=value,key=value list in `variable`, with None for a malformed entry."""
    entries = [entry.partition("=") for entry in read_variable(variable).split(",") if entry.strip()]
    return [
        (_decode_text(key), _decode_text(value)) if equals and key.strip() else None
        for key, equals, value in entries
    ]


def _decode_text(text: str) -> str:
    return _replace_surrogates(unquote(text.strip()))


def _replace_surrogates(text: str) -> str:
    """Return `text` with surrogates escaped. They represent non-UTF-8 bytes, which protobuf rejects."""
    return text.encode(errors="backslashreplace").decode()


def read_resource_attributes() -> dict[str, str]:
    entries = split_pairs("OTEL_RESOURCE_ATTRIBUTES")
    if all(entries):
        return dict(filter(None, entries))
    # The specification discards the whole value.
    warn_ignored_variable("OTEL_RESOURCE_ATTRIBUTES", "key=value,key=value, with %2C for a comma in a value")
    return {}


def is_sdk_disabled() -> bool:
    return read_choice("OTEL_SDK_DISABLED", ("true", "false"), "false") == "true"


def check_content_mode() -> None:
    """Warn if the GenAI content variable is invalid. `_settings` reads it, but cannot emit warnings."""
    read_choice("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", _CONTENT_MODES, "false")


def get_service_name(settings: Settings) -> str:
    """Return the configured service name, or the program name if none is configured."""
    name = settings.service_name or read_resource_attributes().get(SERVICE_NAME)
    if name:
        return _replace_surrogates(name)
    program = Path(sys.argv[0] if sys.argv else "")
    name = program.parent.name if program.stem == "__main__" else program.stem
    return name if name and not name.startswith("-") else "python"
