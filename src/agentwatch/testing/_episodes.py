"""Runs one scenario under many seeds."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median_low
from typing import Any, NamedTuple, Unpack
lazy import asyncio

from agentwatch._formatting import format_count
from agentwatch._payloads import build_excerpt
from agentwatch._util import validation
from agentwatch.testing._faults import Fault, FaultOptions, FaultsContext, build_plan

_MAX_SHOWN_FAILURES = 10


class Episode(NamedTuple):
    """The result of running a scenario with one seed.

    Attributes:
        seed: The seed of the faults.
        error: The exception that failed the episode, or None.
        cycles: The total cycle count of its top-level runs.
        faults: The injected faults.
        runs: The IDs of its top-level runs.
    """

    seed: int
    error: BaseException | None
    cycles: int
    faults: list[Fault]
    runs: list[str]


@dataclass(frozen=True, slots=True, repr=False)
class Episodes:
    """The results of `episodes`. Its `repr` is a summary.

    Attributes:
        all: One `Episode` for each seed, in order.
    """

    all: list[Episode]

    @property
    def failed(self) -> list[int]:
        """The seeds of the failed episodes."""
        return [episode.seed for episode in self.all if episode.error is not None]

    @property
    def cycles(self) -> dict[str, int]:
        """The "min", "median", "p95" and "max" of the episodes' cycle counts."""
        lengths = sorted(episode.cycles for episode in self.all)
        p95 = lengths[(len(lengths) * 95 + 99) // 100 - 1]
        return {"min": lengths[0], "median": median_low(lengths), "p95": p95, "max": lengths[-1]}

    def assert_passed(self) -> None:
        """Raise AssertionError, with the summary as its message, if any episode failed."""
        __tracebackhide__ = True
        if self.failed:
            raise AssertionError(str(self)) from next(episode.error for episode in self.all if episode.error)

    def __repr__(self) -> str:
        failures = [episode for episode in self.all if episode.error is not None]
        fault_count = format_count(sum(len(episode.faults) for episode in self.all), "fault")
        episode_count = format_count(len(self.all), "episode")
        lines = [
            f"{len(failures):,} of {episode_count} failed, with {fault_count} injected.",
            "Cycles: " + ", ".join(f"{name} {number:,}" for name, number in self.cycles.items()),
        ]
        for seed, error, _, faults, _ in failures[:_MAX_SHOWN_FAILURES]:
            fault_summary = (
                ", ".join(f"{fault.kind} at step {fault.seq}" for fault in faults[:3]) or "no fault"
            )
            error_summary = (
                build_excerpt(f"{type(error).__name__}: {error}", 200).splitlines()[0].removesuffix(": ")
            )
            lines.append(f"  seed {seed} ({fault_summary}{', …' * (len(faults) > 3)}): {error_summary}")
        if len(failures) > _MAX_SHOWN_FAILURES:
            lines.append(f"  and {len(failures) - _MAX_SHOWN_FAILURES:,} more")
        if failures:
            lines.append(
                f"To repeat one, run it under testing.faults(seed={failures[0].seed}) with the same options."
            )
        return "\n".join(lines)


def episodes(
    scenario: Callable[[], Any], seeds: int | Iterable[int] = 100, **options: Unpack[FaultOptions]
) -> Episodes:
    """Call `scenario` once for each seed, with faults injected.

    Args:
        scenario: A sync or async function without parameters. It fails by raising or by returning False.
        seeds: The seeds, or their count.
        **options: The options of `faults`.

    Returns:
        The results of all episodes.

    Raises:
        TypeError: `scenario` is not callable, or an option is unknown.
        ValueError: `seeds` is empty, or an option is out of range.
    """
    if not callable(scenario):
        raise TypeError(f"episodes takes a function to call for each seed, not {scenario!r}")
    seed_values = seeds if isinstance(seeds, Iterable) else range(validation.validate_int("seeds", seeds, 1))
    fault_plan = build_plan(options)
    results = [
        _run_episode(scenario, FaultsContext(fault_plan, validation.validate_int("A seed", seed)))
        for seed in seed_values
    ]
    if not results:
        raise ValueError("seeds is empty, so there is no episode to run")
    return Episodes(results)


def _run_episode(scenario: Callable[[], Any], faults_context: FaultsContext) -> Episode:
    failure = None
    with faults_context as faults:
        try:
            result = scenario()
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            if result is False:
                failure = AssertionError("The scenario returned False.")
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "Failed":  # pytest.fail()
                raise
            failure = error  # type: ignore[assignment]
    runs = faults.runs
    return Episode(
        faults.seed,
        failure,
        sum(run.cycle_counter.count for run in runs),
        faults.injected,
        [run.id for run in runs],
    )
