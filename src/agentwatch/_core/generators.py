"""Suspends and resumes the `with` blocks of a generator together with the generator.

A generator has no context of its own: it sets context variables in that of its consumer, and a web server may
resume it in a new context for each item. `sys.monitoring` reports each yield and resumption of the generators
that have opened a block, and the context is switched there.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType

from agentwatch._core import monitoring
from agentwatch._core.inheritance import rebuild_guards
from agentwatch._core.interrupts import uninterruptible
from agentwatch._core.operation import Operation
from agentwatch._core.state import ExecutionContext, get_context, set_context
from agentwatch._util.cpython.generators import is_await_event
from agentwatch._util.process_state import ProcessService, process_state


class _OpenBlocks(ProcessService, dict[FrameType, list[Operation]]):
    """The open `with` blocks of each generator, outermost first."""

    def after_fork_in_child(self) -> None:
        self.clear()


_open_blocks = process_state.register(_OpenBlocks())


class _ConsumerGuardsContext(ExecutionContext):
    """A generator's context: `outer`, extended by the guards of the consumer that last resumed it."""


def register_block(generator: FrameType, block: Operation) -> None:
    if monitoring.subscribe_to_events(generator.f_code, _CALLBACKS):
        _open_blocks.setdefault(generator, []).append(block)


def unregister_block(generator: FrameType, block: Operation) -> None:
    blocks = _open_blocks.get(generator, [])
    if block in blocks:
        blocks.remove(block)
    if not blocks:
        _open_blocks.pop(generator, None)


@uninterruptible
def _suspend_blocks(code: CodeType, _offset: int, value: object) -> None:
    if is_await_event(code, value):
        return
    if (blocks := _open_blocks.get(sys._getframe(1))) and not blocks[0].is_suspended:
        blocks[0].suspend()


@uninterruptible
def _resume_blocks(_code: CodeType, _offset: int, _error: BaseException | None = None) -> None:
    if (blocks := _open_blocks.get(sys._getframe(1))) and blocks[0].is_suspended:
        consumer = get_context()
        blocks[0].resume()
        for block in blocks[1:]:
            block.update_boundary_task()
            outermost = block.implicit_run or block
            outermost.outer_context = _add_consumer_guards(outermost.outer_context, consumer)
        set_context(_add_consumer_guards(get_context(), consumer))


def _add_consumer_guards(context: ExecutionContext, consumer: ExecutionContext) -> ExecutionContext:
    """Return `context` plus the guards that `consumer` has entered since the generator opened its block."""
    if type(context) is _ConsumerGuardsContext and context.outer is not None:
        context = context.outer
    added_scopes = [
        scope
        for scope in consumer.guards.scopes
        if scope.extend_guards
        and scope not in context.guards.scopes
        and not (scope.guard and scope.guard.is_per_run)
    ]
    if not added_scopes:
        return context
    guards = rebuild_guards(context.guards, [*added_scopes, *context.guards.scopes])
    return _ConsumerGuardsContext(context.run, context.step, guards, context.boundary, context)


_CALLBACKS: dict[int, Callable[..., None]] = {
    sys.monitoring.events.PY_YIELD: _suspend_blocks,
    sys.monitoring.events.PY_RESUME: _resume_blocks,
    sys.monitoring.events.PY_THROW: _resume_blocks,
}
