"""Tests that a guard can be added without changing the package, by defining two guards in this module."""

import asyncio

import pytest

from agentwatch import Stopped, watch_loop, watch_tool
from agentwatch._core.guard_operation import GuardSpec, SimpleGuardSpec
from agentwatch._core.middleware import MiddlewareFactory, StepMiddleware
from agentwatch._guard_protocol import Guard


class DenyListGuard(Guard):
    def __init__(self, tool_names):
        self._tool_names = tool_names

    def before_step(self, step):
        if step.kind == "tool" and step.name in self._tool_names:
            return Stopped(f"The tool {step.name} is denied.")
        return None


def deny_tools(*tool_names):
    return SimpleGuardSpec("guard.deny_tools", lambda: DenyListGuard(tool_names))


class TruncationMiddleware(StepMiddleware):
    def __init__(self, max_length):
        self._max_length = max_length

    def call(self, body):
        return body()[: self._max_length]

    async def call_async(self, body):
        return (await body())[: self._max_length]


class TruncationSpec(GuardSpec[None]):
    label = "guard.truncate_results"

    def __init__(self, max_length):
        super().__init__()
        self._factory = MiddlewareFactory(50, lambda step: TruncationMiddleware(max_length), ("tool",))

    def extend_guards(self, outer, scope, stacked_on):
        return outer.with_scope(scope).with_middleware(self._factory)


@watch_tool
def read_file(path):
    return f"contents of {path}"


@watch_tool
async def read_file_async(path):
    return f"contents of {path}"


def test_custom_guard_refuses_step_and_records_halt(stored):
    deleted_paths = []
    delete_file = watch_tool(deleted_paths.append, name="delete_file")

    @watch_loop
    @deny_tools("delete_file")
    def run_agent():
        read_file("a")
        delete_file("a")

    with pytest.raises(Stopped, match="delete_file is denied"):
        run_agent()
    run = stored()
    assert deleted_paths == []
    assert [step.name for step in run.steps] == ["read_file"]
    assert [event.kind for event in run.events] == ["halt"]


def test_custom_middleware_wraps_only_calls_in_its_scope():
    with watch_loop("agent"):
        with TruncationSpec(8):
            assert read_file("a") == "contents"
            assert asyncio.run(read_file_async("b")) == "contents"
        assert read_file("c") == "contents of c"
        assert TruncationSpec(3)(read_file)("d") == "con"
