"""Implements `guard.memory`, which halts a run whose process uses too much memory."""

from agentwatch import _events as events
from agentwatch._core.guard_operation import GuardSpec, SimpleGuardSpec
from agentwatch._guard_protocol import Guard, GuardResult, GuardWarning, StepInfo
from agentwatch._util import memory_usage, validation
from agentwatch.errors import BudgetExceeded

_WARNING_FRACTION = 0.7
_SAMPLE_INTERVAL_SECONDS = 0.002  # a sample costs about as much as a whole step


def memory(mb: float) -> GuardSpec[None]:
    """Warn when the process uses 70% of `mb` megabytes, and halt at the first step after it reaches `mb`.

    Args:
        mb: The memory limit of the whole process, in megabytes.

    Returns:
        A context manager and decorator, which raises `BudgetExceeded` at the limit.

    Raises:
        TypeError: `mb` is not a number.
        ValueError: `mb` is not finite and positive.
    """
    limit_mb = validation.validate_number("guard.memory(mb)", mb, zero=False)
    return SimpleGuardSpec("guard.memory", lambda: MemoryGuard(limit_mb))


class MemoryGuard(Guard):
    order = 0

    def __init__(self, limit_mb: float) -> None:
        self._limit_mb = limit_mb
        self._next_sample_time = 0.0
        self._last_seq = 0
        self._has_warned = False

    def before_step(self, step: StepInfo) -> GuardResult:
        if step.start_time < self._next_sample_time:
            return None
        self._next_sample_time = step.start_time + _SAMPLE_INTERVAL_SECONDS
        used_mb = round(memory_usage.get_memory_mb())
        if used_mb < self._limit_mb * _WARNING_FRACTION:
            return None
        steps = (self._last_seq,) if self._last_seq else ()
        usage_text = f"The process uses {used_mb:,} MB of memory"
        details = events.LimitDetails(unit="memory_mb", limit=self._limit_mb, used=used_mb)
        if used_mb >= self._limit_mb:
            return BudgetExceeded(f"{usage_text}; the limit is {self._limit_mb:,g} MB.", steps, **details)
        if self._has_warned:
            return None
        self._has_warned = True
        message = f"{usage_text}, and will be halted at {self._limit_mb:,g} MB."
        return GuardWarning("memory", message, steps, dict(details))

    def on_admitted(self, step: StepInfo) -> None:
        self._last_seq = step.seq or self._last_seq
