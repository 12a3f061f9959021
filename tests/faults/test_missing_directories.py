"""Tests that runs continue and export without a home directory or a working directory."""

import os
import sys

import pytest

from tests.support.collector import Collector

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX users and directories")

NO_HOME = """
import os, pwd
os.environ.pop("HOME", None)
pwd.getpwuid = {}.__getitem__
"""
DELETED_DIRECTORY = """
import os
os.mkdir("deleted")
os.chdir("deleted")
os.rmdir("../deleted")
"""
AGENT = """
from agentwatch import guard, watch_loop, watch_tool
for _ in range(2):
    with watch_loop("agent"), guard.budget(5):
        print(watch_tool(lambda: 42)())
"""
COMMAND = """
import sys
from agentwatch._cli import main
main(sys.argv[1:])
"""
CASES = [
    pytest.param(NO_HOME, {}, "no home directory", id="no home"),
    pytest.param(NO_HOME, {"AGENTWATCH_DIR": "~/store"}, "no home directory", id="no home for ~"),
    pytest.param(DELETED_DIRECTORY, {"AGENTWATCH_DIR": "store"}, "directory was deleted", id="deleted"),
]


@pytest.fixture(autouse=True)
def use_default_store(store, monkeypatch, tmp_path):
    monkeypatch.delenv("AGENTWATCH_DIR")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("setup", "variables", "cause"),
    [*CASES, pytest.param("", {"HOME": "/proc/missing"}, "/proc/missing", id="home cannot be created")],
)
def test_run_without_store_continues_and_warns_once(setup, variables, cause, python, tmp_path):
    result = python(setup + AGENT, TMPDIR=str(tmp_path), **variables)
    [warning] = result.stderr.splitlines()
    assert result.stdout == "42\n42\n"
    assert cause in warning and "AGENTWATCH_DIR" in warning
    assert os.listdir(tmp_path) == ["program_0.py"]


def test_spans_are_exported_without_home_directory(python):
    with Collector() as collector:
        result = python(NO_HOME + AGENT, **collector.env)
    assert len(collector.spans) == 4
    assert result.stderr.count("uses a temporary key") == 1


@pytest.mark.parametrize("command", ["runs", "budgets"])
@pytest.mark.parametrize(("setup", "variables", "cause"), CASES)
def test_command_reports_why_store_is_missing(setup, variables, cause, command, python):
    result = python(setup + COMMAND, command, check=False, **variables)
    assert result.returncode == 1
    assert result.stderr.endswith(f"{cause}, so there is no store. Set AGENTWATCH_DIR to an absolute path.\n")


def test_command_reports_read_only_home_directory(python):
    # Root can write anywhere. `os.access` uses the real user ID, so the imports still work.
    setup = "import os\nif os.getuid() == 0: os.setreuid(54321, 0)\n"
    assert "cannot be written. Set AGENTWATCH_DIR" in python(setup + COMMAND, "runs", HOME="/usr").stdout
