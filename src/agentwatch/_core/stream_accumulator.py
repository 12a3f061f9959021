"""Summarizes the items of a watched generator in bounded memory."""

from typing import Any

from xxhash import xxh3_128

from agentwatch._payloads import build_payload

_MAX_KEPT_BYTES = 64_000
_ITEM_OVERHEAD_BYTES = 64


class StreamAccumulator:
    def __init__(self) -> None:
        self._kept_items: list[Any] = []
        self._remaining_bytes = _MAX_KEPT_BYTES
        self._omitted_hash = xxh3_128()
        self._omitted_count = 0

    def add(self, item: Any) -> None:
        payload = build_payload(item, False)
        self._remaining_bytes -= payload.size + _ITEM_OVERHEAD_BYTES
        if self._remaining_bytes >= 0:
            self._kept_items.append(item)
        else:
            self._omitted_hash.update(payload.hash.encode())
            self._omitted_count += 1

    def get_result(self, return_value: Any) -> list[Any]:
        """Return the first items, a digest of the others, and `return_value` unless it is None."""
        result = list(self._kept_items)
        if self._omitted_count:
            result.append(f"… {self._omitted_count} more items, {self._omitted_hash.hexdigest()}")
        if return_value is not None:
            result.append(return_value)
        return result
