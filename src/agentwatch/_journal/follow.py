"""Streams the records of a run while another process writes them."""

import time
from collections.abc import Iterator

from agentwatch._journal import layout, locks
from agentwatch._journal.codec import RecordReader
from agentwatch._journal.run_tree import RepeatDetector
from agentwatch._journal.store import Store
from agentwatch._records import Record, RunEnd, RunStart

_POLL_INTERVAL_SECONDS = 0.15


def follow_run(store: Store, run: str) -> Iterator[Record | None]:
    """Yield every record of `run` until it ends or its process dies. Yield None after each poll."""
    query = (
        "SELECT writer, min(segments.name) FROM runs JOIN parts USING (run) JOIN segments ON id = segment"
        " WHERE run = ? AND instr(segments.name, writer)"
    )
    [(writer, current_segment)] = store.query_index(lambda index: index.fetch_rows(query, run))
    offset = 0
    run_ids = {run}
    repeats = RepeatDetector()
    while writer:
        alive = locks.is_alive(store.directory, writer)
        for name in layout.list_segment_names(store.directory, writer):
            if name < current_segment:
                continue
            if name > current_segment:
                current_segment = name
                offset = 0
            lines = RecordReader(layout.read_segment(store.directory, name, offset))
            for record in lines:
                if type(record) is RunStart and record.parent_run in run_ids:
                    run_ids.add(record.run)
                if record.run in run_ids and not repeats.is_repeat(record):
                    yield record
                    if type(record) is RunEnd and record.run == run:
                        return
            offset += lines.end
        yield None
        if not alive:
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
