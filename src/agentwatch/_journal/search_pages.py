"""Builds the text search table: one page for each run and segment, with one preview or error per line.

A search scans the pages, which is fast enough for a full store, and pages are much cheaper to build than a
full-text index. The table is populated lazily by the first search, so it adds no cost to other commands.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from agentwatch._formatting import format_error
from agentwatch._journal.codec import RecordReader
from agentwatch._records import Event, Record, RunEnd, RunStart, StepEnd, StepStart

SCHEMA = """
CREATE TABLE IF NOT EXISTS texts (segment INTEGER, run TEXT, time INTEGER, ranges, folded);
CREATE INDEX IF NOT EXISTS texts_by_segment ON texts (segment);
CREATE INDEX IF NOT EXISTS texts_by_time ON texts (time, run);
"""

_ByteRange = tuple[int, int]  # start and end offsets of a record in its segment
_decode_ranges = msgspec.msgpack.Decoder(list[_ByteRange]).decode


class Page(NamedTuple):
    run: str
    time: int
    ranges: bytes  # for each line, last first: the byte range of the newest record with that text
    folded: bytes


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def has_all_words(text: str, words: Sequence[str]) -> bool:
    folded = normalize_text(text)
    return all(word in folded for word in words)


def build_pages(lines: RecordReader, offset: int) -> Iterator[Page]:
    """Yield a page for each run in `lines`. Pages are scanned backward, so errors are placed last."""
    errors: dict[str, list[tuple[str, _ByteRange]]] = defaultdict(list)
    others: dict[str, list[tuple[str, _ByteRange]]] = defaultdict(list)
    times: dict[str, int] = {}
    for record in lines:
        for field, text in extract_texts(record):
            if text:
                byte_range = offset + lines.start, offset + lines.end
                (errors if field == "error" else others)[record.run].append((text, byte_range))
                times[record.run] = record.time  # type: ignore[union-attr]  # a blob has no text
    for run, time in times.items():
        ranges: dict[str, _ByteRange] = {}
        for text, byte_range in reversed(others[run] + errors[run]):
            ranges.setdefault(text, byte_range)
        folded = normalize_text("".join(["\n" + text.replace("\n", " ") for text in reversed(ranges)]))
        yield Page(run, time, msgspec.msgpack.encode(list(ranges.values())), folded.encode())


def find_matching_ranges(words: Sequence[bytes], folded: bytes, ranges: bytes) -> Iterator[_ByteRange]:
    """Yield the byte range of each record whose line in `folded` contains all `words`, last first."""
    decoded: list[_ByteRange] = []
    end = counted_offset = len(folded)
    line_index = 0
    while True:
        # Each word skips to the previous line that contains it, so the rarest word bounds the cost.
        previous_end = end
        for word in words:
            if (match_offset := folded.rfind(word, 0, end)) < 0:
                return
            if (line_end := folded.find(b"\n", match_offset, end)) >= 0:
                end = line_end
        if end == previous_end:
            line_index = line_index + folded.count(b"\n", end, counted_offset)
            counted_offset = end
            decoded = decoded or _decode_ranges(ranges)
            yield decoded[line_index]
            end = folded.rindex(b"\n", 0, end)


def extract_texts(record: Record) -> Sequence[tuple[str, str]]:
    """Return the (field, text) pairs of `record`. Fields: input, output, error, halt, or an event kind."""
    if type(record) is StepStart or type(record) is RunStart:
        return [("input", record.input)]
    if type(record) is StepEnd or type(record) is RunEnd:
        texts = [("output", record.output)]
        if type(record) is RunEnd and record.halt:
            texts.append(("halt", record.halt.message))
        return [("error", format_error(record.error)), *texts] if record.error else texts
    if type(record) is Event:
        return [(record.kind, record.content), (record.kind, str(record.details.get("message", "")))]
    return []
