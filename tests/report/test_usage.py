import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentwatch import cycle, watch_llm, watch_loop
from agentwatch._records import ModelCall, RunStart, StepEnd, StepStart, Usage
from agentwatch._stored_runs import StoredRun, StoredStep
from agentwatch.report import _usage


def record_llm_call(tokens):
    with watch_llm("think", model="m", input=tokens) as step:
        step.usage(input_tokens=tokens, output_tokens=0)


def build_run_with_costs(costs_usd):
    calls = [ModelCall(usage=Usage(usd=usd, calls=1)) for usd in costs_usd]
    steps = [
        StoredStep(StepStart("r", 0, seq, "llm", "think", seq, ""), StepEnd("r", 0, seq, "ok", llm=call))
        for seq, call in enumerate(calls, 1)
    ]
    return StoredRun(RunStart("r", 0, "agent", "r"), steps=steps)


def test_explicit_cycles_earlier_calls_and_child_runs_have_separate_bars(stored):
    with watch_loop("parent") as run:
        record_llm_call(1)
        with cycle():
            record_llm_call(10)
            record_llm_call(20)
            with watch_loop("child"):
                record_llm_call(300)
        with cycle():
            record_llm_call(4000)
    section = _usage.build_usage_section(stored(run.id), (), {})
    assert [(bar.cycle.title, bar.cycle.usage.tokens) for bar in section.tokens.bars] == [
        ("Before cycle 1", 1),
        ("Cycle 1", 30),
        ("child, cycle 1", 300),
        ("Cycle 2", 4000),
    ]
    assert [(name, usage.tokens) for name, usage in section.by_agent] == [("parent", 4031), ("child", 300)]


def test_grouped_bars_preserve_most_expensive_cycle():
    chart = _usage.build_usage_section(
        build_run_with_costs([0.01] * 3000 + [5] + [0.01] * 2000), range(6000), {}
    ).cost
    assert len(chart.bars) <= 80
    assert max(chart.bars, key=lambda bar: bar.parts).cycle.seq == 3001


@given(st.lists(st.floats(1e-9, 1e6), min_size=1, max_size=200))
def test_axis_ticks_match_bar_costs(costs_usd):
    chart = _usage.build_usage_section(build_run_with_costs(costs_usd), (), {}).cost
    top, middle, _ = (float(tick.strip("$").replace(",", "")) for tick in chart.ticks)
    assert top == pytest.approx(2 * middle)
    for bar in chart.bars:
        [(_, height)] = bar.parts
        assert height <= 1 + 1e-6
        assert height * top == pytest.approx(bar.cycle.usage.usd)
