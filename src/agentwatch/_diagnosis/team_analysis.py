"""Cached values about a run's messages and waits, shared by the multi-agent rules."""

from collections.abc import Iterable
from functools import cached_property

from agentwatch import _events as events
from agentwatch._diagnosis import wait_cycles
from agentwatch._diagnosis.context import DiagnosisContext
from agentwatch._diagnosis.finding import Rank
from agentwatch._diagnosis.traffic import Message, Traffic, build_traffic
from agentwatch._records import Event
from agentwatch._stored_runs import StoredRun

_MIN_WAIT_SECONDS = 0.1
_MIN_SHARE = 0.2


class TeamAnalysis:
    def __init__(self, context: DiagnosisContext) -> None:
        self._context = context
        self.own_run_ids = {run.id for run in context.run.walk()}

    @classmethod
    def get_or_create(cls, context: DiagnosisContext) -> TeamAnalysis:
        """Return the analysis of `context`, which is cached on `context` like its own properties."""
        team: TeamAnalysis = vars(context).get("team_analysis") or vars(context).setdefault(
            "team_analysis", cls(context)
        )
        return team

    @cached_property
    def traffic(self) -> Traffic:
        context = self._context
        has_messages = any(step.start.kind == "message" for step in context.run.steps) or self.last_waits
        return build_traffic(context.run, context.related) if has_messages else Traffic([], [], [])

    @cached_property
    def last_blocked_time(self) -> int | None:
        """The last time at which the run was blocked, if it was terminated during a wait; otherwise None."""
        run = self._context.run
        return _find_last_blocked_time(run) if run.end is not None and run.status != "finished" else None

    @cached_property
    def last_waits(self) -> list[Event]:
        """The "blocked" events of the waits that are open, or were open when the run was terminated."""
        run = self._context.run
        return (
            []
            if run.status == "finished"
            else wait_cycles.find_open_waits(run.events, self.last_blocked_time)
        )

    @cached_property
    def cycles(self) -> list[wait_cycles.WaitCycle]:
        """The cross-process wait cycles that include the run."""
        if not self.last_waits:
            return []
        roots = [self._context.run, *self._context.related]
        # If this run was terminated, the related runs may have been terminated too, in any order.
        is_terminated = self._context.run.status == "died" or self.last_blocked_time is not None
        since = max(wait.time for wait in self.last_waits)
        runs = [
            run for root in roots for run in root.walk() if _is_cycle_candidate(run, is_terminated, since)
        ]
        waits = [wait for root in roots for wait in _find_final_waits(root, is_terminated)]
        cycles = wait_cycles.find_wait_cycles([run.start for run in runs], waits)
        return [cycle for cycle in cycles if self.own_run_ids.intersection(cycle.runs)]

    def get_wait_seconds(self, wait: Event) -> float:
        """Return the duration of `wait`, which is an element of `last_waits`."""
        context = self._context
        until = context.run.start.time + context.seconds * 1e9
        return max(until - wait.time, 0) / 1e9 + float(wait_cycles.get_wait_details(wait).get("waited", 0))

    def is_significant_wait(self, seconds: float) -> bool:
        """Return whether a wait of `seconds` is significant relative to the duration of the run."""
        return seconds >= max(_MIN_WAIT_SECONDS, _MIN_SHARE * self._context.seconds)

    def get_message_seqs(self, messages: Iterable[Message]) -> list[int]:
        """Return the sequence IDs of this run's steps that sent or received `messages`."""
        starts = (step for message in messages for step in (message.sent, *message.arrivals))
        return sorted(step.seq for step in starts if step and step.run in self.own_run_ids)

    @property
    def rank(self) -> Rank:
        """The rank of a messaging inefficiency.

        It is `Rank.CAUSE` if the run stalled or exhausted a budget, and otherwise `Rank.SECONDARY`.
        """
        context = self._context
        return (
            Rank.CAUSE
            if context.exhausted_unit is not None or context.run.status == "stalled"
            else Rank.SECONDARY
        )


def _find_last_blocked_time(run: StoredRun) -> int | None:
    """Return the time just before the first aborted wait of `run` that no step follows, or None."""
    last_start_time = max((step.start.time for step in run.steps), default=0)
    for event in run.events:
        details = events.UNBLOCKED.get_details(event)
        if details and details.get("broken") and event.time > last_start_time:
            return event.time - 1
    return None


def _find_final_waits(run: StoredRun, is_terminated: bool) -> list[Event]:
    return wait_cycles.find_open_waits(
        run.events, _find_last_blocked_time(run) if is_terminated and run.end else None
    )


def _is_cycle_candidate(run: StoredRun, is_terminated: bool, since: int) -> bool:
    """Return whether `run` can be part of a wait cycle that existed at the time `since`."""
    if run.end is not None:
        return is_terminated and run.end.time >= since
    return is_terminated or run.status != "died"
