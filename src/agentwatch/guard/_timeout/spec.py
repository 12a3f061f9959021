"""Implements `guard.timeout`, which sets the timeout policy of the steps in its scope."""

from agentwatch._core.guard_operation import GuardSpec
from agentwatch._core.scopes import ActiveGuards, GuardScope
from agentwatch._util import validation
from agentwatch.guard._timeout.middleware import NO_TIMEOUT, TimeoutPolicy


class _TimeoutSpec(GuardSpec[None]):
    label = "guard.timeout"

    def __init__(self, seconds: float, in_place: bool) -> None:
        super().__init__()
        self._seconds = seconds
        self._in_place = in_place

    def extend_guards(self, outer: ActiveGuards, scope: GuardScope, stacked_on: object) -> ActiveGuards:
        outer_seconds = (outer.policies.get(TimeoutPolicy) or NO_TIMEOUT).seconds
        policy = TimeoutPolicy(min(self._seconds, outer_seconds or self._seconds), self._in_place)
        return outer.with_scope(scope).with_policy(policy)


def timeout(seconds: float, *, in_place: bool = True) -> GuardSpec[None]:
    """Limit each step, and the interval between the items of each stream, to `seconds`.

    A step that is interrupted raises `StepTimeout`. One that cannot be interrupted, such as a database call
    on a worker thread, returns its result and is recorded as late.

    Args:
        seconds: The timeout of each attempt at a step. Of nested timeouts, the shortest applies.
        in_place: If False, each sync step runs on a new thread, which is abandoned at the deadline.

    Returns:
        A context manager and decorator.

    Raises:
        TypeError: `seconds` is not a number, or `in_place` is not a bool.
        ValueError: `seconds` is not finite and positive.
    """
    return _TimeoutSpec(
        validation.validate_number("guard.timeout(seconds)", seconds, zero=False),
        validation.validate_bool("in_place", in_place),
    )
