"""The input of every rule: a run, and cached values that several rules derive from it."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property

from agentwatch._diagnosis.failure_groups import FailureGroup, build_failure_groups
from agentwatch._diagnosis.failure_occurrences import FailureOccurrence, collect_failures
from agentwatch._diagnosis.halts import RecordedHalt, collect_halts
from agentwatch._diagnosis.run_loops import Loop, detect_loops
from agentwatch._records import ModelCall
from agentwatch._stored_runs import StoredRun, StoredStep


class DiagnosisContext:
    def __init__(self, run: StoredRun, related: Iterable[StoredRun], now: int) -> None:
        self.run = run
        self.now = now  # nanoseconds since the epoch
        self._related = related

    @cached_property
    def related(self) -> list[StoredRun]:
        """The parent and child runs in other processes, loaded on first access."""
        return list(self._related)

    @cached_property
    def steps_by_seq(self) -> dict[int, StoredStep]:
        return {step.seq: step for step in self.run.steps}

    @cached_property
    def open_steps(self) -> list[StoredStep]:
        return [step for step in self.run.steps if step.end is None]

    @cached_property
    def model_calls(self) -> list[tuple[StoredStep, ModelCall]]:
        """The LLM steps that received a response, each with its `ModelCall`."""
        return [
            (step, step.end.llm or ModelCall())
            for step in self.run.steps
            if step.start.kind == "llm" and step.end and not (step.end.error and step.end.error.type)
            if step.status != "cancelled"
        ]

    @cached_property
    def halts(self) -> list[RecordedHalt]:
        return collect_halts(self.run)

    @cached_property
    def loops(self) -> list[Loop]:
        """The loops that the default thresholds detect, regardless of the run's own loop policy."""
        return detect_loops(self.run)

    @cached_property
    def occurrences(self) -> list[FailureOccurrence]:
        return collect_failures(self.run)

    @cached_property
    def _failure_groups(self) -> list[FailureGroup]:
        return build_failure_groups(self.run, self.occurrences, self.halts)

    @cached_property
    def exhausted_unit(self) -> str | None:
        """The unit of the budget that ended the run, or None if no budget ended it."""
        budget_halts = (halt for halt in self.halts if halt.is_final and halt.reason == "budget")
        return next((halt.details.get("unit", "") for halt in budget_halts), None)

    @property
    def is_live(self) -> bool:
        return self.run.end is None and self.run.status != "died"

    @property
    def seconds(self) -> float:
        """The duration of the run, or its elapsed time if it is live."""
        run = self.run
        end_time = run.end.time if run.end else run.last_time if run.status == "died" else self.now
        return (end_time - run.start.time) / 1e9

    def get_failure_groups(self, *kinds: str) -> list[FailureGroup]:
        """Return the failure groups whose kind is in `kinds`."""
        return [group for group in self._failure_groups if group.kind in kinds]

    def find_last_halt(self, *reasons: str) -> RecordedHalt | None:
        """Return the last halt whose reason is in `reasons`, preferring a final halt, or None."""
        halts = [halt for halt in self.halts if halt.reason in reasons]
        return max(reversed(halts), key=lambda halt: halt.is_final, default=None)

    def get_steps(self, seqs: Iterable[int]) -> list[StoredStep]:
        """Return the steps with the sequence IDs `seqs`, omitting those that retention has dropped."""
        return [self.steps_by_seq[seq] for seq in seqs if seq in self.steps_by_seq]

    def find_preceding_response(self, step: StoredStep) -> StoredStep | None:
        """Return the last answered LLM step before `step` with the same run and parent, or None."""
        responses = self._responses_by_parent.get((step.start.run, step.start.parent), [])
        index = bisect_left(responses, step.seq, key=lambda response: response.seq)
        return responses[index - 1] if index else None

    @cached_property
    def _responses_by_parent(self) -> dict[tuple[str, int], list[StoredStep]]:
        responses: dict[tuple[str, int], list[StoredStep]] = {}
        for step, _ in self.model_calls:
            responses.setdefault((step.start.run, step.start.parent), []).append(step)
        return responses
