"""The middleware that gives each attempt at a step its own deadline."""

from typing import Any, NamedTuple

from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.middleware import Body, MiddlewareFactory, StepMiddleware
from agentwatch._core.scopes import HaltBoundary
from agentwatch._core.state import StepState, set_context
from agentwatch._core.step import Step
from agentwatch._records import StepEnd
from agentwatch.guard._timeout.deadline import Deadline
from agentwatch.guard._timeout.timer import Timer

TIMEOUT_ORDER = 200


class TimeoutPolicy(NamedTuple):
    """The options of a `guard.timeout`, or of one step. None means that the option was not given."""

    seconds: float | None
    in_place: bool | None


NO_TIMEOUT = TimeoutPolicy(None, None)


class TimeoutMiddleware(StepMiddleware):
    timer: Timer | None = None  # of the current attempt

    def __init__(self, step: Step, seconds: float) -> None:
        self._step = step
        self.seconds = seconds

    def call(self, body: Body) -> Any:
        return self._start_attempt().call(body)

    async def call_async(self, body: Body) -> Any:
        is_stream = self._step.callable_kind == "async_generator"
        return await self._start_attempt().call_async(body, is_stream=is_stream)

    def fetch_item(self, body: Body) -> Any:
        return body() if self.timer is None else self.timer.call(body)

    async def fetch_item_async(self, body: Body) -> Any:
        return await (body() if self.timer is None else self.timer.call_async(body, is_stream=True))

    def enter_block(self) -> None:
        self._start_attempt().start_block()

    def exit_block(self, error: BaseException | None) -> BaseException | None:
        return None if self.timer is None else self.timer.stop(error)

    def amend_record(self, record: StepEnd) -> None:
        if self.timer is not None and self.timer.is_late:
            record.details = (record.details or {}) | {"late": True}

    def close(self) -> None:
        if self.timer is not None:
            self.timer.close()
            self.timer = None

    @uninterruptible
    def _start_attempt(self) -> Timer:
        self.close()
        step = self._step
        guards = step.context.guards
        is_enforced = step.run.runtime.settings.enforce
        outer_deadlines = tuple([scope for scope in guards.scopes if type(scope) is Deadline])
        deadline = Deadline(self.seconds, step.seq, step.name, outer_deadlines, is_enforced=is_enforced)
        boundary = HaltBoundary()
        set_context(step.context.create_child(guards.with_scope(deadline), boundary))
        in_place = (step.options.policies.get(TimeoutPolicy) or NO_TIMEOUT).in_place
        if in_place is None:
            in_place = (guards.policies.get(TimeoutPolicy) or NO_TIMEOUT).in_place is not False
        self.timer = Timer(deadline, step, boundary, in_place=in_place, is_enforced=is_enforced)
        return self.timer


def resolve_timeout(step: Step) -> float | None:
    """Return the shorter of the step's own timeout and that of its guards, in seconds, or None."""
    own = step.options.policies.get(TimeoutPolicy)
    inherited = step.context.guards.policies.get(TimeoutPolicy)
    if own is None or own.seconds is None:
        return None if inherited is None else inherited.seconds
    return (
        own.seconds if inherited is None or inherited.seconds is None else min(own.seconds, inherited.seconds)
    )


def get_timeout(step: StepState) -> float | None:
    """Return the timeout that applies to the open `step`, in seconds, or None."""
    middleware = step.find_middleware(TimeoutMiddleware)
    return None if middleware is None else middleware.seconds


def get_timer(step: StepState) -> Timer | None:
    """Return the timer of the current attempt at `step`, or None."""
    middleware = step.find_middleware(TimeoutMiddleware)
    return None if middleware is None else middleware.timer


def _create_middleware(step: Step) -> TimeoutMiddleware | None:
    if not (step.options.policies or step.context.guards.policies):
        return None
    seconds = resolve_timeout(step)
    return None if seconds is None else TimeoutMiddleware(step, seconds)


TOOL_TIMEOUT = MiddlewareFactory(TIMEOUT_ORDER, _create_middleware, ("tool",))
