"""The pytest plugin. Every pytest run loads it, so it is a separate package and imports agentwatch lazily."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from agentwatch.testing import Watched


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("agentwatch").addoption(
        "--agentwatch-record",
        choices=("missing", "all", "none"),
        help="Which recordings watched.recording() makes from live calls (default: missing; none under CI).",
    )


@pytest.fixture
def watched(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Watched]:
    """Provide the runs of this test, with a private store, full capture and no retry backoff."""
    # Not a lazy import: pytest reads every attribute of a plugin module, which would resolve it.
    from agentwatch.testing._watched import build_recording_path, isolate_test

    node = request.node
    with isolate_test(
        tmp_path_factory.mktemp("agentwatch"),
        build_recording_path(node.path, node.nodeid.partition("::")[2]),
        request.config.getoption("--agentwatch-record"),
    ) as fixture:
        node.agentwatch_watched = fixture
        yield fixture
        del node.agentwatch_watched


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any]:
    outcome = yield
    fixture = getattr(item, "agentwatch_watched", None)
    if fixture is None:
        return
    report = outcome.get_result()
    if not report.failed:
        return
    try:
        text = fixture.format_diagnosis()
    except Exception as error:  # the test's patches are still active, and raising would abort pytest
        text = f"The test's runs could not be read: {error!r}"
    if text and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("agentwatch why", text)
    elif text:
        report.sections.append(("agentwatch why", text))
