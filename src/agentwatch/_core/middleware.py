"""The extension point for features that wrap the call of a step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from agentwatch._records import StepEnd

type Body = Callable[[], Any]


class StepMiddleware:
    """Base class of middleware that wraps one step.

    An instance is created after the step's start is recorded. Subclasses override the hooks they need.
    """

    def wrap_body(self, body: Body) -> Body:
        """Return the callable that replaces `body`, the user's function. It runs inside every `call` hook."""
        return body

    def call(self, body: Body) -> Any:
        """Return the result of `body`, which calls a sync step or fetches its generator's first item."""
        return body()

    async def call_async(self, body: Body) -> Any:
        """Return the awaited result of `body`: an async step, or the fetch of its generator's first item."""
        return await body()

    def fetch_item(self, body: Body) -> Any:
        """Return the result of `body`, which fetches a subsequent item of a sync stream."""
        return body()

    async def fetch_item_async(self, body: Body) -> Any:
        """Return the awaited result of `body`, which fetches a subsequent item of an async stream."""
        return await body()

    def enter_block(self) -> None:
        """Run before the body of a `with` step, which cannot be wrapped."""

    def exit_block(self, error: BaseException | None) -> BaseException | None:
        """Run after the body of a `with` step. Return an exception to raise in place of `error`, or None."""
        return None

    def on_chunk(self, chunk: Any) -> None:
        """Handle `chunk`, one chunk of a model's streamed response."""

    def on_end(self, error: BaseException | None) -> None:
        """Handle the end of the step, before its end record is built. `error` is its exception, or None."""

    def amend_record(self, record: StepEnd) -> None:
        """Modify the end record `record` in place before it is written."""

    def close(self) -> None:
        """Release resources. It can be called twice if Ctrl-C interrupts the step's end."""


class BodyInterceptor(StepMiddleware):
    """A middleware that consists of a `wrap_body` function."""

    def __init__(self, intercept: Callable[[Body], Body]) -> None:
        self._intercept = intercept

    def wrap_body(self, body: Body) -> Body:
        return self._intercept(body)


class MiddlewareFactory(NamedTuple):
    """Creates the middleware of one feature for each step."""

    order: int  # the lowest is outermost: retry 100, timeout 200, capture 300, faults 400, replay 500
    create: Callable[[Any], StepMiddleware | None]  # takes the `Step`; None if the feature does not apply
    # Kinds of step; "delivery" stands for passing a sent message to its transport.
    kinds: tuple[str, ...] = ("tool", "llm")


def select_factories(factories: Iterable[MiddlewareFactory], kind: str) -> tuple[MiddlewareFactory, ...]:
    """Return the factories that apply to steps of `kind`, innermost first."""
    selected = [factory for factory in factories if kind in factory.kinds]
    return tuple(sorted(selected, key=lambda factory: -factory.order))
