"""Matches each call of a replay to a recorded step."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from typing import Any

from agentwatch._core.step import Step
from agentwatch._replay import value_comparison
from agentwatch._replay.errors import RecordingError
from agentwatch._replay.recording import (
    RecordedCall,
    RecordedRun,
    RecordedStep,
    Recording,
    is_passthrough_call,
)
from agentwatch._replay.value_comparison import Difference, IgnoreRules
from agentwatch._serialization.deduplication import Expander
from agentwatch._serialization.redaction import Masker
from agentwatch._serialization.serializer import serialize_value

_MAX_CANDIDATES = 256  # limits the search among concurrent steps
# Iterating a plain dict gets slow after its first items are deleted.
_OrderedStepSet = OrderedDict[RecordedStep, None]


class StepMatcher:
    """Indexes the steps of a recording.

    A step is replayed, or executed again, or nested in a replayed step.
    """

    def __init__(self, recording: Recording, live_names: Collection[str], ignore_rules: IgnoreRules) -> None:
        self.recording = recording
        self.expander = Expander(recording.parts)
        self._children: dict[RecordedStep | None, list[RecordedStep]] = defaultdict(list)
        self.pending_steps = _OrderedStepSet()
        self.predecessors: dict[RecordedStep, RecordedStep] = {}  # the concurrent step that ended just before
        self._live_names = live_names
        self._ignore_rules = ignore_rules
        self._masker = Masker()
        self._by_name: dict[tuple[str, str], _OrderedStepSet] = defaultdict(_OrderedStepSet)
        self._by_hash: dict[tuple[str, str, str], _OrderedStepSet] = defaultdict(_OrderedStepSet)
        self._executed_by_name: dict[tuple[str, str], _OrderedStepSet] = defaultdict(_OrderedStepSet)
        # The steps on each run's own thread or task.
        self._sequential_by_run: dict[int, _OrderedStepSet] = defaultdict(_OrderedStepSet)
        self._last_recorded_flows: dict[int, tuple[int, int]] = {}  # live flow ID to recorded run and flow
        by_seq = {(self.get_lineage(step.run)[-1], step.seq): step for step in recording.steps}
        for step in recording.steps:
            self._children[by_seq.get((self.get_lineage(step.run)[-1], step.parent))].append(step)
        self.steps_by_parent: dict[tuple[int, int], list[RecordedStep]] = defaultdict(list)  # by run and step
        for step in recording.steps:
            self.steps_by_parent[step.run, step.parent].append(step)
        self.runs_by_parent: dict[tuple[int | None, int], list[int]] = defaultdict(list)  # by run and step
        for run_index, run in enumerate(recording.runs):
            self.runs_by_parent[run.parent, run.parent_step].append(run_index)
        run_counts = Counter((run.name, run.input_hash) for run in recording.runs)
        self._is_ambiguous_run = [run_counts[run.name, run.input_hash] > 1 for run in recording.runs]
        self._classify_children(None, False)
        self.pending_steps = _OrderedStepSet.fromkeys(sorted(self.pending_steps, key=lambda step: step.start))
        self.replayable_steps = frozenset(self.pending_steps)
        self.has_client_calls = any(
            outcome.response is not None
            for step in self.pending_steps
            for call in step.call.iterate_calls()
            for outcome in call.outcomes
        )
        for step in self.pending_steps:
            for index in self._get_indexes(step):
                index[step] = None

    def get_lineage(self, run_index: int) -> list[int]:
        """Return `run_index` and the indexes of that run's ancestors, innermost first."""
        run_indexes = [run_index]
        parent = self.recording.runs[run_index].parent
        while parent is not None:
            run_indexes.append(parent)
            parent = self.recording.runs[parent].parent
        return run_indexes

    def _get_indexes(self, step: RecordedStep) -> list[_OrderedStepSet]:
        name = step.kind, step.call.name
        indexes = [self._by_name[name], self._by_hash[*name, step.call.hash]]
        # A live run could match either of two runs with the same name and input, so neither is ordered.
        if not step.flow_id and not self._is_ambiguous_run[step.run]:
            indexes.append(self._sequential_by_run[step.run])
        return indexes

    def _classify_children(self, parent: RecordedStep | None, is_in_live_llm: bool) -> None:
        siblings = self._children.get(parent, [])
        for step in siblings:
            is_live = self._find_live_name(step) is not None or (is_in_live_llm and step.kind == "llm")
            if is_live or step.kind not in ("tool", "llm"):
                self._executed_by_name[step.kind, step.call.name][step] = None
                self._classify_children(step, step.kind == "llm")
                continue
            self.pending_steps[step] = None
            self._reject_with_blocks(step)
            if is_passthrough_call(step.call) or step.call.is_with_block:
                self._classify_children(step, False)
            else:
                self._reject_live_descendants(step, step)
        completed_steps = [step for step in siblings if step in self.pending_steps and _has_fixed_end(step)]
        for previous, following in pairwise(sorted(completed_steps, key=lambda step: step.end)):
            is_same_flow = following.run == previous.run and following.flow_id == previous.flow_id
            if following.start < previous.end and not is_same_flow:
                self.predecessors[following] = previous

    def _find_live_name(self, step: RecordedStep) -> str | None:
        names = [step.call.name, *(self.recording.runs[run].name for run in self.get_lineage(step.run))]
        return next((name for name in names if name in self._live_names), None)

    def _reject_with_blocks(self, step: RecordedStep) -> None:
        has_llm_children = step.kind == "llm" and any(
            child.kind == "llm" for child in self._children.get(step, ())
        )
        for call in step.call.iterate_calls():
            if (
                call.is_with_block
                and not call.merged_calls
                and not has_llm_children
                and call.name not in self._live_names
            ):
                raise RecordingError(
                    f"Step {step.seq} ({call.name}) is a `with` block, whose body a replay cannot skip. Make "
                    f"it a decorated function and record again, or let it run with live=[{call.name!r}]."
                )

    def _reject_live_descendants(self, parent: RecordedStep, replayed: RecordedStep) -> None:
        for step in self._children.get(parent, ()):
            name = self._find_live_name(step)
            if name is not None:
                raise RecordingError(
                    f"{name} cannot stay live: it ran inside step {replayed.seq} ({replayed.call.name}), "
                    f"which is replayed and so never calls it. Add {replayed.call.name!r} to live=."
                )
            self._reject_live_descendants(step, replayed)

    def find_step(self, live_step: Step) -> RecordedStep | None:
        """Return the eligible recorded step with the same name and arguments as `live_step`, or None."""
        same_hash_steps = self._by_hash.get((live_step.kind, live_step.name, live_step.input.hash), ())
        match = self._select_best_match(
            filter(self._is_eligible, islice(same_hash_steps, _MAX_CANDIDATES)), live_step
        )
        if match is not None:
            return match
        for arguments in self._iterate_argument_forms(live_step):
            equal_steps = (
                step
                for step in self._iterate_candidates(live_step)
                if not any(self._compare_arguments(step.call, live_step, arguments))
            )
            match = self._select_best_match(equal_steps, live_step)
            if match is not None:
                return match
        return None

    def _iterate_argument_forms(self, live_step: Step) -> Iterator[Any]:
        """Yield the serialized arguments of `live_step`: first unmasked, which is faster, and then masked."""
        yield serialize_value(live_step.arguments)
        yield self._mask_arguments(live_step)

    def _iterate_candidates(self, live_step: Step) -> Iterator[RecordedStep]:
        return filter(
            self._is_eligible, islice(self._by_name[live_step.kind, live_step.name], _MAX_CANDIDATES)
        )

    def _is_eligible(self, step: RecordedStep) -> bool:
        """Return whether `step` is concurrent, or is the next sequential step of its run."""
        queue = self._sequential_by_run[step.run]
        return step not in queue or next(iter(queue)) is step

    def _select_best_match(self, steps: Iterator[RecordedStep], live_step: Step) -> RecordedStep | None:
        """Return the step in `steps` whose run and flow best match those of `live_step`, or None."""
        ranked = []
        for step in steps:
            run = self.recording.runs[step.run]
            is_other_flow = self._last_recorded_flows.get(live_step.flow_id) != (step.run, step.flow_id)
            distance = (
                run.name != live_step.run.name,
                run.input_hash != live_step.run.start_record.input_hash,
                is_other_flow,
            )
            if not is_other_flow and not distance[0] and not (distance[1] and run.input_hash):
                return step  # it continues the flow of the previous match, so no other step is better
            ranked.append((distance, step))
        return min(ranked, key=lambda entry: entry[0])[1] if ranked else None

    def consume_step(self, step: RecordedStep, live_step: Step) -> None:
        """Remove `step`, which `live_step` has matched, from all indexes."""
        self._last_recorded_flows[live_step.flow_id] = step.run, step.flow_id
        for index in (
            self.pending_steps,
            self._executed_by_name[step.kind, step.call.name],
            *self._get_indexes(step),
        ):
            index.pop(step, None)

    def find_executed_step(self, live_step: Step) -> RecordedStep | None:
        """Return the recorded step that supplies the times of `live_step`, which is executed, or None."""
        return next(iter(self._executed_by_name.get((live_step.kind, live_step.name), ())), None)

    def _mask_arguments(self, live_step: Step) -> Any:
        self._masker.refresh_secrets()
        return self._masker.mask_value(serialize_value(live_step.arguments))

    def _compare_arguments(
        self, recorded: RecordedCall, live_step: Step, arguments: Any
    ) -> Iterator[Difference]:
        ignore_rules = self._ignore_rules._replace(
            fields={*self._ignore_rules.fields, *live_step.ignored_fields}
        )
        return value_comparison.find_differences(
            self.expander.expand_value(recorded.arguments), arguments, ignore_rules
        )

    def is_same_call(self, recorded: RecordedCall, live_step: Step) -> bool:
        return recorded.name == live_step.name and (
            recorded.hash == live_step.input.hash
            or any(
                not any(self._compare_arguments(recorded, live_step, arguments))
                for arguments in self._iterate_argument_forms(live_step)
            )
        )

    def describe_mismatch(self, live_step: Step) -> tuple[str, int]:
        """Return a message that explains why no step matches `live_step`, and a sequence ID."""
        arguments = self._mask_arguments(live_step)
        closest = self._find_closest_step(live_step, arguments)
        if closest is not None:
            return self.describe_differences(closest.seq, closest.call, live_step), closest.seq
        call_text = f"{live_step.name} with {value_comparison.format_value(arguments)}"
        seq = live_step.run.tree.last_seq + 1
        next_step = self._select_best_match(filter(self._is_eligible, self.pending_steps), live_step)
        if next_step is None:
            run = self.recording.runs[0]
            end_text = f"was halted: {run.halt.message}" if run.halt else f"ended there ({run.status})."
            return (
                f"Step {seq} is past the end of the recording: it calls {call_text}.\n"
                f"The recorded run {end_text}",
                seq,
            )
        return (
            f"Step {next_step.seq} differs from the recording: it is a different call.\n"
            f"    recorded: {next_step.call.name} with {self._format_arguments(next_step.call)}\n"
            f"    now:      {call_text}"
        ), next_step.seq

    def _find_closest_step(self, live_step: Step, arguments: Any) -> RecordedStep | None:
        def compute_distance(step: RecordedStep) -> tuple[bool, int]:
            differences = islice(self._compare_arguments(step.call, live_step, arguments), 100)
            return self.recording.runs[step.run].name != live_step.run.name, sum(1 for _ in differences)

        return min(self._iterate_candidates(live_step), key=compute_distance, default=None)

    def _format_arguments(self, call: RecordedCall) -> str:
        return value_comparison.format_value(self.expander.expand_value(call.arguments))

    def describe_differences(self, seq: int, recorded: RecordedCall, live_step: Step) -> str:
        lines = value_comparison.format_differences(
            self._compare_arguments(recorded, live_step, self._mask_arguments(live_step)), ("recorded", "now")
        )
        lines = lines or [f"    recorded: {recorded.name}", f"    now:      {live_step.name}"]
        return "\n".join([f"Step {seq} ({live_step.name}) differs from the recording:", *lines])

    def iterate_exhausted_runs(self, name: str) -> Iterator[tuple[RecordedRun, RecordedStep | None]]:
        """Yield each recorded run called `name` that has no pending step, with its last step or None."""
        for run_index, run in enumerate(self.recording.runs):
            if run.name == name and not any(
                run_index in self.get_lineage(step.run) for step in self.pending_steps
            ):
                steps = (
                    step for step in reversed(self.recording.steps) if run_index in self.get_lineage(step.run)
                )
                yield run, next(steps, None)


def _has_fixed_end(step: RecordedStep) -> bool:
    """Return whether `step` ends independently of its caller. A stream ends when its consumer stops."""
    return step.status in ("ok", "error", "timeout") and not any(
        outcome.items is not None or outcome.streamed
        for call in step.call.iterate_calls()
        for outcome in call.outcomes
    )
