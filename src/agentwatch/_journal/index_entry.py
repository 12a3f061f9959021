"""Accumulates the index data of one run in one segment."""

import math

from agentwatch import _events as events
from agentwatch._journal.aggregates import RunAggregate
from agentwatch._records import Event, Record, StepEnd, StepStart, Usage

SPEND_SLOT_NS = 60 * 10**9


class IndexEntry:
    def __init__(self, start_offset: int, first_time: int, aggregate: RunAggregate) -> None:
        self.start_offset = self.end_offset = start_offset  # byte range of the run's records in the segment
        self.first_time = first_time
        self.aggregate = aggregate
        self.spend: dict[tuple[int, str], list[Usage]] = {}  # by minute and model
        self.senders: set[str] = set()  # IDs of the runs that sent it messages
        # Hints that let `calls` skip a run. False positives are allowed, false negatives are not.
        self.names: set[str] = set()  # of models and providers
        self.has_failure = False
        self.max_seconds = 0.0

    def add_record(self, record: Record) -> None:
        if type(record) is StepStart:
            if record.kind == "llm":
                self.names.add(record.model)
                self.names.add(str(record.details.get("provider", "")) if record.details else "")
            elif record.details:
                sender = events.get_step_start_details(record).get("from_run")
                if isinstance(sender, str):
                    self.senders.add(sender)
        elif type(record) is StepEnd:
            start = self.aggregate.open.get(record.seq)
            if record.llm or start is None or start.kind == "llm":
                self._add_call(start, record)
        elif type(record) is Event and (events.ATTEMPT.matches(record) or events.RETRY.matches(record)):
            self.names.add("")
            self.has_failure |= record.details.get("status") != 200 or bool(record.details.get("kind"))
        self.aggregate.add_record(record)

    def finalize_hints(self) -> None:
        """Make the hints match every filter if an LLM call is still open at the end of the segment."""
        if any(step.kind == "llm" for step in self.aggregate.open.values()):
            self.has_failure = True
            self.max_seconds = math.inf

    def _add_call(self, start: StepStart | None, end: StepEnd) -> None:
        self.has_failure |= end.status != "ok"
        self.max_seconds = max(self.max_seconds, (end.time - start.time) / 1e9 if start else math.inf)
        self.names.add("")
        if call := end.llm:
            model = call.model or (start.model if start else "")
            self.names.update((model, call.provider))
            if call.usage:
                self.spend.setdefault((end.time // SPEND_SLOT_NS, model), []).append(call.usage)
