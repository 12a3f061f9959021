"""Builds records with trace and span IDs, for tests of spans, metrics and logs."""

from agentwatch._hash_keys import derive_key
from agentwatch._records import RunEnd, RunStart, StepEnd, StepStart
from agentwatch._telemetry.export_policy import ExportPolicy

RUN = "a1" * 8
TRACE = "0123456789abcdef" * 2
RUN_SPAN = 2**64 - 1
SECOND = 10**9
START_TIME = 1_700_000_000 * SECOND
SHARED_KEY = "5f1c0b7e9a3d4c62-shared-by-a-fleet"
KEY = derive_key(SHARED_KEY)
NO_CONTENT = ExportPolicy(KEY, include_content=False)
WITH_CONTENT = ExportPolicy(KEY, include_content=True)


def build_run_start(run=RUN, **fields):
    fields = {"name": "agent", "root": run, "trace": TRACE, "span": RUN_SPAN, "service": "shop"} | fields
    return RunStart(run, START_TIME, **fields)


def build_run_end(status="finished", run=RUN, **fields):
    return RunEnd(run, START_TIME + 9 * SECOND, status, **fields)


def build_step_start(seq=1, run=RUN, **fields):
    defaults = {"kind": "tool", "name": "search", "cycle": 1, "input_hash": "in"}
    return StepStart(
        run, START_TIME + SECOND, seq, **defaults | {"span": seq, "parent_span": RUN_SPAN} | fields
    )


def build_step_end(seq=1, status="ok", run=RUN, **fields):
    return StepEnd(run, START_TIME + 3 * SECOND, seq, status, **fields)


def build_run_records(step_count, run=RUN, **fields):
    yield build_run_start(run, **fields)
    for seq in range(1, step_count + 1):
        yield build_step_start(seq, run)
        yield build_step_end(seq, run=run)
    yield build_run_end(run=run)
