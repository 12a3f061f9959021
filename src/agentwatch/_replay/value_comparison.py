"""Compares serialized values and formats their differences. A masked secret equals any value."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from agentwatch._payloads import MASK
from agentwatch._serialization.serializer import TAG, build_placeholder

_MISSING = object()
_WHITESPACE = re.compile(r"\s")
_MAX_SHOWN_DIFFERENCES = 3
_CONTEXT_LENGTH = 40
_MAX_VALUE_LENGTH = 160


class IgnoreRules(NamedTuple):
    fields: Collection[str] = ()
    patterns: Collection[re.Pattern[str]] = ()


class Difference(NamedTuple):
    path: str
    first: Any
    second: Any


def find_differences(
    first: Any, second: Any, ignore_rules: IgnoreRules, path: str = ""
) -> Iterator[Difference]:
    """Yield each difference between `first` and `second` that `ignore_rules` does not exclude."""
    if first is second or (type(first) is str and first == second):
        return
    if _is_placeholder_for(first, second) or _is_placeholder_for(second, first):
        return
    first = _normalize_node(first)
    second = _normalize_node(second)
    if type(first) is dict and type(second) is dict and first.get(TAG) == second.get(TAG):
        for key in first | second:
            if key not in ignore_rules.fields:
                child_path = path if key in ("fields", "items", "pairs") and TAG in first else f"{path}.{key}"
                yield from find_differences(
                    first.get(key, _MISSING), second.get(key, _MISSING), ignore_rules, child_path
                )
    elif type(first) is list and type(second) is list:
        for index in range(max(len(first), len(second))):
            first_item, second_item = (
                items[index] if index < len(items) else _MISSING for items in (first, second)
            )
            if first_item is not second_item:
                yield from find_differences(first_item, second_item, ignore_rules, f"{path}[{index}]")
    elif type(first) is str and type(second) is str:
        for pattern in ignore_rules.patterns:
            first = pattern.sub("…", first)
            second = pattern.sub("…", second)
        if not (first == second or _is_masked_match(first, second) or _is_masked_match(second, first)):
            yield Difference(path, first, second)
    elif (type(first) is not type(second) or first != second) and not (
        MASK in (first, second) and _MISSING not in (first, second)
    ):
        yield Difference(path, first, second)


def _is_placeholder_for(placeholder: Any, node: Any) -> bool:
    """Return whether `placeholder` was recorded by a release that could not serialize the type of `node`."""
    return type(node) is dict and TAG in node and placeholder == build_placeholder(node[TAG])


def _normalize_node(node: Any) -> Any:
    """Return `node` without the data that a payload hash ignores, such as sequence types and module names."""
    if type(node) is not dict or TAG not in node:
        return node
    if node[TAG] in ("tuple", "deque"):
        return node.get("items")
    if node[TAG] in ("OrderedDict", "Counter", "defaultdict", "frozendict"):
        return node.get("fields")
    normalized = {
        key: item
        for key, item in node.items()
        if key not in ("unset", "private", "bases", "cause", "context")
    }
    return normalized | {"type": str(node["type"]).rpartition(":")[2]} if "type" in node else normalized


def _is_masked_match(masked: str, text: str) -> bool:
    """Return whether `text` equals `masked` apart from its secrets.

    A mask inside a string matches no whitespace, so that an adjacent change is still detected.
    """
    if masked == MASK or MASK not in masked:
        return masked == MASK
    head, *middle, tail = masked.split(MASK)
    if not text.startswith(head) or not text.endswith(tail):
        return False
    start = len(head)
    stop = len(text) - len(tail)
    for literal in middle:
        index = text.find(literal, start, stop)
        if index < 0 or _WHITESPACE.search(text, start, index):
            return False
        start = index + len(literal)
    return start <= stop and not _WHITESPACE.search(text, start, stop)


def _count_common_prefix(first: str, second: str) -> int:
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def format_differences(differences: Iterator[Difference], labels: tuple[str, str]) -> list[str]:
    """Return the lines for the first few `differences`, with `labels` naming the two values."""
    lines: list[str] = []
    width = max(map(len, labels)) + 1
    for path, first, second in islice(differences, _MAX_SHOWN_DIFFERENCES):
        start = _count_common_prefix(first, second) if type(first) is type(second) is str else 0
        lines += [f"  {path.removeprefix('.')}"] if path else []
        lines += [
            f"    {label + ':':{width}} {format_value(value, start)}"
            for label, value in zip(labels, (first, second), strict=True)
        ]
    if next(differences, None) is not None:
        lines.append("  and more")
    return lines


def format_value(value: Any, difference_index: int = 0) -> str:
    """Return `value` as truncated text. A string is shown from shortly before `difference_index`."""
    if value is _MISSING:
        return "(not there)"
    if type(value) is str:
        start = max(difference_index - _CONTEXT_LENGTH, 0)
        return (
            "…" * bool(start)
            + repr(value[start : start + _MAX_VALUE_LENGTH])
            + "…" * (len(value) > start + _MAX_VALUE_LENGTH)
        )
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[:_MAX_VALUE_LENGTH] + "…"


def build_difference_json(difference: Difference) -> dict[str, Any]:
    """Return `difference` as a JSON object. The key of a missing value is omitted."""
    values = {name: value for name, value in zip("ab", difference[1:], strict=True) if value is not _MISSING}
    return {"path": difference.path.removeprefix("."), **values}
