"""Implements `guard.rate`, which delays calls that would exceed a rate limit."""

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary, ref

from agentwatch._core.guard_operation import GuardSpec
from agentwatch._core.scopes import ActiveGuards, GuardScope
from agentwatch._core.step_options import StepOptions
from agentwatch._guard_protocol import Guard, GuardResult, RetryLater, StepInfo
from agentwatch._internal_errors import report_error
from agentwatch._payloads import build_payload
from agentwatch._util import validation
from agentwatch._util.process_state import ProcessService, process_state
from agentwatch.guard._shared import BackendUnreachableError, IfUnreachable, SharingOptions, validate_sharing
lazy from agentwatch.guard._shared.rate import SharedRateLimiter

type KeyOption = str | Callable[[str, Any], Hashable] | None

_STEP_KINDS = ("llm", "tool")
_MIN_KEYS_FOR_EVICTION = 64
_MAX_STAGGERED_KEYS = 1000
_MAX_STAGGERED_DELAY_SECONDS = 0.25


def rate(
    calls: int,
    per: float = 60,
    *,
    key: KeyOption = None,
    only: Literal["llm", "tool"] | None = None,
    burst: bool = False,
    name: str | None = None,
    if_unreachable: IfUnreachable = "refuse",
) -> GuardSpec[None]:
    """Allow at most `calls` LLM and tool calls to start in any `per` seconds, and delay the others.

    The count lasts for the process, not for one entry of the guard.

    Args:
        calls: The maximum number of calls in one period.
        per: The length of the period, in seconds.
        key: The name of a separate count, or a function that computes it from a step's name and arguments.
        only: The only kind of step that counts. By default, both kinds count.
        burst: Whether calls start immediately until the limit is reached. By default they are evenly spaced.
        name: The name under which all processes that use the same store or Redis server share the limit.
        if_unreachable: Whether to "refuse" or "allow" calls while a named limit cannot be read.

    Returns:
        A context manager and decorator.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or `if_unreachable` is "allow" without a `name`.
    """
    if key is not None and not callable(key):
        validation.validate_string("guard.rate(key)", key)
    calls = validation.validate_int("guard.rate(calls)", calls, 1)
    per = validation.validate_number("guard.rate(per)", per, zero=False)
    if only is not None:
        validation.validate_choice("guard.rate(only)", only, _STEP_KINDS)
    sharing = validate_sharing("guard.rate", name, if_unreachable)
    limit = RateLimit(calls, float(per), validation.validate_bool("guard.rate(burst)", burst))
    return _RateSpec(limit, key, _STEP_KINDS if only is None else (only,), sharing)


class RateLimit(NamedTuple):
    calls: int
    period_seconds: float
    burst: bool

    @property
    def window(self) -> tuple[int, float]:
        """The capacity of the sliding window that enforces this limit, and its length in seconds."""
        return (self.calls, self.period_seconds) if self.burst else (1, self.period_seconds / self.calls)


class _WaiterStagger:
    """Staggers the wake-up times of waiters, since only one of them can acquire the next permit."""

    def __init__(self, limit: RateLimit) -> None:
        self._interval_seconds = limit.period_seconds / limit.calls
        self._waiter_counts: dict[Hashable, int] = {}  # since the last admitted call

    def stagger_delay(self, key: Hashable, seconds: float) -> float:
        """Return `seconds`, plus one interval for each earlier waiter on `key` if the delay is short."""
        if seconds > _MAX_STAGGERED_DELAY_SECONDS:
            return seconds
        if len(self._waiter_counts) > _MAX_STAGGERED_KEYS:
            self._waiter_counts.clear()
        waiter_count = self._waiter_counts.get(key, 0)
        self._waiter_counts[key] = waiter_count + 1
        return seconds + waiter_count * self._interval_seconds

    def reset_key(self, key: Hashable) -> None:
        self._waiter_counts.pop(key, None)


