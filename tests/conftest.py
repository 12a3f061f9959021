import json
import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter

import pytest
from hypothesis import settings

import agentwatch
from agentwatch import _internal_errors
from agentwatch._journal.store import Store
from agentwatch._runtime.registry import registry

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.register_profile("long", max_examples=2000, deadline=None, database=None)
settings.load_profile("long" if os.environ.get("AGENTWATCH_TEST_LONG") else "quick")


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.support.watchdog")
    config.addinivalue_line(
        "markers", "expects_internal_error: the test expects agentwatch to report an internal error"
    )
    # A shell's background job ignores SIGINT, and the tests' subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count})")


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch, request):
    """Yield the directory of this test's own store. Fail the test if an internal error is reported."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "AGENTWATCH_")) and not name.startswith("AGENTWATCH_TEST_"):
            monkeypatch.delenv(name)
    directory = tmp_path_factory.mktemp("state") / "agentwatch"
    monkeypatch.setenv("AGENTWATCH_DIR", str(directory))
    registry.reset_process()
    yield directory
    internal_errors = dict(_internal_errors.error_counts)
    registry.reset_process()
    assert not internal_errors or request.node.get_closest_marker("expects_internal_error"), (
        f"internal errors were suppressed: {internal_errors}"
    )


@pytest.fixture
def stored(store):
    """Return a function that loads a run from the store, by default the last."""

    def load_run(run="last"):
        reader = Store(store)
        return reader.load_run(reader.find_run_id(run))

    return load_run


@pytest.fixture
def model(store):
    """Yield the scripted model server with its clients. The model "m" has a test price."""
    from tests.support.clients import (  # deferred, since openai is slow to import
        PRICES,
        ModelServerWithClients,
    )

    agentwatch.configure(prices=PRICES)
    with ModelServerWithClients() as server:
        yield server


@pytest.fixture
def cli():
    """Return a function that runs the CLI in a subprocess. With --json, it returns the parsed output."""

    def run_command(*arguments, check=True, **options):
        command = [sys.executable, "-m", "agentwatch", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
        assert result.returncode == 0 or not check, result.stdout + result.stderr
        return json.loads(result.stdout) if "--json" in arguments and check else result

    return run_command


@pytest.fixture
def spawn(tmp_path):
    """Yield a function that starts Python `source` with pipes. The process is killed at teardown."""
    children = []

    def start_program(source, *arguments, **variables):
        path = tmp_path / f"program_{len(children)}.py"
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-u", path, *map(str, arguments)]
        children.append(subprocess.Popen(command, text=True, env=os.environ | variables, **pipes))
        return children[-1]

    yield start_program
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def python(spawn):
    """Return a function that runs Python `source` to completion and returns its `CompletedProcess`."""

    def run_program(source, *arguments, check=True, **variables):
        child = spawn(source, *arguments, **variables)
        stdout, stderr = child.communicate(timeout=100)
        assert child.returncode == 0 or not check, stdout + stderr
        return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)

    return run_program
