import time
from datetime import date, datetime, timedelta

import pytest

from agentwatch import configure, history, watch_loop, watch_tool
from agentwatch.history._periods import Period


def test_history_reads_configured_store(tmp_path):
    configure(store=tmp_path / "elsewhere")
    with watch_loop("agent") as run:
        watch_tool(str.upper)("text")
        assert [summary.id for summary in history.top()] == [run.id]
    assert history.top() == []
    assert [(summary.id, summary.status) for summary in history.runs()] == [(run.id, "finished")]
    assert history.load(run.id[:6], store=str(tmp_path / "elsewhere")).steps[0].end.output == "TEXT"
    with pytest.raises(history.RunNotFound):
        history.load(store=tmp_path)


@pytest.mark.parametrize(
    "call",
    [lambda: history.runs(limit=-1), lambda: history.search(3), lambda: history.cost(since=7), history.load],
)
def test_invalid_arguments_are_rejected(call):
    with pytest.raises((ValueError, TypeError, history.RunNotFound), match=r"must be|No runs"):
        call()


def test_period_parses_supported_time_formats():
    def parse_start_seconds(value):
        return Period.from_bounds(value).start / 1e9

    for age in ("90m", "1.5h", " 90 Minutes ago", "90min", timedelta(minutes=90)):
        assert parse_start_seconds(age) == pytest.approx(time.time() - 5400, abs=60)
    assert (
        parse_start_seconds("2027-01-31")
        == parse_start_seconds(date(2027, 1, 31))
        == datetime(2027, 1, 31).timestamp()
    )
    assert parse_start_seconds("2027-01-31t14:00z") == 1801404000
    assert 23 * 3600 <= parse_start_seconds("today") - parse_start_seconds("yesterday") <= 25 * 3600
    assert parse_start_seconds("99999w") == 0