class KeyedRateLimiter:
    """Enforces one rate limit in this process, with a sliding window for each key."""

    def __init__(self, limit: RateLimit) -> None:
        self._capacity, self._window_seconds = limit.window
        self._expiry_times: dict[Hashable, deque[float]] = {}  # of the acquired permits, oldest first
        self._stagger = _WaiterStagger(limit)
        self._last_step: ref[StepInfo] | None = None
        self._last_step_keys: set[Hashable] = set()
        self._eviction_threshold = _MIN_KEYS_FOR_EVICTION

    def get_delay(self, key: Hashable, now: float) -> float:
        """Return the seconds from `now` until a permit for `key` is available, without acquiring it."""
        expiry_times = self._expiry_times.get(key, deque())
        while expiry_times and expiry_times[0] <= now:
            expiry_times.popleft()
        if len(expiry_times) < self._capacity:
            return 0
        return self._stagger.stagger_delay(key, expiry_times[0] - now)

    def acquire_permit(self, key: Hashable, now: float) -> None:
        if key not in self._expiry_times:
            if len(self._expiry_times) >= self._eviction_threshold:
                self._evict_idle_keys(now)
            self._expiry_times[key] = deque()
        expiry_times = self._expiry_times[key]
        if len(expiry_times) < self._capacity:  # under enforce=False, a step can be admitted over the limit
            expiry_times.append(now + self._window_seconds)
        self._stagger.reset_key(key)

    def acquire_permit_once(self, key: Hashable, now: float, step: StepInfo) -> None:
        """Acquire one permit for `step`, although nested guards that share `key` call this consecutively."""
        if self._last_step is None or self._last_step() is not step:
            self._last_step = ref(step)
            self._last_step_keys = set()
        if key not in self._last_step_keys:
            self._last_step_keys.add(key)
            self.acquire_permit(key, now)

    def _evict_idle_keys(self, now: float) -> None:
        self._expiry_times = {
            key: times for key, times in self._expiry_times.items() if times and times[-1] > now
        }
        self._eviction_threshold = max(2 * len(self._expiry_times), _MIN_KEYS_FOR_EVICTION)


class _RateState(ProcessService):
    """The state of `guard.rate` that outlives one entry of the guard."""

    def __init__(self) -> None:
        self.limiters: dict[RateLimit, KeyedRateLimiter] = {}
        self.shared_staggers: dict[str, _WaiterStagger] = {}  # by limiter ID
        # The time at which a step acquired each shared permit, by limiter ID and key hash.
        self.shared_permits: WeakKeyDictionary[StepInfo, dict[tuple[str, str], float]] = WeakKeyDictionary()

    def reset(self) -> None:
        self.limiters.clear()
        self.shared_staggers.clear()


_state = process_state.register(_RateState())


class _BaseRateGuard(Guard):
    """Selects the steps that need a permit, and computes their keys."""

    sees_requests = True

    def __init__(
        self, compute_key: Callable[[StepInfo], Hashable], kinds: tuple[str, ...], tool_name: str
    ) -> None:
        self._compute_key = compute_key
        self._kinds = kinds
        self._tool_name = tool_name  # if not empty, the only tool that counts
        self._open_steps: set[StepInfo] = set()

    def applies_to(self, step: StepInfo) -> bool:
        if step.kind == "request":
            return "llm" in self._kinds and bool((step.details or {}).get("retry"))
        if step.kind == "tool" and self._tool_name not in ("", step.name):
            return False
        return step.kind in self._kinds and step.part_of not in self._open_steps

    def prepare_step(self, step: StepInfo) -> None:
        if self.applies_to(step):
            self._get_key(step)

    def after_step(self, step: StepInfo) -> None:
        self._open_steps.discard(step)

    def _get_key(self, step: StepInfo) -> Hashable:
        owner = step.part_of if step.part_of and step.part_of in self._open_steps else step
        keys = owner.rate_keys = owner.rate_keys or {}
        if self not in keys:
            keys[self] = self._compute_key(owner)
        return keys[self]


