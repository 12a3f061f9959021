"""The body of an LLM step that has fallback functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from agentwatch._core.middleware import Body

type CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class FallbackChain:
    """Calls `body` at first, and the next of `fallbacks` after each call of `select_next`."""

    is_awaited = False  # the caller awaits the result, even that of a synchronous fallback

    def __init__(
        self, body: Body, fallbacks: tuple[Callable[..., Any], ...], arguments: CallArguments
    ) -> None:
        self._body = body
        self._fallbacks = fallbacks
        self._arguments = arguments
        self.used_count = 0

    def __call__(self) -> Any:
        result = self._body()
        if self.used_count and self.is_awaited and not inspect.isawaitable(result):
            return _return_async(result)
        return result

    def has_next(self) -> bool:
        return self.used_count < len(self._fallbacks)

    def select_next(self) -> None:
        args, kwargs = self._arguments
        self._body = partial(self._fallbacks[self.used_count], *args, **kwargs)
        self.used_count += 1


async def _return_async(result: Any) -> Any:
    return result
