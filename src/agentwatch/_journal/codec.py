"""Encodes records as JSON lines, and decodes them."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from agentwatch._records import Record

_MAX_DEPTH = 100
_RECORD_START = re.compile(rb'(?=\{"is":"(?:run|run_end|step|step_end|event|blob)","run":")')
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def _encode_unsupported_value(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else int(value)
    return f"<{type(value).__name__}>"  # its repr is not masked


def _sanitize_value(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return a copy of `value` without lone surrogates, non-string keys or reference cycles."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if id(value) in ancestor_ids or len(ancestor_ids) > _MAX_DEPTH:
        return "…"
    ancestor_ids += (id(value),)
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return type(value)(**{name: _sanitize_value(item, ancestor_ids) for name, item in fields.items()})
    if isinstance(value, dict):
        return {_sanitize_value(str(key)): _sanitize_value(item, ancestor_ids) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_sanitize_value(item, ancestor_ids) for item in value]
    return value


_encode_json = msgspec.json.Encoder(enc_hook=_encode_unsupported_value).encode
_decode_record = msgspec.json.Decoder(Record).decode


def encode_record(record: msgspec.Struct) -> bytes:
    try:
        return _encode_json(record) + b"\n"
    except TypeError, ValueError, RecursionError:
        return _encode_json(_sanitize_value(record)) + b"\n"


class RecordReader:
    """Iterates over the records in `data`, a part of a segment, and skips the damaged ones."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.start = 0  # offset of the line last read
        self.end = 0  # offset of the first unread byte, or of a partly written record
        self.damaged_count = 0

    def __iter__(self) -> Iterator[Record]:
        for line in self._data.splitlines(keepends=True):
            self.start = self.end
            try:
                record = _decode_record(line)
            except _DECODE_ERRORS:
                if line.endswith((b"\n", b"\r")):
                    self.end += len(line)
                    yield from self._recover_records(line)
            else:
                self.end += len(line)
                yield record

    def _recover_records(self, line: bytes) -> Iterator[Record]:
        """Yield the intact records in `line`. A damaged line terminator joins two records in one line."""
        for fragment in _RECORD_START.split(line.removeprefix(b"\xef\xbb\xbf")):
            if fragment.strip():
                try:
                    yield _decode_record(fragment)
                except _DECODE_ERRORS:
                    self.damaged_count += 1
