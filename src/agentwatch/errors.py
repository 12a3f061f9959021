"""The exceptions that agentwatch raises."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self

from agentwatch._records import Halt, Usage

STOPPED_BY_COMMAND = "The run was stopped with `agentwatch stop`"
RAISED_BY_APPLICATION = "The application raised"
# In a halt's message, text that a user supplied follows one of those explanations and a colon.
_BEFORE_USER_TEXT = re.compile(rf"({STOPPED_BY_COMMAND}|{RAISED_BY_APPLICATION} .*?): ")


def remove_user_text(message: str) -> str:
    """Return a halt's `message` without the text that a user supplied, such as the reason for a stop."""
    match = _BEFORE_USER_TEXT.match(message)
    return f"{match[1]}." if match else message


class ErrorReporter(Protocol):
    """Counts an internal error, and logs the first of each kind. It never raises."""

    def __call__(self, kind: str, message: str, error: BaseException | None = None) -> None: ...


@dataclass(frozen=True, slots=True)
class LastResult:
    """The outcome of one of the last steps before a halt.

    Attributes:
        seq: The step's sequence ID.
        name: The step's name.
        status: "ok", "error", "timeout" or "cancelled".
        value: The result. After pickling, a result that is not a string or number is its preview.
        preview: The masked and truncated text of the result.
    """

    seq: int
    name: str
    status: str
    value: Any = field(repr=False)
    preview: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        # Not every value can be pickled, and a halt must be: the preview replaces such a value.
        is_plain = self.value is None or type(self.value) in (str, bytes, int, float, bool)
        return LastResult, (
            self.seq,
            self.name,
            self.status,
            self.value if is_plain else self.preview,
            self.preview,
        )


@dataclass(frozen=True, slots=True)
class HaltedRun:
    """A snapshot of a run at the time of its halt.

    Attributes:
        id: The run's ID.
        name: The run's name.
        trace_id: The OpenTelemetry trace ID.
        cycles: The number of cycles.
        usage: The tokens and dollars, child runs included.
        last_results: The outcomes of the last five steps, oldest first.
    """

    id: str
    name: str
    trace_id: str
    cycles: int
    usage: Usage
    last_results: tuple[LastResult, ...]


class Halted(Exception):
    """A guard stopped the run. Every later step under that guard is refused.

    Args:
        message: What caused the halt.
        steps: The sequence IDs of the steps that show the cause.
        **details: Further values, by reason.

    Attributes:
        reason: "budget", "loop", "failures", "deadlock" or "stopped".
        run: A `HaltedRun`, or None if no guard raised the exception.
    """

    reason: ClassVar[str] = "stopped"

    def __init__(self, message: str, steps: Iterable[int] = (), **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.steps = list(steps)
        self.details = details
        self.run: HaltedRun | None = None

    def __str__(self) -> str:
        if self.run is None:
            return self.message
        return f"{self.message} To see what happened: agentwatch why {self.run.id}"

    def copy_for_raise(self) -> Self:
        """Return a copy of this exception to raise, so that threads do not share a traceback."""
        copy = type(self).__new__(type(self), *self.args)
        copy.__dict__.update(self.__dict__)
        copy.__cause__ = self.__cause__
        return copy

    def to_record(self) -> Halt:
        """Return the `Halt` record that the journal stores for this exception."""
        return Halt(self.reason, self.message, self.steps, self.details)


class BudgetExceeded(Halted):
    """A budget or the memory limit is exhausted, or a shared limit cannot be read.

    Attributes:
        closing: The return value of `on_exhausted`, if it did not raise a limit.
    """

    reason = "budget"
    closing: Any = None


class LoopDetected(Halted):
    """The run repeats itself without progress."""

    reason = "loop"

    @property
    def pattern(self) -> str:
        """The kind of loop, such as "repeat" or "cycle"."""
        return str(self.details.get("pattern", ""))

    @property
    def period(self) -> int:
        """The number of calls in one round of the loop."""
        return int(self.details.get("period", 0))


class TooManyFailures(Halted):
    """The number of consecutive failures has reached the limit of `guard.failures`."""

    reason = "failures"


class Deadlock(Halted):
    """Agents wait for each other in a cycle."""

    reason = "deadlock"


class Stopped(Halted):
    """`agentwatch stop` was used, the run was interrupted, or the enclosing step timed out."""

    reason = "stopped"


HALTS = {kind.reason: kind for kind in (BudgetExceeded, LoopDetected, TooManyFailures, Deadlock, Stopped)}


class StepTimeout(TimeoutError):
    """A step was interrupted or abandoned at its deadline. It may have taken effect."""


class ParseError(ValueError):
    """A model's answer does not contain the requested code, JSON or section."""
