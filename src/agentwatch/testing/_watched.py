"""The object that the pytest fixture `watched` provides."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from agentwatch import _events as events
from agentwatch import history
from agentwatch._core.state import get_runtime
from agentwatch._diagnosis.rendering import render_text
from agentwatch._diagnosis.run_loops import detect_loops
from agentwatch._formatting import format_count, format_dollars, shorten_run_id
from agentwatch._journal.store import Store
from agentwatch._replay import recording, recording_builder
from agentwatch._replay.errors import RecordingError
from agentwatch._runtime.registry import registry
from agentwatch._stored_runs import StoredRun
from agentwatch._util import validation
from agentwatch.errors import Halted
from agentwatch.testing._names import Names, resolve_names
from agentwatch.testing._sources import IgnoreOption, replay

_MAX_DIAGNOSED_RUNS = 3
_MAX_SHOWN_NAMES = 30


class Watched:
    """The runs of one test. Each assertion covers all of them, and fails if there are none."""

    def __init__(self, recording_path: Path, record_mode: str) -> None:
        self._recording_path = recording_path
        self._record_mode = record_mode
        self._recording_count = 0

    @property
    def store(self) -> Path:
        """The directory of this test's store."""
        return registry.get_settings().store

    @property
    def runs(self) -> list[StoredRun]:
        """The top-level runs so far, oldest first, including the implicit run of a step outside any run."""
        with Store(self.store, frozen=True) as store:
            summaries = reversed(store.list_runs(everything=True))
            return [store.load_run(run.id) for run in summaries if run.start.root == run.id]

    @property
    def last(self) -> StoredRun:
        """The latest top-level run. An implicit run is returned only if there is no other."""
        __tracebackhide__ = True
        runs = self._require_runs()
        return next((run for run in reversed(runs) if not run.start.lone), runs[-1])

    def _require_runs(self) -> list[StoredRun]:
        __tracebackhide__ = True
        runs = self.runs
        if not runs:
            raise AssertionError("No run was recorded in this test. Call a function that has @watch_loop.")
        return runs

    def assert_finished(self) -> None:
        """Raise AssertionError unless every top-level run has the status "finished"."""
        __tracebackhide__ = True
        for run in self._require_runs():
            if run.status != "finished":
                reason = f" ({run.reason})" if run.reason else ""
                raise AssertionError(f"The run {run.name} did not finish: it is {run.status}{reason}.")

    def assert_no_loop(self) -> None:
        """Raise AssertionError if a run contains a loop, even one that only caused a warning or a caught
        halt.
        """
        __tracebackhide__ = True
        for run in self._require_runs():
            halts = filter(None, map(events.HALT.get_details, run.events))
            messages = [halt["message"] for halt in halts if halt.get("reason") == "loop"]
            messages = messages or [loop.message for loop in detect_loops(run) if loop.halts]
            if messages:
                raise AssertionError(f"The run {run.name} contains a loop. {messages[0]}")

    def assert_within(self, cycles: int | None = None, *, usd: float | None = None) -> None:
        """Assert that all runs and their children together stayed within the limits.

        Args:
            cycles: The maximum cycle count.
            usd: The maximum cost in US dollars.

        Raises:
            AssertionError: A limit was exceeded, or `usd` is set and the cost of an LLM call is unknown.
            TypeError: Neither limit is set.
        """
        __tracebackhide__ = True
        if cycles is None and usd is None:
            raise TypeError("assert_within needs cycles= or usd=")
        runs = self._require_runs()
        cycle_count = sum(descendant.cycles for run in runs for descendant in run.walk())
        if cycles is not None and cycle_count > validation.validate_int("cycles", cycles):
            raise AssertionError(
                f"It took {format_count(cycle_count, 'cycle')}, and the limit is {cycles:,}."
            )
        if usd is None:
            return
        cost = sum(run.usage.usd for run in runs)
        unpriced_count = _count_unpriced_calls(runs)
        if round(cost, 9) > validation.validate_number("usd", usd):
            raise AssertionError(f"It cost {format_dollars(cost)}, and the limit is {format_dollars(usd)}.")
        if unpriced_count:
            raise AssertionError(
                f"The cost of {format_count(unpriced_count, 'LLM call')} is not known. "
                "Set the model's price with configure(prices=...), or report usage from the step."
            )

    def assert_tools(self, *tools: Names, exactly: bool = False) -> None:
        """Assert that `tools` were called in this order.

        Args:
            *tools: Tool names or watched functions.
            exactly: Whether any other tool call fails the assertion.

        Raises:
            AssertionError: The tool calls do not match.
        """
        __tracebackhide__ = True
        expected = [name for tool in tools for name in resolve_names("A tool", tool)]
        steps = sorted(
            (step.start for run in self._require_runs() for step in run.steps), key=lambda step: step.time
        )
        called = [step.name for step in steps if step.kind == "tool"]
        remaining = iter(called)
        if called != expected if exactly or not expected else not all(name in remaining for name in expected):
            qualifier = "exactly" if exactly else "in this order"
            raise AssertionError(
                f"Expected {qualifier}: {_format_names(expected)}. "
                f"The tools called were: {_format_names(called)}."
            )

    @contextmanager
    def recording(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        live: Names = (),
        ignore: IgnoreOption = (),
        network: bool = False,
    ) -> Iterator[None]:
        """Replay this test's recording inside the block. If there is none, run live and save one.

        Args:
            path: The recording's file. By default it is named after the test, under `recordings/`.
            live: As for `replay`.
            ignore: As for `replay`.
            network: As for `replay`.

        Returns:
            A context manager, which yields None.

        Raises:
            RecordingError: The recording is invalid, or is missing while recording is disabled.
            ReplayMismatch: The code diverged from the recording.
        """
        __tracebackhide__ = True
        self._recording_count += 1
        file = Path(path) if path is not None else self._recording_path
        if path is None and self._recording_count > 1:
            file = file.with_suffix(f".{self._recording_count}.json")
        if file.exists() and self._record_mode != "all":
            with replay(file, live=live, ignore=ignore, network=network):
                yield
            return
        if self._record_mode == "none":
            raise RecordingError(
                f"There is no recording at {file}. Make it with: pytest --agentwatch-record=missing"
            )
        previous_run_ids = {run.id for run in self.runs}
        try:
            yield
        except Halted:  # many tests expect a halt
            self._save_new_runs(file, previous_run_ids)
            raise
        self._save_new_runs(file, previous_run_ids)

    def _save_new_runs(self, file: Path, previous_run_ids: set[str]) -> None:
        runs = [run for run in self.runs if run.id not in previous_run_ids]
        if not runs:
            raise RecordingError("There is nothing to record: no watched function was called in the block.")
        recording.write_recording(recording_builder.build_recording(runs), file)

    def format_diagnosis(self) -> str:
        """Return the output of `agentwatch why` for the latest runs with findings, or an empty string."""
        sections: list[str] = []
        for run in reversed(self.runs):
            findings = history.why(run, store=self.store)
            if findings:
                sections.insert(
                    0, f"Run {shorten_run_id(run.id)} ({run.name}): {run.status}\n\n{render_text(findings)}"
                )
            if len(sections) == _MAX_DIAGNOSED_RUNS:
                break
        return (
            "\n\n".join([*sections, f"To see the steps: AGENTWATCH_DIR={self.store} agentwatch show RUN"])
            if sections
            else ""
        )


