import asyncio

import pytest

from agentwatch import configure, watch_llm, watch_loop, watch_tool
from agentwatch._replay.run_comparison import find_first_divergence


def record_run(*calls):
    with watch_loop("agent") as run:
        for name, argument, result in calls:
            with watch_tool(name, input={"query": argument}) as step:
                step.output(result, failed=result == "error")
    return run.id


FIRST_CALL = ("open", "a", "ok")


@pytest.mark.parametrize(
    ("second", "expected_kind"),
    [
        ([FIRST_CALL, ("search", "x", 1)], None),
        ([FIRST_CALL, ("search", "y", 1)], "input"),
        ([FIRST_CALL, ("search", "x", 2), ("more", "", 1)], "output"),
        ([FIRST_CALL, ("search", "x", "error")], "status"),
        ([FIRST_CALL, ("read", "x", 1)], "call"),
        ([FIRST_CALL], "length"),
    ],
)
def test_first_divergence_has_expected_step_and_kind(stored, second, expected_kind):
    divergence = find_first_divergence(
        stored(record_run(FIRST_CALL, ("search", "x", 1))), stored(record_run(*second))
    )
    assert (divergence and (divergence.kind, divergence.first.seq)) == (expected_kind and (expected_kind, 2))


def test_concurrent_steps_match_in_any_order(stored):
    @watch_tool
    async def fetch_item(name):
        await asyncio.sleep(0)

    @watch_loop
    async def run_agent(names):
        await asyncio.gather(*map(fetch_item, names))

    runs = [asyncio.run(run_agent(names)) or stored() for names in ("abc", "cab")]
    assert find_first_divergence(*runs) is None


def test_nested_step_divergence_precedes_parent_result(stored):
    def record_nested_run(query):
        watch_loop(watch_tool(lambda: watch_tool(lambda query: query, name="inner")(query), name="outer"))()
        return stored()

    assert find_first_divergence(record_nested_run("a"), record_nested_run("b")).first.start.name == "inner"


@pytest.mark.parametrize("capture", ["preview", "full"])
def test_response_id_is_ignored(model, stored, capture):
    configure(capture=capture)
    runs = [
        watch_loop(watch_llm(lambda: model.create_completion(), name="think"))() and stored()
        for _ in range(2)
    ]
    assert find_first_divergence(*runs) is None


def test_diff_prints_divergence_and_totals(cli):
    configure(capture="full")
    padding = "word " * 200
    first = record_run(FIRST_CALL, ("search", padding + "old" + padding, 1))
    record_run(FIRST_CALL, ("search", padding + "new\x1b[2J" + padding, 1), ("more", "", 1))
    output = cli("diff", first).stdout
    assert "diverge at step 2: search received a different input" in output and "\x1b" not in output
    assert "word oldword" in output and "word new" in output
    assert ["cycles", "2", "3", "+1"] in [line.split() for line in output.splitlines()]
    data = cli("diff", first, "last", "--json")
    assert (data["parting"]["a"]["seq"], data["parting"]["differences"][0]["path"]) == (2, "query")
    assert (data["a"]["cycles"], data["b"]["cycles"]) == (2, 3)
