"""Selects the calls and messages that get a fault.

Each decision has its own random generator, seeded with the identity of the call. It therefore depends neither
on thread scheduling nor on which other faults are enabled.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, NamedTuple, TypedDict, Unpack, cast

from agentwatch import _events as events
from agentwatch._core import wrappers
from agentwatch._core.context_decorator import ReentrantContextDecorator
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.locking import lock
from agentwatch._core.middleware import Body, BodyInterceptor, MiddlewareFactory
from agentwatch._core.operation import Operation
from agentwatch._core.run_operation import RunOperation
from agentwatch._core.scopes import GuardScope
from agentwatch._core.state import RunState, current_context, get_runtime
from agentwatch._core.step import Step
from agentwatch._guard_protocol import Guard, StepInfo
from agentwatch._internal_errors import warn_once
from agentwatch._replay.replay import ReplayMiddleware
from agentwatch._util import validation
from agentwatch.testing import _injection
from agentwatch.testing._injection import InjectedFault
from agentwatch.testing._names import Names, resolve_names

type FaultTrigger = float | Iterable[int]  # a rate, or sequence IDs
_CALL_FAULTS = ("hangs", "errors", "rate_limits", "garbled")  # the first one drawn applies
_MESSAGE_FAULTS = ("lost", "doubled", "reordered")


class FaultOptions(TypedDict, total=False):
    latency: FaultTrigger
    errors: FaultTrigger
    rate_limits: FaultTrigger
    hangs: FaultTrigger
    garbled: FaultTrigger
    lost: FaultTrigger
    doubled: FaultTrigger
    reordered: FaultTrigger
    only: Names  # names of steps, or "tool", "llm" and "message"
    delay: float  # seconds that latency adds, and the maximum delay of a reordered message
    hang_for: float
    error: Callable[[], BaseException]  # creates the exception for `errors`


class Fault(NamedTuple):
    """One injected fault.

    Attributes:
        kind: The option that enabled it, such as "errors".
        seq: The sequence ID of the step.
        name: The name of the step.
    """

    kind: str
    seq: int
    name: str


@dataclass(frozen=True, slots=True)
class FaultPlan:
    triggers: dict[str, float | frozenset[int]]
    only: Collection[str]
    delay: float
    hang_for: float
    error: Callable[[], BaseException] | None


def build_plan(options: FaultOptions) -> FaultPlan:
    """Return the validated form of `options`. Raise TypeError or ValueError for an invalid option."""
    values: dict[str, Any] = dict(options)
    for name in values.keys() - FaultOptions.__annotations__:
        raise TypeError(
            f"There is no fault option {name!r}. There are: {', '.join(FaultOptions.__annotations__)}"
        )
    kinds = ("latency", *_CALL_FAULTS, *_MESSAGE_FAULTS)
    return FaultPlan(
        {kind: _parse_trigger(kind, values[kind]) for kind in kinds if kind in values},
        resolve_names("only", values.get("only", ())),
        validation.validate_number("delay", values.get("delay", 0.1)),
        validation.validate_number("hang_for", values.get("hang_for", 60)),
        validation.validate_callable("error", values.get("error")),
    )


def _parse_trigger(kind: str, value: Any) -> float | frozenset[int]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return frozenset(validation.validate_int(f"A step in {kind}=", seq, 1) for seq in value)
    if (type(value) is int and value == 0) or (isinstance(value, float) and 0 <= value <= 1):
        return float(value)
    raise ValueError(f"{kind}= is a rate from 0.0 to 1.0, or a list of steps such as [3], not {value!r}")


class Faults(Guard):
    """A fault injection in progress, which `with testing.faults(...) as faults` binds.

    Attributes:
        seed: The seed that reproduces these faults.
        injected: The faults that have been injected so far.
    """

    def __init__(self, plan: FaultPlan, seed: int, has_explicit_seed: bool) -> None:
        self.seed = seed
        self.injected: list[Fault] = []
        self.runs: list[RunState] = []  # the top-level runs that have ended
        self._plan = plan
        self._has_explicit_seed = has_explicit_seed
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._unmatched_names = set(plan.only)
        self._delayed_messages: dict[str, tuple[Body, threading.Timer]] = {}

    def after_step(self, step: StepInfo) -> None:
        """Append the run of `step` to `runs` if `step` is an explicit root run."""
        if isinstance(step, RunOperation) and step.run.parent is None and not step.run.start_record.lone:
            self.runs.append(step.run)

    def wrap_body(self, step: Step, body: Body) -> Body:
        """Return `body` with fault injection added, or unchanged if `step` is not targeted."""
        # A client's call inside a watched function is merged into its step, and gets no second fault.
        outer_steps = getattr(step, "chain", [])[1:]
        if not self._is_targeted(step) or any(map(self._is_targeted, outer_steps)):
            return body
        replay = step.find_middleware(ReplayMiddleware)
        if replay is not None and replay.has_recorded_faults:
            return body
        if step.kind == "message":
            return lambda: self._deliver_message(step, body)
        if step.kind not in ("tool", "llm"):
            return body
        key = self._create_random_key(step)
        attempts = iter(range(2**62))
        return _injection.wrap_body(step, body, lambda: self._draw_attempt_fault(step, key, next(attempts)))

    def _is_targeted(self, step: Step) -> bool:
        only = self._plan.only
        self._unmatched_names -= {step.name, step.kind}
        return not only or step.name in only or step.kind in only

    def _create_random_key(self, step: Step) -> tuple[object, ...]:
        run = step.run
        # Jobs in a thread pool start in any order, so their arguments identify them.
        input_hash = step.input.hash if step.kind != "message" and step.thread_id != run.thread_id else ""
        key = (
            self.seed if self._has_explicit_seed else run.tree.seed,
            run.name,
            step.kind,
            step.name,
            input_hash,
        )
        with lock:
            self._counts[key] += 1
            return (*key, self._counts[key])

    def _draw_fault(self, kind: str, step: Step, key: tuple[object, ...], attempt: int) -> bool:
        """Return whether this attempt of `step` gets the fault `kind`, and record the fault if it does."""
        trigger = self._plan.triggers.get(kind)
        if isinstance(trigger, frozenset):
            is_injected = step.seq in trigger and attempt == 0
        else:
            is_injected = trigger is not None and Random(repr((*key, attempt, kind))).random() < trigger
        if is_injected:
            self.injected.append(Fault(kind, step.seq, step.name))
            step.run.record_event(
                events.FAULT, cast(events.FaultDetails, {"fault": kind, "seed": key[0]}), step=step
            )
        return is_injected

    def _draw_attempt_fault(self, step: Step, key: tuple[object, ...], attempt: int) -> InjectedFault:
        plan = self._plan
        seconds = plan.delay if self._draw_fault("latency", step, key, attempt) else 0
        fault = next((kind for kind in _CALL_FAULTS if self._draw_fault(kind, step, key, attempt)), "")
        return InjectedFault(
            plan.hang_for if fault == "hangs" else seconds, fault, Random(repr((*key, attempt))), plan.error
        )

    def _deliver_message(self, step: Step, deliver: Body) -> None:
        key = self._create_random_key(step)
        fault = next((kind for kind in _MESSAGE_FAULTS if self._draw_fault(kind, step, key, 0)), "")
        # Otherwise it precedes the delayed one.
        if fault == "reordered" and step.name not in self._delayed_messages:
            timer = threading.Timer(self._plan.delay, self._deliver_delayed_message, [step.name])
            timer.daemon = True
            self._delayed_messages[step.name] = deliver, timer
            timer.start()
        elif fault != "lost":
            for _ in range(2 if fault == "doubled" else 1):
                deliver()
            self._deliver_delayed_message(step.name)

    def _deliver_delayed_message(self, name: str) -> None:
        entry = self._delayed_messages.pop(name, None)
        if entry is not None:
            deliver, timer = entry
            timer.cancel()
            deliver()

    def close(self) -> None:
        """Deliver the delayed messages, and warn about each name in `only` that matched no step."""
        for name in list(self._delayed_messages):
            self._deliver_delayed_message(name)
        if self._unmatched_names:  # a misspelled name would let the test pass without a fault
            warn_once(
                "only",
                f"No step was named {' or '.join(sorted(self._unmatched_names))}, which only= asks for.",
            )


_STEP_KINDS = ("tool", "llm", "delivery")


class _FaultsOperation(Operation):
    def __init__(self, plan: FaultPlan, seed: int | None) -> None:
        self._plan = plan
        self._seed = seed

    @uninterruptible
    def open(self) -> None:
        outer = current_context.get()
        runtime = get_runtime()
        runtime.start_services(instrument=True)
        run_seed = outer.run.tree.seed if outer.run else None
        seeds = self._seed, run_seed, outer.guards.seed, runtime.settings.seed
        seed = next(
            (candidate for candidate in seeds if candidate is not None), runtime.random.getrandbits(32)
        )
        faults = self._faults = Faults(self._plan, seed, self._seed is not None)
        factory = MiddlewareFactory(
            400, lambda step: BodyInterceptor(partial(faults.wrap_body, step)), _STEP_KINDS
        )
        middleware = (*outer.guards.middleware, factory)
        self.enter_context(
            outer.create_child(outer.guards.with_scope(GuardScope(faults), middleware=middleware, seed=seed))
        )

    def get_handle(self) -> Faults:
        return self._faults

    def close(self, result: Any, error: BaseException | None) -> Any:
        if self.is_entered:
            self.exit_context()
            self._faults.close()
            if isinstance(error, Exception) and self._faults.injected:
                error.add_note(f"Faults were injected. To get the same ones: seed={self._faults.seed}")
        return result


class FaultsContext(ReentrantContextDecorator[Faults]):
    def __init__(self, plan: FaultPlan, seed: int | None) -> None:
        super().__init__()
        self._plan = plan
        self._seed = seed

    def create_operation(self) -> Operation:
        return _FaultsOperation(self._plan, self._seed)

    def decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return wrappers.wrap_function(function, lambda *_: self.create_operation())


def faults(seed: int | None = None, **options: Unpack[FaultOptions]) -> FaultsContext:
    """Return a context manager and decorator that injects faults into the calls and messages inside it.

    Args:
        seed: The random seed, which the runs inside record. By default, each run's own seed is used.
        **options: `latency`, `errors`, `rate_limits`, `hangs`, `garbled`, `lost`, `doubled` and `reordered`
            each take a rate from 0.0 to 1.0, or a list of sequence IDs. `only` restricts the faults to step
            names or kinds. `delay` and `hang_for` are durations in seconds. `error` creates the exception
            that `errors` raises.

    Returns:
        A context manager that binds a `Faults`.

    Raises:
        TypeError: An option is unknown or has the wrong type.
        ValueError: An option is out of range.
    """
    return FaultsContext(build_plan(options), None if seed is None else validation.validate_int("seed", seed))