def _count_unpriced_calls(runs: list[StoredRun]) -> int:
    """Return the number of LLM calls in `runs` with no price, or with neither usage nor a nested call."""
    count = sum(run.usage.unpriced_calls for run in runs)
    for run in runs:
        calls = [step for step in run.steps if step.start.kind == "llm"]
        parent_seqs = {step.start.parent for step in calls}
        ends = (
            step.end for step in calls if step.end and step.status == "ok" and step.seq not in parent_seqs
        )
        count += sum(end.llm is None or end.llm.usage is None for end in ends)
    return count


def _format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_SHOWN_NAMES:,} more" if len(names) > _MAX_SHOWN_NAMES else ""
    return ", ".join(names[:_MAX_SHOWN_NAMES]) + suffix or "none"


def build_recording_path(test_file: Path, test_name: str) -> Path:
    """Return the default path of the recording for `test_name` in `test_file`."""
    name = re.sub(r"[^\w.-]+", "-", test_name, flags=re.ASCII).strip("-")[:100]
    if name != test_name:  # two tests must not share a file
        name += "-" + xxh3_64_hexdigest(test_name.encode(errors="replace"))[:6]
    return test_file.parent / "recordings" / test_file.stem / f"{name}.json"


@contextmanager
def isolate_test(store: Path, path: Path, record_mode: str | None) -> Iterator[Watched]:
    """Yield a `Watched` while the process uses `store`, full capture and no retry backoff."""
    variables = {"AGENTWATCH_DIR": str(store), "AGENTWATCH_CAPTURE": "full"}  # for child processes
    previous_values = {name: os.environ.get(name) for name in variables}
    options = registry.reset_process()
    try:
        os.environ.update(variables)
        registry.reset_process(options | {"store": store, "capture": "full"})
        get_runtime().backoff_scale = 0
        is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
        yield Watched(path, record_mode or ("none" if is_ci else "missing"))
    finally:
        registry.reset_process(options)
        for name, value in previous_values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
