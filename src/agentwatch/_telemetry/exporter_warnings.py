"""Captures the log warnings of SDK exporters, which report a failure only by logging it at every attempt."""

import logging
import threading
from typing import Self

from agentwatch._payloads import build_excerpt


class ExporterLogFilter(logging.Filter):
    """Suppresses the warnings that `exporters` or the logger `logger_name` log on the current thread.

    It is active as a context manager. `last_message` holds the last suppressed message.
    """

    def __init__(self, *exporters: object, logger_name: str = "") -> None:
        super().__init__()
        modules = {base.__module__ for exporter in exporters for base in type(exporter).__mro__[:-1]}
        self._loggers = [logging.getLogger(module) for module in {*modules, logger_name} if module]
        self._thread_id = threading.get_ident()
        self.last_message = ""
        self.has_error = False

    def __enter__(self) -> Self:
        for logger in self._loggers:
            logger.addFilter(self)
        return self

    def __exit__(self, *_: object) -> None:
        for logger in self._loggers:
            logger.removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if threading.get_ident() != self._thread_id or record.levelno < logging.WARNING:
            return True
        self.last_message = build_excerpt(record.getMessage()).rstrip(".")
        self.has_error |= record.levelno >= logging.ERROR
        return False
