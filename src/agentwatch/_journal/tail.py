"""Reads the records that this process has appended, for the exporter."""

import os
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from agentwatch._journal.codec import RecordReader
from agentwatch._records import Record
from agentwatch.errors import ErrorReporter

_MAX_BUFFERED_BYTES = 8_000_000
_MAX_OPEN_FILES = 8  # an open file stays readable after it is evicted or deleted


class Position(NamedTuple):
    """A byte offset in one writer's segments. The default value precedes the first segment."""

    segment: str = ""
    inode: int = 0
    offset: int = 0


@dataclass(slots=True)
class _SegmentCursor:
    """A read cursor in one segment."""

    path: Path
    inode: int
    offset: int
    fd: int | None = None
    is_sealed: bool = False

    def open(self) -> int:
        if self.fd is None:
            fd = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            if os.fstat(fd).st_ino != self.inode:
                os.close(fd)
                raise FileNotFoundError(f"{self.path} was compacted")
            self.fd = fd
        return self.fd

    def read_lines(self, size: int) -> bytes:
        """Return about `size` bytes of complete lines, and at least one line if there is one."""
        fd = self.open()
        while True:
            os.lseek(fd, self.offset, os.SEEK_SET)
            data = os.read(fd, size)
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r") + 1)
            if end or len(data) < size:
                self.offset += end
                return data[:end]
            size *= 4

    def close(self) -> None:
        fd = self.fd
        self.fd = None
        if fd is not None:
            os.close(fd)


class Tail:
    """Reads a writer's records in order. The backlog stays on disk, so memory use is constant."""

    def __init__(self, writer_lock: AbstractContextManager[object], report_error: ErrorReporter) -> None:
        self.position = Position()  # just after the last stored record that was read
        self._writer_lock = writer_lock
        self._report_error = report_error
        self._queue: deque[_SegmentCursor | bytes] = deque()
        self._bytes_buffered = 0  # two counters, so that the writer and the reader each change only one
        self._bytes_consumed = 0

    def read(self, max_bytes: int = 1_000_000) -> list[Record]:
        """Return about `max_bytes` of unread records, or an empty list. This method is not thread-safe."""
        records: list[Record] = []
        while self._queue and max_bytes > 0:
            source = self._queue[0]
            if isinstance(source, bytes):
                data = source
                self._bytes_consumed += len(data)
                self._queue.popleft()
            else:
                with self._writer_lock:
                    is_complete = source.is_sealed or len(self._queue) > 1
                try:
                    data = source.read_lines(max_bytes)
                except OSError as error:
                    message = "The export fell so far behind that records left the store before being sent."
                    self._report_error("export_lost", f"{message} Raise store_limit_mb.", error)
                    data = b""
                    is_complete = True
                    if len(self._queue) > 1 and isinstance(next_cursor := self._queue[1], _SegmentCursor):
                        next_cursor.offset = 0  # its header has the start records that were lost
                if data:
                    self.position = Position(source.path.name, source.inode, source.offset)
                else:
                    if not is_complete:
                        break
                    self._queue.popleft()
                    source.close()
            records.extend(RecordReader(data))
            max_bytes -= len(data)
        return records

    def follow_segment(self, path: Path, inode: int, offset: int) -> None:
        """Queue the segment at `path`, to be read from `offset`. The writer calls this."""
        cursor = _SegmentCursor(path, inode, offset)
        if len(self._queue) < _MAX_OPEN_FILES:
            cursor.open()
        self._queue.append(cursor)

    def seal_segment(self) -> None:
        """Mark the last queued segment as complete. The writer calls this."""
        if self._queue and isinstance(last := self._queue[-1], _SegmentCursor):
            last.is_sealed = True

    def buffer_line(self, line: bytes) -> None:
        """Buffer `line`, which could not be stored, in memory. The writer calls this."""
        if self._bytes_buffered - self._bytes_consumed + len(line) > _MAX_BUFFERED_BYTES:
            message = "The store cannot be written and the export is behind, so records are being dropped."
            self._report_error("export_lost", message)
        else:
            self._bytes_buffered += len(line)
            self._queue.append(line)

    def close(self) -> None:
        while self._queue:
            if isinstance(cursor := self._queue.popleft(), _SegmentCursor):
                cursor.close()
