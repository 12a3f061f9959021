"""Tests the CPython internals that timeouts depend on."""

import asyncio
import queue
import socket
import threading
from concurrent.futures import Future
from itertools import pairwise
from traceback import walk_stack

import pytest

from agentwatch._util.cpython import thread_waits


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("uses_thread", [False, True])
def test_executor_wait_is_detected(uses_thread, is_gathered):
    release = threading.Event()

    async def wait_for_work():
        awaitable = asyncio.to_thread(release.wait, 60) if uses_thread else asyncio.sleep(60)
        await (asyncio.gather(awaitable) if is_gathered else awaitable)

    async def inspect_task():
        task = asyncio.create_task(wait_for_work())
        for _ in range(3):
            await asyncio.sleep(0)
        try:
            return thread_waits.is_awaiting_executor(task)
        finally:
            release.set()

    assert asyncio.run(inspect_task()) == uses_thread


def test_future_result_blocks_in_expected_function():
    frames = []

    def capture_stack():
        frames.extend((frame.f_globals["__name__"], frame.f_code.co_name) for frame, _ in walk_stack(None))

    future = Future()
    release_lock = future._condition._release_save
    # `Condition.wait` calls `_release_save` just before it blocks.
    future._condition._release_save = lambda: capture_stack() or release_lock()
    with pytest.raises(TimeoutError):
        future.result(timeout=0)
    calls = [(caller[0], callee) for callee, caller in pairwise(frames)]
    assert thread_waits.FUTURE_WAIT_CALL in calls


def test_wrapped_socket_is_returned():
    reader, writer = socket.socketpair()
    with reader, writer, reader.makefile("rb", buffering=0) as stream:
        assert thread_waits.get_wrapped_socket(stream) is reader


def test_native_queue_is_standard_simple_queue():
    assert thread_waits.SimpleQueue is queue.SimpleQueue
    assert thread_waits.Empty is queue.Empty
