"""Writes log events to a file as JSON lines, without changing the application's structlog configuration."""

import os
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from agentwatch._telemetry import log_console


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_failed = False
        processors: list[Any] = [structlog.processors.add_log_level, structlog.processors.JSONRenderer()]
        self._logger = structlog.BoundLogger(self, processors, {})

    def write_event(self, level: str, event: str, time_ns: int, fields: dict[str, Any]) -> None:
        timestamp = datetime.fromtimestamp(time_ns / 1e9, UTC).isoformat(timespec="microseconds")
        getattr(self._logger, level)(**{"timestamp": timestamp, **fields, "event": event})

    def _append_line(self, line: str) -> None:
        # Reopening for each line supports rotation. A single write keeps concurrent lines from interleaving.
        try:
            if not self._path.parent.exists():
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
                file.write(f"{line}\n".encode())
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                message = f"The log file cannot be written: {error}. Set AGENTWATCH_LOG_FILE to another."
                log_console.write_event("warning", "log_file", time.time_ns(), {"message": message})

    debug = info = warning = _append_line
