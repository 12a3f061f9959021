"""A lock that threads and tasks can share, and that records its holders and wait times."""

from agentwatch import _events as events
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.state import current_context
from agentwatch._internal_errors import report_error
from agentwatch._util.process_state import process_state
from agentwatch.team._deadlock.semaphore import Mutex
from agentwatch.team._deadlock.wait import LockHolder
from agentwatch.team._options import validate_name, validate_timeout


class Lock:
    """A non-reentrant FIFO lock for the threads and tasks of one process. Use `with` or `async with`.

    Args:
        name: The name in records and error messages. Two locks with the same name are independent.

    Attributes:
        name: The sanitized `name` argument.

    Raises:
        TypeError, ValueError: `name` is not a non-empty string.
    """

    def __init__(self, name: str) -> None:
        self.name = validate_name("name", name)
        self._mutex = Mutex(self.name)

    def __repr__(self) -> str:
        return f"<Lock {self.name}: {f'held by {self.holder}' if self.holder else 'free'}>"

    @property
    def holder(self) -> str | None:
        """The name of the agent that holds the lock, or None if the lock is free."""
        holder = self._mutex.holder
        return holder.agent if holder else None

    def acquire(self, blocking: bool = True, timeout: float | None = None) -> bool:
        """Acquire the lock, blocking the calling thread while it is held.

        Args:
            blocking: If false, return immediately and ignore `timeout`.
            timeout: The maximum wait in seconds. None and -1 mean no limit.

        Returns:
            Whether the lock was acquired.

        Raises:
            Deadlock: The caller was chosen as the victim of a deadlock.
            Halted: The caller was halted while it had to wait.
            TypeError, ValueError: `timeout` is invalid.
        """
        start_time = process_state.clock.monotonic()
        previous_holder = self._mutex.holder
        is_acquired = self._mutex.acquire(validate_timeout(None if timeout == -1 else timeout, blocking))
        return self._record_acquisition(is_acquired, start_time, previous_holder)

    async def acquire_async(self, timeout: float | None = None) -> bool:
        """Acquire the lock, suspending the calling task while it is held.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            Whether the lock was acquired.

        Raises:
            Deadlock: The caller was chosen as the victim of a deadlock.
            Halted: The caller was halted while it had to wait.
            TypeError, ValueError: `timeout` is invalid.
        """
        start_time = process_state.clock.monotonic()
        previous_holder = self._mutex.holder
        is_acquired = await self._mutex.acquire_async(validate_timeout(timeout))
        return self._record_acquisition(is_acquired, start_time, previous_holder)

    def release(self) -> None:
        """Release the lock, and grant it to the first waiter.

        Raises:
            RuntimeError: The lock is not held.
        """
        self._mutex.release()

    def __enter__(self) -> None:
        self.acquire()

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        self._mutex.release()

    async def __aenter__(self) -> None:
        await self.acquire_async()

    async def __aexit__(self, *_: object) -> None:
        self._mutex.release()

    def locked(self) -> bool:
        """Return True if the lock is held, as `threading.Lock.locked` does."""
        return self._mutex.permit_count <= 0

    def _record_acquisition(
        self, is_acquired: bool, start_time: float, previous_holder: LockHolder | None
    ) -> bool:
        """Set the holder if `is_acquired`, record the "lock" event, and return `is_acquired`."""
        try:
            wait_seconds = round(process_state.clock.monotonic() - start_time, 6)
            details: events.LockDetails = {"name": self.name, "waited": wait_seconds}
            if is_acquired:
                details["holder"] = self._mutex.set_holder().agent
            if previous_holder is not None:
                details["behind"] = previous_holder.agent
            context = current_context.get()
            if context.run is not None:
                context.run.record_event(events.LOCK, details, step=context.step)
        except Exception as error:
            report_error("record", "The use of a lock could not be recorded; it works as usual.", error)
        except BaseException:  # after Ctrl-C or a timeout, the caller cannot release the lock
            if is_acquired:
                self._mutex.release()
            raise
        return is_acquired
