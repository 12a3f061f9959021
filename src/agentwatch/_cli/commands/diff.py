from collections.abc import Callable
from typing import Annotated, Any

import typer

from agentwatch._cli import json_output, terminal
from agentwatch._cli.shared import JsonOption, open_store, print_json
from agentwatch._formatting import format_cost, format_count, format_dollars, format_duration, shorten_run_id
from agentwatch._stored_runs import StoredRun, StoredStep
from agentwatch._util.terminal_escaping import escape_terminal_text
lazy from agentwatch._replay import recording_builder, run_comparison, value_comparison
lazy from agentwatch._replay.run_comparison import Divergence

_RUN_HELP = "A prefix of a run ID, or 'last'."
_DIVERGENCE_DESCRIPTIONS = {
    "input": "received a different input",
    "output": "returned a different result",
    "status": "ended with a different outcome",
}
_MAX_JSON_DIFFERENCES = 20


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help=_RUN_HELP)],
    second: Annotated[str, typer.Argument(metavar="B", help=_RUN_HELP)] = "last",
    as_json: JsonOption = False,
) -> None:
    """Show where two runs first diverge, and how their cycles, time and cost differ."""

    with open_store() as store:
        runs = recording_builder.load_run(store, first), recording_builder.load_run(store, second)
    divergence = run_comparison.find_first_divergence(*runs)
    if as_json:
        summaries = [
            json_output.serialize_run(run) | {"seconds": _get_duration(run), "steps": len(run.steps)}
            for run in runs
        ]
        print_json(
            {
                "a": summaries[0],
                "b": summaries[1],
                "parting": divergence and _serialize_divergence(divergence),
            }
        )
        return
    for label, run in zip("AB", runs, strict=True):
        if run.dropped_steps:
            terminal.print_warning(
                f"The store has lost {run.dropped_steps:,} steps of {label}. The rest are compared."
            )
    rows = _build_totals_table(*runs)
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    table = ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in rows]
    print("\n".join(map(escape_terminal_text, [*_describe_divergence(divergence, runs), "", *table])))


def _get_duration(run: StoredRun) -> float:
    return ((run.end.time if run.end else run.last_time) - run.start.time) / 1e9


def _build_totals_table(run_a: StoredRun, run_b: StoredRun) -> list[list[str]]:
    def build_row(
        label: str, get_value: Callable[[StoredRun], Any], format_value: Callable[[Any], str]
    ) -> list[str]:
        change = get_value(run_b) - get_value(run_a)
        return [
            label,
            format_value(get_value(run_a)),
            format_value(get_value(run_b)),
            "+-"[change < 0] + format_value(abs(change)) if change else "",
        ]

    cost = build_row("cost", lambda run: run.usage.usd, format_dollars)
    is_known = not (run_a.usage.unpriced_calls or run_b.usage.unpriced_calls)
    return [
        ["", *(f"{label}: {shorten_run_id(run.id)}" for label, run in (("A", run_a), ("B", run_b))), "B - A"],
        ["name", run_a.name, run_b.name, ""],
        ["status", *(run.status + (f" ({run.reason})" if run.reason else "") for run in (run_a, run_b)), ""],
        build_row("cycles", lambda run: run.cycles, "{:,}".format),
        build_row("steps", lambda run: len(run.steps), "{:,}".format),
        build_row("time", _get_duration, format_duration),
        build_row("tokens", lambda run: run.usage.tokens, "{:,}".format),
        ["cost", format_cost(run_a.usage), format_cost(run_b.usage), cost[3] if is_known else ""],
    ]


def _describe_divergence(divergence: Divergence | None, runs: tuple[StoredRun, StoredRun]) -> list[str]:

    if divergence is None:
        return [f"The runs do not diverge: both have the same {format_count(len(runs[0].steps), 'step')}."]
    step_a = divergence.first
    step_b = divergence.second
    if step_a is None or step_b is None:
        step, longer, shorter = (step_a, "A", "B") if step_a else (step_b, "B", "A")
        assert step is not None
        return [
            f"The runs diverge at step {step.seq}: {shorter} has ended, and {longer} continues.",
            _format_call(longer, step),
        ]
    location = (
        f"step {step_a.seq}"
        if step_a.seq == step_b.seq
        else f"step {step_a.seq} of A and step {step_b.seq} of B"
    )
    if divergence.kind == "call":
        return [
            f"The runs diverge at {location}: they make different calls.",
            _format_call("A", step_a),
            _format_call("B", step_b),
        ]
    lines = value_comparison.format_differences(iter(divergence.differences), ("A", "B"))
    hint = ['  Their hashes differ, but their previews do not. capture="full" keeps all but secrets.']
    return [
        f"The runs diverge at {location}: {step_a.start.name} {_DIVERGENCE_DESCRIPTIONS[divergence.kind]}.",
        *(lines or hint),
    ]


def _format_call(label: str, step: StoredStep) -> str:
    return f"    {label}: {step.start.name} {step.start.input}".rstrip()


def _serialize_divergence(divergence: Divergence) -> dict[str, Any]:

    return {
        "what": divergence.kind,
        "a": divergence.first and json_output.serialize_step(divergence.first),
        "b": divergence.second and json_output.serialize_step(divergence.second),
        "differences": [
            value_comparison.build_difference_json(difference)
            for difference in divergence.differences[:_MAX_JSON_DIFFERENCES]
        ],
    }
