"""Tests that a corrupted recording replays or is rejected with a cause, and that no tool is executed."""

import collections
import contextlib
import dataclasses
import datetime
import json
from functools import reduce
from operator import getitem

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentwatch import (
    Halted,
    _internal_errors,
    configure,
    current_run,
    cycle,
    guard,
    testing,
    watch_llm,
    watch_loop,
    watch_tool,
)
from agentwatch.testing import RecordingError, ReplayMismatch
from tests.testing.agents import executed_calls, search, search_agent

DELETE = object()
REPLACEMENT_VALUES = [
    DELETE,
    None,
    True,
    0,
    1,
    2,
    -1,
    2**70,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\ud800",
    "@x",
]
REPLACEMENT_VALUES += [
    "@list",
    "llm",
    "tool",
    "message",
    "timeout",
    "halted",
    "series",
    "error",
    "record",
    "os:system",
]
REPLACEMENT_VALUES += [
    [],
    [[]],
    ["@text", 1],
    [0, 0],
    {},
    {"$": "opaque"},
    {"$": []},
    {"$": "tuple"},
    {"through": True},
]


@dataclasses.dataclass
class Page:
    lines: tuple
    day: datetime.date


@watch_tool
def read_page():
    executed_calls.append("read")
    return Page(("a line\n" * 30, b"\xff"), datetime.date(2020, 1, 1)), collections.Counter("aab"), {1: {2}}


@watch_tool
def raise_error(page):
    executed_calls.append("fail")
    raise KeyError("k") from OSError(2, "No such file")


@watch_llm
def stream_words():
    yield from ({"text": word} for word in ["one ", "two ", "three"])


@watch_tool
def call_subagent():
    with cycle(), watch_llm("think", input="x") as step, current_run().waiting():
        step.usage(input_tokens=5, usd=0.1)
    with contextlib.suppress(Halted), guard.budget(tool_calls=1):
        search_agent("a", "b")


@watch_loop
def run_agent():
    with guard.budget(usd=5, seconds=600, tool_calls=6):
        page = read_page()
        with contextlib.suppress(Exception):
            raise_error(page)
        call_subagent(), list(stream_words()), search("x"), search("y"), search("refused")


def iterate_paths(node, path=()):
    for key, item in node.items() if type(node) is dict else enumerate(node) if type(node) is list else ():
        yield (*path, key)
        yield from iterate_paths(item, (*path, key))


def corrupt_field(text, path, value):
    data = json.loads(text)
    container = reduce(getitem, path[:-1], data)
    if value is DELETE:
        del container[path[-1]]
    else:
        container[path[-1]] = value
    return json.dumps(data).encode()


def assert_replays_or_is_rejected(file):
    executed_calls.clear()
    with contextlib.suppress(RecordingError, ReplayMismatch, Halted), testing.replay(file):
        run_agent()
    assert not executed_calls and not _internal_errors.error_counts


@pytest.fixture
def original(record):
    file = record(run_agent)
    configure(capture="preview")
    with pytest.raises(Halted), testing.replay(file):
        run_agent()
    return file, file.read_text(encoding="utf-8")


def apply_fuzz_settings(test):
    options = settings(max_examples=3 * settings().max_examples, suppress_health_check=list(HealthCheck))
    return options(given(data=st.data())(test))


@apply_fuzz_settings
def test_corrupted_field_replays_or_is_rejected(original, data):
    file, text = original
    path = data.draw(st.sampled_from(list(iterate_paths(json.loads(text)))))
    file.write_bytes(corrupt_field(text, path, data.draw(st.sampled_from(REPLACEMENT_VALUES))))
    assert_replays_or_is_rejected(file)


@apply_fuzz_settings
def test_corrupted_bytes_replay_or_are_rejected(original, data):
    file, text = original
    start = data.draw(st.integers(0, len(text)))
    stop = start + data.draw(st.integers(0, 40))
    file.write_bytes(text.encode()[:start] + data.draw(st.binary(max_size=4)) + text.encode()[stop:])
    assert_replays_or_is_rejected(file)
