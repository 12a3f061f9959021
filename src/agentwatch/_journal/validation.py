"""Locates a record with invalid `details`, after a command has failed.

Readers do not apply this schema, so an error in the schema cannot cause a record to be skipped.
"""

from pathlib import Path
from typing import Any, TypedDict

import msgspec

from agentwatch._journal import layout
from agentwatch._journal.codec import RecordReader
from agentwatch._records import Event, RunEnd

_FIELDS_BY_TYPE: dict[Any, str] = {
    str: "agent behind failure kind message model name on pattern reason recipient sender summary unit",
    int: "branch capacity cycle depth llm_step number period",
    float: "idle limit seconds timeout used wait waited",
    list[str]: "agents for tools",
    list[int]: "steps",
    list[tuple[int, int]]: "ranges",
    list[tuple[str, int, str]]: "stack",
    list[dict[str, Any]]: "waits",
    dict[str, Any] | None: "refused",
}
_FIELD_TYPES = {name: kind for kind, names in _FIELDS_BY_TYPE.items() for name in names.split()}
_Details = TypedDict("_Details", _FIELD_TYPES, total=False)  # type: ignore[misc]
_REQUIRED_FIELDS = {"blocked": ("on", "name", "for"), "exported": ("ranges",), "stalled": ("idle",)}


def describe_invalid_details(store: Path) -> str | None:
    """Return a message with the location of the first record in `store` with invalid `details`, or None."""
    for segment in layout.list_segments(store):
        data = layout.read_segment(store, segment.name)
        for record in (lines := RecordReader(data)):
            owner = record.halt if isinstance(record, RunEnd) else record
            required = _REQUIRED_FIELDS.get(record.kind, ()) if isinstance(record, Event) else ()
            if problem := _find_problem(getattr(owner, "details", None) or {}, required):
                line_number = len(data[: lines.start].splitlines()) + 1
                return (
                    f"Line {line_number} of {store / layout.JOURNAL / segment.name} has invalid `details`: "
                    f"{problem}. Correct or delete that line."
                )
    return None


def _find_problem(details: dict[str, Any], required: tuple[str, ...]) -> str | None:
    try:
        msgspec.convert(details, _Details)
    except msgspec.ValidationError as error:
        return str(error)
    return next((f"`{name}` is missing" for name in required if name not in details), None)
