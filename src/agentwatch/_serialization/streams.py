"""Packs the similar items of a stream into columns, and masks the secrets that span items."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate, groupby
from operator import getitem
from typing import Any

import msgspec

from agentwatch._serialization.deduplication import MAX_EXPANDED_BYTES, ExpansionError
from agentwatch._serialization.redaction import Masker
from agentwatch._serialization.serializer import TAG

_Path = tuple[str | int, ...]
_MIN_SERIES_LENGTH = 3


def pack_items(items: list[Any], masker: Masker) -> list[Any]:
    """Return the masked and packed form of the serialized `items`, which it mutates."""
    roots = [[item] for item in items]  # gives a plain string item a path too
    string_locations: dict[_Path, list[tuple[Any, Any]]] = defaultdict(list)
    for root in roots:
        for path, container in _iterate_leaves(root):
            if type(container[path[-1]]) is str:
                string_locations[path].append((container, path[-1]))
    for path, locations in string_locations.items():
        chunks = [container[key] for container, key in locations]
        if len(set(chunks)) > 1 and path[-1] not in (TAG, "type", "base64"):
            for (container, key), chunk in zip(locations, masker.mask_chunks(chunks), strict=True):
                container[key] = chunk
    packed: list[Any] = []
    rows = [
        (root, {path: container[path[-1]] for path, container in _iterate_leaves(root)})
        for root in map(masker.mask_value, roots)
    ]
    for paths, group in groupby(rows, lambda row: list(row[1])):
        similar_rows = list(group)
        if len(similar_rows) < _MIN_SERIES_LENGTH:
            packed += [root[0] for root, _ in similar_rows]
            continue
        columns = [(path, [leaves[path] for _, leaves in similar_rows]) for path in paths]
        varying = [
            _encode_column(path, values)
            for path, values in columns
            if any(value != values[0] or type(value) is not type(values[0]) for value in values)
        ]
        if varying:
            packed.append({TAG: "series", "first": similar_rows[0][0][0], "varying": varying})
        else:
            packed += [root[0] for root, _ in similar_rows]
    return packed


def unpack_items(packed: list[Any]) -> Iterator[Any]:
    """Yield the items in `packed`. Raise ExpansionError if they exceed `MAX_EXPANDED_BYTES`."""
    remaining_bytes = MAX_EXPANDED_BYTES
    for entry in packed:
        if type(entry) is not dict or entry.get(TAG) != "series":
            yield entry
            continue
        first = msgspec.json.encode([entry["first"]])
        rows = list(zip(*map(_decode_column, entry["varying"]), strict=True))
        remaining_bytes = remaining_bytes - len(first) * len(rows)
        if remaining_bytes < 0:
            raise ExpansionError(f"a stream would take over {MAX_EXPANDED_BYTES // 2**20} MB")
        for row in rows:
            root = msgspec.json.decode(first)
            for column, value in zip(entry["varying"], row, strict=True):
                *path, last = column["at"]
                reduce(getitem, path, root)[last] = value
            yield root[0]


def _encode_column(path: _Path, values: list[Any]) -> dict[str, Any]:
    """Return the column for `values`.

    Strings are concatenated, so that they are readable and match the same text in the next prompt.
    """
    if path[-1] == "base64" or any(type(value) is not str for value in values):
        return {"at": list(path), "values": values}
    return {
        "at": list(path),
        "text": "".join(values),
        "lengths": " ".join(str(len(value)) for value in values),
    }


def _decode_column(column: dict[str, Any]) -> list[Any]:
    if "values" in column:
        return list(column["values"])
    # The last chunk extends to the end, so that a user can edit the text.
    offsets = list(accumulate(map(int, column["lengths"].split()[:-1])))
    return [column["text"][start:stop] for start, stop in zip([0, *offsets], [*offsets, None], strict=True)]


def _iterate_leaves(node: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yield the path and the container of each scalar and each empty container in `node`."""
    for key, item in node.items() if type(node) is dict else enumerate(node):
        if item and (type(item) is dict or type(item) is list):
            yield from _iterate_leaves(item, (*path, key))
        else:
            yield (*path, key), node
