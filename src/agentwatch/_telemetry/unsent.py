"""Counts the spans that a process did not deliver, and formats the warning about them."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from agentwatch._records import RunStart
from agentwatch._settings import Settings, load_settings
from agentwatch._telemetry import environment
from agentwatch._telemetry.delivery import ExportError

COUNTING_TIMEOUT_SECONDS = 0.2  # for counting the unsent spans at exit
_MAX_LISTED_RUNS = 3


class UnsentSpanCounter:
    def __init__(self) -> None:
        self.count = 0
        self.is_complete = True  # False if counting timed out
        self._root_run_ids: set[str] = set()
        self._service = ""
        self._has_unidentified = False

    def add_spans(self, runs: Iterable[RunStart]) -> None:
        """Count one span for each item of `runs`."""
        for run in runs:
            self.count += 1
            self._service = run.service
            if len(self._root_run_ids) <= _MAX_LISTED_RUNS:
                self._root_run_ids.add(run.root)

    def add_unidentified_spans(self, span_count: int) -> None:
        """Count `span_count` spans of unknown runs. The suggested command then exports all runs."""
        self.count += span_count
        self._has_unidentified |= span_count > 0

    def format_warning(self, failure: ExportError | None, settings: Settings) -> str:
        """Return a warning with the span count, the cause `failure` and the command that sends the spans."""
        spans = "1 span was" if self.count == 1 else f"{self.count:,} spans were"
        if self._has_unidentified:
            command = ["agentwatch", "export", "--all"]
        elif self.is_complete and len(self._root_run_ids) <= _MAX_LISTED_RUNS:
            command = ["agentwatch", "export", *sorted(self._root_run_ids)]
        else:
            command = ["agentwatch", "export", "--all", "--service", self._service]
        # The command inherits the environment variables, but not the arguments of `configure`.
        endpoint = settings.endpoint
        if endpoint and (failure is None or failure.transient) and not {"@", "?"} & set(endpoint):
            command += ["--endpoint", endpoint]
        store = (
            ""
            if settings.store == _get_default_store()
            else f"AGENTWATCH_DIR={shlex.quote(str(settings.store))} "
        )
        return (
            f"{'' if self.is_complete else 'At least '}{spans} not sent. "
            f"{failure or 'The collector did not answer in time.'} "
            f"To send them later: {store}{shlex.join(command)}"
        )


def _get_default_store() -> Path:
    return load_settings(environ={"AGENTWATCH_DIR": environment.read_variable("AGENTWATCH_DIR") or ""}).store
