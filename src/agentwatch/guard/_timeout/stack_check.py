"""Decides whether an exception can be raised safely at the current instruction of a step."""

import time
from types import FrameType
from typing import Literal

from agentwatch._core.interrupts import UNINTERRUPTIBLE_CODE
from agentwatch.guard._timeout.deadline import Deadline

type _CodeKind = Literal["user", "library", "internal"]

RETRY_INTERVAL_SECONDS = 0.002
_OFF_STACK_RETRY_SECONDS = 0.05
# An exception at an arbitrary point in these can leave a lock held. It waits until they return or block.
_UNSAFE_PACKAGES = ("threading", "queue", "logging", "gevent")
# How long code must stay at one instruction to count as blocked. Internal code may be waiting for its lock.
_MIN_BLOCKED_SECONDS = {"library": 0.004, "internal": 0.1}
_MAX_DEFERRAL_SECONDS = 5.0


class StackCheck:
    """Permits an interruption only while `anchor`, the frame that will catch it, is on the stack."""

    __slots__ = ("_anchor", "_deferral_start", "_location", "_location_time", "_retry_time", "deadline")

    def __init__(self, deadline: Deadline, anchor: FrameType) -> None:
        self.deadline = deadline
        self._anchor = anchor
        self._retry_time = 0.0
        self._deferral_start: float | None = None
        self._location: tuple[FrameType, int] | None = None
        self._location_time = 0.0

    def get_delay(self) -> float:
        """Return the seconds until `should_interrupt` must be called."""
        return max(self.deadline.get_poll_delay(), self._retry_time - time.monotonic())

    def is_due(self) -> bool:
        return self.deadline.get_interrupt_delay() <= 0 and time.monotonic() >= self._retry_time

    def should_interrupt(self, top_frame: FrameType | None) -> bool:
        """Return whether to raise the interruption now, in the stack whose innermost frame is `top_frame`."""
        if top_frame is None or not self.is_due():
            return False
        kind = _classify_stack(top_frame, self._anchor)
        if kind is None:
            self._retry_time = time.monotonic() + _OFF_STACK_RETRY_SECONDS
            return False
        if kind != "user" and not self._is_blocked(top_frame, _MIN_BLOCKED_SECONDS[kind]):
            return False
        self._location = None
        self._deferral_start = None
        return True

    def _is_blocked(self, top_frame: FrameType, min_seconds: float) -> bool:
        now = time.monotonic()
        if self._location != (top_frame, top_frame.f_lasti):
            self._location = (top_frame, top_frame.f_lasti)
            self._location_time = now
        self._deferral_start = self._deferral_start or now
        return now - self._location_time >= min_seconds or now - self._deferral_start > _MAX_DEFERRAL_SECONDS


def _classify_stack(top_frame: FrameType, anchor: FrameType) -> _CodeKind | None:
    """Return the kind of code between `anchor` and `top_frame`, or None if `anchor` is not on the stack."""
    kind: _CodeKind = "internal" if _get_package(top_frame) == "agentwatch" else "user"
    frame: FrameType | None = top_frame
    while frame is not anchor:
        if frame is None:
            return None
        if frame.f_code in UNINTERRUPTIBLE_CODE:
            kind = "internal"
        elif kind == "user" and _get_package(frame) in _UNSAFE_PACKAGES:
            kind = "library"
        frame = frame.f_back
    return kind


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
