"""The index's filter for payload hashes: for each segment, 4 bytes for each stored and exported hash in it.

The first search for a hash fills the table. A search then decodes only the segments whose filter matches.
"""

from collections.abc import Iterable, Sequence
from zlib import crc32

from agentwatch._hash_keys import HashKey
from agentwatch._payloads import PARTIAL_HASH_PREFIX
from agentwatch._records import Event, Record, RunEnd, RunStart, StepEnd, StepStart

SCHEMA = "CREATE TABLE IF NOT EXISTS hashes (segment INTEGER PRIMARY KEY, done, key_ids, filter);"
MIN_PREFIX_LENGTH = 8


def get_hash(record: Record) -> tuple[str, str, str]:
    """Return the field name, the stored hash and the preview of `record`. The hash may be empty."""
    if type(record) is StepStart or type(record) is RunStart:
        return "input_hash", record.input_hash, record.input
    if type(record) is StepEnd or type(record) is RunEnd:
        return "output_hash", record.output_hash, record.output
    if type(record) is Event:
        return "state_hash", str(record.details.get("state_hash", "")), record.content
    return "", "", ""


def list_forms(stored_hash: str, keys: Sequence[HashKey]) -> list[str]:
    """Return the hex digits of `stored_hash`, and of its exported form under each of `keys`."""
    return [
        form.removeprefix(PARTIAL_HASH_PREFIX)
        for form in (stored_hash, *[key.rehash(stored_hash) for key in keys])
    ]


def encode_prefix(digits: str) -> bytes:
    return crc32(digits[:MIN_PREFIX_LENGTH].encode()).to_bytes(4)


def build_filter(records: Iterable[Record], keys: Sequence[HashKey]) -> bytes:
    stored_hashes = {get_hash(record)[1] for record in records}
    return b"".join(
        [encode_prefix(form) for stored_hash in stored_hashes for form in list_forms(stored_hash, keys)]
    )