class _LocalRateGuard(_BaseRateGuard):
    order = 3

    def __init__(
        self,
        limit: RateLimit,
        compute_key: Callable[[StepInfo], Hashable],
        kinds: tuple[str, ...],
        tool_name: str,
    ) -> None:
        super().__init__(compute_key, kinds, tool_name)
        self._limiter = _state.limiters.get(limit) or _state.limiters.setdefault(
            limit, KeyedRateLimiter(limit)
        )

    def before_step(self, step: StepInfo) -> RetryLater | None:
        if not self.applies_to(step):
            return None
        delay = self._limiter.get_delay(self._get_key(step), process_state.clock.monotonic())
        return RetryLater(delay) if delay else None

    def on_admitted(self, step: StepInfo) -> None:
        if self.applies_to(step):
            self._limiter.acquire_permit_once(self._get_key(step), process_state.clock.monotonic(), step)
            if step.kind == "llm":
                self._open_steps.add(step)


class _SharedRateGuard(_BaseRateGuard):
    is_remote = True
    order = -1  # before shared budgets, or each poll for a permit would charge and refund them

    def __init__(
        self,
        sharing: SharingOptions,
        limit: RateLimit,
        compute_key: Callable[[StepInfo], Hashable],
        kinds: tuple[str, ...],
        tool_name: str,
    ) -> None:
        super().__init__(compute_key, kinds, tool_name)
        self._limiter = SharedRateLimiter(sharing, tuple(limit), *limit.window)
        if len(_state.shared_staggers) > _MAX_STAGGERED_KEYS:
            _state.shared_staggers.clear()
        self._stagger = _state.shared_staggers.setdefault(self._limiter.id, _WaiterStagger(limit))

    def before_step(self, step: StepInfo) -> GuardResult | RetryLater:
        if not self.applies_to(step):
            return None
        key_hash = build_payload(self._get_key(step), False).hash
        permit_id = (self._limiter.id, key_hash)
        owner = step.part_of if step.kind == "llm" and step.part_of else step
        if any(permit_id in _state.shared_permits.get(holder, ()) for holder in (step, owner)):
            return None  # a nested guard with the same limit has acquired it
        try:
            delay, backend_time = self._limiter.try_acquire_permit(key_hash)
        except BackendUnreachableError as error:
            return self._limiter.outage_policy.build_result(error)
        if delay:
            return RetryLater(self._stagger.stagger_delay(key_hash, delay))
        self._stagger.reset_key(key_hash)
        _state.shared_permits.setdefault(step, {})[permit_id] = backend_time
        if step.kind == "llm":
            self._open_steps.add(step)
        return None

    def rollback(self, step: StepInfo) -> None:
        self._open_steps.discard(step)
        permits = _state.shared_permits.get(step, {})
        for limiter_id, key_hash in list(permits):
            if limiter_id == self._limiter.id:
                self._limiter.release_permit(key_hash, permits.pop((limiter_id, key_hash)))


class _RateSpec(GuardSpec[None]):
    label = "guard.rate"

    def __init__(
        self, limit: RateLimit, key: KeyOption, kinds: tuple[str, ...], sharing: SharingOptions | None
    ) -> None:
        super().__init__()
        self._limit = limit
        self._key = key
        self._kinds = kinds
        self._sharing = sharing

    def extend_guards(
        self, outer: ActiveGuards, scope: GuardScope, stacked_on: StepOptions | None
    ) -> ActiveGuards:
        if scope.guard is None and outer.virtual_clock is None:  # a replay is never rate limited
            if stacked_on is None:
                scope.guard = self._create_guard(self._kinds, "")
            else:
                scope.guard = self._create_guard((stacked_on.kind,), stacked_on.name)
        return outer.with_scope(scope)

    def _create_guard(self, kinds: tuple[str, ...], tool_name: str) -> Guard:
        if self._sharing is None:
            compute_key = partial(self._compute_key, default_key=(kinds, tool_name))
            return _LocalRateGuard(self._limit, compute_key, kinds, tool_name)
        compute_key = partial(self._compute_key, default_key="")
        return _SharedRateGuard(self._sharing, self._limit, compute_key, kinds, tool_name)

    def _compute_key(self, step: StepInfo, default_key: Hashable) -> Hashable:
        if not callable(self._key):
            return self._key or default_key
        try:
            key = self._key(step.name, step.arguments)
            hash(key)
        except Exception as error:
            report_error("callback", "The key= of guard.rate failed; such calls share one limit.", error)
            return default_key
        return key
