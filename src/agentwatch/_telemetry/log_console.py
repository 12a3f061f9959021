"""Writes log events to stderr as human-readable lines.

It uses no rendering library, because the first warning can be a halt, which must not wait for an import.
"""

import contextlib
import sys
from datetime import datetime
from typing import Any

from agentwatch._util.terminal_escaping import escape_terminal_text

_PREVIEW_LENGTH = 100
PREVIEW_FIELDS = ("input", "output", "content")
_OMITTED_FIELDS = ("input_hash", "output_hash", "sender", "recipient")


def write_event(level: str, event: str, time_ns: int, fields: dict[str, Any]) -> None:
    """Write one line with the time, the position in the run, the `event` name and the remaining `fields`."""
    fields = dict(fields)
    parts = [
        datetime.fromtimestamp(time_ns / 1e9).time().isoformat("milliseconds"),
        "agentwatch",
        f"{level:7}",
    ]
    if "run_id" in fields:
        parts.append(fields.pop("run_id")[:8])
    if "message" in fields:  # the message makes the other fields redundant
        event = fields.get("kind", event) if event == "warning" else event
        event += " (not enforced)" if fields.get("enforced") is False else ""
        parts += f"{event}:", str(fields["message"])
        if "error" in fields:
            parts.append(f"({fields['error']})")
    else:
        parts.append(f"c{fields.pop('cycle'):<3}" if "cycle" in fields else "    ")
        parts.append(f"#{fields.pop('seq'):<3}" if "seq" in fields else "    ")
        parts.append(f"{event} {fields.pop('name')}" if "name" in fields else event)
        parts += (_format_field(key, value) for key, value in fields.items() if key not in _OMITTED_FIELDS)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed or None
        sys.stderr.write(escape_terminal_text(" ".join(parts)) + "\n")


def _format_field(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"{key}=({' '.join(_format_field(name, item) for name, item in value.items())})"
    if key == "duration":
        return f"in {value:.2f} s" if value >= 1 else f"in {value * 1000:.1f} ms"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if key in PREVIEW_FIELDS and len(text) > _PREVIEW_LENGTH:
        text = text[:_PREVIEW_LENGTH] + "..."
    return f"{key}={text}"
