"""Loads the price catalogue on a background thread, while the first call waits for its response."""

import importlib
import sys
import threading
from contextlib import suppress

from agentwatch._llm_formats import prices
from agentwatch._util import threads
from agentwatch._util.process_state import ProcessService, process_state

_START_DELAY_SECONDS = 0.1  # loading holds the GIL, so the request should be sent first


class _PriceLoader(ProcessService):
    def __init__(self) -> None:
        self.is_loaded = False
        self.thread: threading.Thread | None = None
        self._is_requested = threading.Event()

    def load_in_background(self) -> None:
        self._is_requested.wait(_START_DELAY_SECONDS)
        with suppress(Exception):
            prices.load_catalogue()

    def join_thread(self) -> None:
        if self.thread is not None and self.thread is not threading.current_thread():
            self._is_requested.set()
            self.thread.join()

    def before_fork(self) -> None:
        self.join_thread()  # otherwise the child would inherit a partially imported module


_loader = process_state.register(_PriceLoader())


def is_loaded() -> bool:
    return _loader.is_loaded


def start_loading() -> None:
    """Start the background thread, unless it has been started or the catalogue is loaded."""
    # Every client imports pydantic. Without it the import below is slow, so it is deferred until needed.
    if _loader.thread is None and not _loader.is_loaded and "pydantic.main" in sys.modules:
        with suppress(Exception):  # `wait_until_loaded` raises the same error, where it can be reported
            # The thread loads only the data. A library that the application also uses must never be visible
            # partially imported: openai 2 inspects httpx2 as soon as it is in `sys.modules`.
            importlib.import_module("genai_prices")
            _loader.thread = threads.start_thread("prices", _loader.load_in_background)


def wait_until_loaded() -> None:
    _loader.join_thread()
    prices.load_catalogue()
    _loader.is_loaded = True
