from agentwatch import history, watch_llm, watch_loop, watch_tool


def test_history_attributes_match_json_output(cli):
    with watch_loop("agent"):
        watch_tool(len)("four")
        with watch_llm(model="gpt-4o") as step:
            step.usage(usd=0.25)
    json_output = cli("show", "last", "--json")
    run = history.load("last")
    for field in ("id", "name", "status", "reason", "cycles", "cost_usd"):
        assert getattr(run, field) == getattr(history.runs()[0], field) == json_output[field]
    for field in ("seq", "kind", "name", "status", "input_hash", "output_hash"):
        assert [getattr(step, field) for step in run.steps] == [step[field] for step in json_output["steps"]]
