"""Defines delays, which have a sync and an async implementation."""

import time
from typing import Protocol

from agentwatch._util import tasks

_MAX_SLEEP_SECONDS = 0.5  # so that a halt reaches a waiting step


class Delay(Protocol):
    """A wait before the next attempt at admission, or before a retry."""

    def wait(self) -> None: ...

    async def wait_async(self) -> None: ...


class Sleep:
    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, _MAX_SLEEP_SECONDS)

    def wait(self) -> None:
        time.sleep(self._seconds)

    async def wait_async(self) -> None:
        await tasks.sleep(self._seconds)
