import contextlib

import pytest

from agentwatch import configure, testing
from tests.testing.agents import executed_calls


@pytest.fixture(autouse=True)
def full_capture(store):
    configure(capture="full")
    executed_calls.clear()


@pytest.fixture
def record(tmp_path):
    """Return a function that runs an agent, suppresses its exception and returns the recording's path."""

    def record_run(agent, *arguments):
        with contextlib.suppress(Exception):
            agent(*arguments)
        return testing.save("last", tmp_path / "recording.json")

    return record_run


@pytest.fixture
def summarize_run(stored):
    """Return a function that returns the fields of the last run that a replay must reproduce."""

    def build_summary():
        run = stored()
        steps = [
            (step.seq, step.start.name, step.status, step.start.input_hash, step.end.output_hash)
            for step in run.steps
        ]
        return run.status, run.reason, [descendant.cycles for descendant in run.walk()], run.usage, steps

    return build_summary
