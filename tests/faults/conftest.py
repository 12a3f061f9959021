import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.faults.audit", "tests.faults.agent")


@pytest.fixture(autouse=True)
def set_python_path(monkeypatch):
    if sys.platform == "win32":
        pytest.skip("the fault tests require fork and POSIX signals")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
