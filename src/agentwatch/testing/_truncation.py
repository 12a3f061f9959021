"""Truncates the text in a result and preserves its structure, to simulate a faulty model or tool."""

import copy
from random import Random
from typing import Any

from agentwatch._serialization.serializer import get_mro_names
from agentwatch._util.record_fields import get_declared_fields

_REPLACEMENT_CHARACTER = "\ufffd"
_TEXT_FIELDS = frozenset({"content", "text", "arguments", "partial_json", "delta", "stdout"})
_MAX_DEPTH = 20


def truncate_text(value: Any, random: Random, *, text_only: bool = False) -> Any:
    """Return a copy of `value` with its text truncated.

    If `value` has text fields, such as "content", only those fields are truncated. Otherwise other strings
    are truncated, unless `text_only` is true.
    """
    for includes_all_strings in (False,) if text_only else (False, True):
        truncated = _truncate_node(value, random, includes_all_strings, 0)
        if truncated is not value:
            return truncated
    return value if text_only else _REPLACEMENT_CHARACTER


def _truncate_node(value: Any, random: Random, is_text: bool, depth: int) -> Any:
    """Return a truncated copy of `value`, or `value` itself if it contains no text."""
    if isinstance(value, str | bytes) and is_text and value:
        prefix = value[: random.randrange(len(value))]
        return prefix + (_REPLACEMENT_CHARACTER if isinstance(prefix, str) else b"\xff")  # type: ignore[operator]
    if depth > _MAX_DEPTH:
        return value
    if type(value) in (list, tuple):
        items = [_truncate_node(item, random, is_text, depth + 1) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if type(value) is dict:
        fields = value
    elif "pydantic.BaseModel" in get_mro_names(type(value)):
        fields = vars(value)
    else:
        fields = {name: getattr(value, name, None) for name in get_declared_fields(type(value)) or ()}
    has_text = not _TEXT_FIELDS.isdisjoint(fields)
    changed_fields = {}
    for name, old in fields.items():
        is_text_field = name in _TEXT_FIELDS or (
            is_text and not has_text and name not in ("type", "id", "name")
        )
        new = _truncate_node(old, random, is_text_field, depth + 1)
        if new is not old:
            changed_fields[name] = new
    if not changed_fields or type(value) is dict:
        return value | changed_fields if changed_fields else value
    truncated = copy.copy(value)
    for name, new in changed_fields.items():
        object.__setattr__(truncated, name, new)
    return truncated
