"""The public view of a `with` step."""

from typing import Any

from agentwatch._core.state import StepState


class StepHandle:
    """The target of `with watch_tool(...) as step`."""

    __slots__ = ("_step",)

    def __init__(self, step: StepState) -> None:
        self._step = step

    @property
    def seq(self) -> int:
        """The step's sequence ID."""
        return self._step.seq

    def output(self, value: Any, failed: bool = False) -> None:
        """Record the step's result.

        Args:
            value: The result, which is hashed and previewed when the block exits.
            failed: Whether the result is an error, such as a non-zero exit status.
        """
        self._step.result = value
        self._step.has_result = True
        self._step.is_marked_failed = bool(failed)
