import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch._records import Blob, Event
from agentwatch._telemetry import assembly, backlog, receipts
from agentwatch._telemetry.assembly import SpanAssembler
from tests.support.traced_records import (
    NO_CONTENT,
    RUN,
    START_TIME,
    build_run_end,
    build_run_records,
    build_run_start,
    build_step_end,
    build_step_start,
)


def list_seqs(spans):
    return [span.seq for span in spans]


def list_backlog_spans(records, died_at=None, resend=False):
    return list(
        backlog.iter_backlog_spans(lambda: records, died_at=died_at, policy=NO_CONTENT, resend=resend)
    )


@pytest.mark.parametrize("fields", [{"sampled": False}, {"route": "provider"}])
def test_unsampled_and_provider_runs_produce_no_spans(fields):
    assert SpanAssembler(NO_CONTENT).assemble_spans(build_run_records(2, **fields)) == []


def test_implicit_run_has_no_run_span():
    assert list_seqs(SpanAssembler(NO_CONTENT).assemble_spans(build_run_records(1, lone=True))) == [1]


def test_step_can_start_after_run_end():
    assert list_seqs(
        SpanAssembler(NO_CONTENT).assemble_spans(
            [*build_run_records(0), build_step_start(), Blob(RUN, "k", 1), build_step_end()]
        )
    ) == [
        0,
        1,
    ]


def test_oldest_ended_run_is_evicted():
    assembler = SpanAssembler(NO_CONTENT)
    for index in range(assembly.MAX_ENDED_RUNS + 1):
        assembler.assemble_spans(build_run_records(0, str(index)))
    late_records = [
        build_record(run=run) for run in "01" for build_record in (build_step_start, build_step_end)
    ]
    assert [span.run.run for span in assembler.assemble_spans(late_records)] == ["1"]


def test_events_attach_to_step_or_run_and_cycle_events_are_dropped():
    retry = Event(RUN, START_TIME, "retry", 1)
    warning = Event(RUN, START_TIME, "warning", 1)
    cycles = [Event(RUN, START_TIME, "cycle")] * 500
    step, run = SpanAssembler(NO_CONTENT).assemble_spans(
        [build_run_start(), build_step_start(), retry, build_step_end(), warning, *cycles, build_run_end()]
    )
    assert [event.name for event in step.events] == ["agentwatch.retry"]
    assert [event.name for event in run.events] == ["agentwatch.warning"]


@given(st.sets(st.integers(0, 20)))
def test_backlog_contains_only_spans_without_receipt(delivered):
    records = list(build_run_records(20))
    records += receipts.build_receipts(
        span for span in SpanAssembler(NO_CONTENT).assemble_spans(records) if span.seq in delivered
    )
    assert sorted(list_seqs(list_backlog_spans(records))) == sorted(set(range(21)) - delivered)
    assert len(list_backlog_spans(records, resend=True)) == 21


def test_backlog_includes_open_spans_only_after_process_death():
    records = [build_run_start(), build_step_start(1), build_step_end(1), build_step_start(2)]
    assert list_seqs(list_backlog_spans(records)) == [1]
    statuses = {
        span.seq: span.attributes["agentwatch.status"]
        for span in list_backlog_spans(records, died_at=START_TIME)
    }
    assert statuses == {1: "ok", 2: "died", 0: "died"}


def test_backlog_excludes_spans_sent_by_provider():
    records = [build_run_start(route="provider"), build_step_start(1), build_step_end(1), build_step_start(2)]
    assert list_seqs(list_backlog_spans(records, died_at=START_TIME)) == [2, 0]
    assert list_seqs(list_backlog_spans(records, died_at=START_TIME, resend=True)) == [1, 2, 0]
