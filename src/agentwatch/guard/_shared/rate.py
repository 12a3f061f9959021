"""Enforces a rate limit across processes, on the backend's clock."""

from collections.abc import Callable
from contextlib import suppress

from agentwatch._core import background_io
from agentwatch.guard._shared import BackendUnreachableError, SharingOptions, clients
from agentwatch.guard._shared.states import RateState


class SharedRateLimiter:
    def __init__(
        self, sharing: SharingOptions, limit_options: tuple[object, ...], capacity: int, window_seconds: float
    ) -> None:
        """Share permits with every limiter that has the same name and `limit_options`."""
        settings = clients.get_active_settings()
        self._address = clients.get_address(settings)
        clients.get_client(self._address)  # raises ImportError now if the redis package is missing
        self._capacity = capacity
        self._window_seconds = window_seconds
        self.id = clients.build_key("rate", sharing.name, *limit_options)
        self.outage_policy = clients.OutagePolicy("rate", sharing, settings)

    def try_acquire_permit(self, key_hash: str) -> tuple[float, float]:
        """Return the seconds until a permit is available (0 if one was acquired), and the backend's time."""
        result = (0.0, 0.0)

        def acquire_permit(state: RateState, now: float) -> None:
            nonlocal result
            result = (state.try_acquire_permit(key_hash, now, self._capacity, self._window_seconds), now)

        self._update_state(key_hash, acquire_permit, is_optional=self.outage_policy.allows_steps)
        return result

    def release_permit(self, key_hash: str, acquire_time: float) -> None:
        """Release the permit acquired at `acquire_time`. If the backend is unreachable, it expires unused."""

        def remove_permit(state: RateState, now: float) -> None:
            state.release_permit(key_hash, acquire_time, self._window_seconds)

        def update_backend() -> None:
            with suppress(BackendUnreachableError):
                self._update_state(key_hash, remove_permit, is_optional=True)

        background_io.run_blocking_call(update_backend)

    def _update_state(
        self, key_hash: str, mutate: Callable[[RateState, float], None], *, is_optional: bool
    ) -> None:
        # Keys are sharded over 256 entries. Each update evicts the entry's idle keys, so no sweep is needed.
        shard_key = f"{self.id}-{key_hash[-2:]}"
        client = clients.get_client(self._address)
        with client.lock_key(shard_key, is_optional=is_optional):
            client.update_state(shard_key, RateState, mutate)
