"""Wrappers that iterate the body of a streaming response inside its endpoint's block."""

from collections.abc import AsyncGenerator, Callable, Generator
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Self

from agentwatch._core.continuation import Continuation

# Returns a generator that iterates the given one inside the block, and the continuation that it uses.
ContinueBlock = Callable[[Any], tuple[Any, Continuation]]


class BodyWrapper:
    """Base class of the iterators that wrap the response body `source`.

    Unlike a generator, it ends the block and closes `source` even if it is closed before iteration starts.
    """

    _generator: Any

    def __init__(self, source: Any, continue_block: ContinueBlock) -> None:
        self._source = source
        if isinstance(source, BodyWrapper):  # stacked decorators: the inner block must close first
            generator = source._generator
        elif type(source) in (GeneratorType, AsyncGeneratorType):
            generator = source
        else:
            generator = self._iterate_source(source)
        self._generator, self._continuation = continue_block(generator)

    @staticmethod
    def _iterate_source(source: Any) -> Any:
        raise NotImplementedError

    def close_block(self) -> None:
        self._continuation.end_if_unread()


class SyncBodyWrapper(BodyWrapper):
    @staticmethod
    def _iterate_source(source: Any) -> Generator[Any]:
        for chunk in source:  # noqa: UP028 (`yield from` would close `source` a second time)
            yield chunk

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._generator)

    def close_block(self) -> None:
        self._generator.close()
        super().close_block()

    def close(self) -> None:
        try:
            self.close_block()
        finally:
            if hasattr(self._source, "close"):
                self._source.close()


class AsyncBodyWrapper(BodyWrapper):
    @staticmethod
    async def _iterate_source(source: Any) -> AsyncGenerator[Any]:
        async for chunk in source:
            yield chunk

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Any:
        return anext(self._generator)

    async def aclose(self) -> None:
        try:
            await self._generator.aclose()
            self.close_block()
        finally:
            if hasattr(self._source, "aclose"):
                await self._source.aclose()
