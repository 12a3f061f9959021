import time
from datetime import date, timedelta

import pytest

from agentwatch import history
from agentwatch._records import Usage
from tests.support.journals import DAY, Journal, run_command_in_process


@pytest.fixture
def run_ids(store):
    journal = Journal(store)
    old = journal.start_run("planner", at=time.time_ns() - 10 * DAY)
    old.add_llm_call("large", usd=4, input_tokens=1000, output_tokens=100)
    old.end_run(usage=Usage(usd=4, calls=1))
    run = journal.start_run("planner")
    run.add_llm_call("large", usd=2, input_tokens=3000, output_tokens=100, cache_read_tokens=2000)
    child = journal.start_run("helper", parent=run)
    child.add_llm_call("small", usd=3, estimated_calls=1)
    child.add_llm_call("local", unpriced_calls=1)
    child.end_run(usage=Usage(usd=3, calls=2))
    run.end_run(usage=Usage(usd=5, calls=3))
    return old.id, run.id, child.id


def test_every_grouping_counts_each_call_once(run_ids):
    old, run, child = run_ids

    def group_costs(grouping, **options):
        return [(group.key, group.cost_usd) for group in history.cost(grouping, **options).groups]

    assert group_costs("agent") == [("planner", 6), ("helper", 3)]
    assert group_costs("model") == [("large", 6), ("small", 3), ("local", None)]
    assert group_costs("run") == [(run, 5), (old, 4)]
    assert [usd for _, usd in group_costs("day")] == [4, 5]
    assert date.today() - date.fromisoformat(group_costs("day")[1][0]) <= timedelta(days=1)
    assert group_costs("agent", run=child) == [("helper", 3)]
    assert group_costs("run", since="7d") == [(run, 5)]
    assert group_costs("run", until=timedelta(days=7)) == [(old, 4)]


def test_json_includes_ratios_and_previous_period(run_ids, cli):
    costs = cli("cost", "--by", "model", "--json")
    assert (costs["groups"][0]["cache_share"], costs["groups"][0]["input_per_output"]) == (0.5, 20)
    assert [costs[key]["cost_usd"] for key in ("total", "this_period", "last_period")] == [9, 5, 4]
    assert [run["run"] for run in costs["dearest"]] == [run_ids[1], run_ids[0]]
    assert history.cost(since="2d").last_period.usage.calls == 0


def test_total_marks_estimated_and_unpriced_calls(run_ids, capsys):
    out = run_command_in_process(capsys, "cost")[1]
    assert "~$9.00+" in out and "against $4.00 in the 7 days before (+25%)" in out
    assert "tokens of 1 call are estimated" in out and "excludes 1 call with no known price" in out
