"""Finds the runs in other processes and threads that are related to a run."""

import json
from contextlib import suppress

from agentwatch._journal.aggregates import LIVE_STATUSES, RunSummary
from agentwatch._journal.index import Index
from agentwatch._journal.store import RunNotFound, Store
from agentwatch._stored_runs import StoredRun

_MAX_RUNS = 100
_MAX_STEPS = 500_000

_LINKED_RUNS_QUERY = """
    WITH own AS (SELECT run, trace FROM runs WHERE root = ?1)
    SELECT root FROM runs WHERE run IN (
        SELECT run FROM runs WHERE trace IN (SELECT trace FROM own WHERE trace != '')
        UNION SELECT sender FROM links WHERE run IN (SELECT run FROM own)
        UNION SELECT run FROM links WHERE sender IN (SELECT run FROM own)
    ) GROUP BY root ORDER BY max(listed) DESC, max(time) DESC LIMIT ?2
"""
_AWAITED_RUNS_QUERY = """
    SELECT root FROM runs
    WHERE time <= ?2 AND (run IN (SELECT run FROM blocked) OR name IN (SELECT value FROM json_each(?1)))
    GROUP BY root ORDER BY max(status IS NULL) DESC, max(time) DESC LIMIT ?3
"""


def find_related_runs(store: Store, run: str) -> list[StoredRun]:
    """Return the root runs that share a trace, messages or waits with `run`, in breadth-first order."""
    summaries = [store.get_summary(store.get_summary(run).start.root)]
    seen = {summaries[0].id}
    step_count = 0
    for summary in summaries:
        for root, must_overlap in _find_adjacent_runs(store, summary):
            if root not in seen and len(summaries) <= _MAX_RUNS:
                with suppress(RunNotFound):
                    other = store.get_summary(root)
                    if not must_overlap or _get_last_alive_time(other) >= summary.start.time:
                        seen.add(root)
                        if step_count + other.step_count <= _MAX_STEPS:
                            step_count += other.step_count
                            summaries.append(other)
    loaded = []
    for summary in summaries[1:]:
        with suppress(RunNotFound):
            loaded.append(store.load_run(summary.id))
    return loaded


def _find_adjacent_runs(store: Store, run: RunSummary) -> list[tuple[str, bool]]:
    def query_roots(index: Index) -> list[tuple[str, bool]]:
        roots = [(root, False) for (root,) in index.fetch_rows(_LINKED_RUNS_QUERY, run.id, _MAX_RUNS)]
        if run.blocked or run.cut_off:
            names = json.dumps([name for event in run.blocked for name in event.details.get("for") or ()])
            roots += [
                (root, True)
                for (root,) in index.fetch_rows(
                    _AWAITED_RUNS_QUERY, names, _get_last_alive_time(run), _MAX_RUNS
                )
            ]
        return roots

    return store.query_index(query_roots)


def _get_last_alive_time(run: RunSummary) -> int:
    """Return the latest time at which `run` may have been alive. It is unbounded if the run died blocked."""
    return 2**63 - 1 if run.status in LIVE_STATUSES or (run.blocked and not run.end) else run.last_time
