import pytest

from tests.support.loops import FakeClock


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Install a fake clock, so that scheduling delays do not count as pauses."""
    return FakeClock(monkeypatch)
