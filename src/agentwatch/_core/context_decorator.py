"""The base class of objects that are both decorators and context managers."""

from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, cast

from agentwatch._core import generators, unguarded_responses, wrappers
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.locking import lock
from agentwatch._core.operation import Operation
from agentwatch._core.with_statements import GENERATOR_FLAGS, find_with_frame
from agentwatch._util.tasks import get_task_id

type _Stack = tuple[Operation, _Stack | None]  # the innermost operation, and those around it
type _Owner = FrameType | int  # the generator with the `with` statement, or else the thread or task


def _get_owner(caller: FrameType) -> _Owner:
    return caller if caller.f_code.co_flags & GENERATOR_FLAGS else get_task_id()


class ReentrantContextDecorator[Handle]:
    """A decorator and a context manager. Each use, on any thread or task, creates its own operation."""

    def __init__(self) -> None:
        self._open_operations: dict[_Owner, _Stack] = {}

    def create_operation(self) -> Operation:
        """Return a new operation for a `with` statement."""
        raise NotImplementedError

    def decorate(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, wrapped so that each call runs in a new operation."""
        raise NotImplementedError

    def __call__[F: Callable[..., Any]](self, function: F, /) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self.decorate(function.__func__)))
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"agentwatch decorates functions and methods, not {function!r}")
        return cast(F, self.decorate(function))

    def __enter__(self) -> Handle:
        operation = self.create_operation()
        try:
            wrappers.open_operation(operation)
            return self._push_operation(operation)
        except BaseException as error:
            self._abort_entry(operation, error)
            raise

    @uninterruptible
    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        popped: list[Operation] = []
        try:
            self._pop_operation(popped).close(None, error)
        except BaseException as exit_error:
            (popped[0] if popped else self._pop_operation(popped)).recover_from_interrupt(exit_error)
            raise

    async def __aenter__(self) -> Handle:
        operation = self.create_operation()
        try:
            await wrappers.open_operation_async(operation)
            return self._push_operation(operation)
        except BaseException as error:
            self._abort_entry(operation, error)
            raise

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        popped: list[Operation] = []
        try:
            await self._pop_operation(popped).close_async(None, error)
        except BaseException as exit_error:
            (popped[0] if popped else self._pop_operation(popped)).recover_from_interrupt(exit_error)
            raise

    @uninterruptible
    def _push_operation(self, operation: Operation) -> Handle:
        handle: Handle = operation.get_handle()
        caller = find_with_frame()
        owner = _get_owner(caller)
        with lock:
            self._open_operations[owner] = operation, self._open_operations.get(owner)
        if owner is caller:
            generators.register_block(caller, operation)
        elif operation.covers_streams:
            unguarded_responses.watch_return_value(caller)
        return handle

    def _pop_operation(self, popped: list[Operation]) -> Operation:
        """Pop the exiting operation, and append it to `popped` so that an interrupt cannot discard it."""
        with lock:
            owner = self._find_exiting_owner()
            operation, outer = self._open_operations[owner]
            if isinstance(owner, FrameType):
                generators.unregister_block(owner, operation)
            if outer is None:
                del self._open_operations[owner]
            else:
                self._open_operations[owner] = outer
            popped.append(operation)
        return operation

    def _find_exiting_owner(self) -> _Owner:
        if len(self._open_operations) > 1:
            # A stream that `closing(stream)` resumes from `__exit__` looks like a context manager.
            for owner in (find_with_frame(known_frames=self._open_operations), get_task_id()):
                if owner in self._open_operations:
                    return owner
        # A context manager may exit in another task than it entered in.
        return next(reversed(self._open_operations))

    @uninterruptible
    def _abort_entry(self, operation: Operation, error: BaseException) -> None:
        if self._open_operations.get(_get_owner(find_with_frame()), (None,))[0] is operation:
            self._pop_operation([])
        operation.recover_from_interrupt(error)
