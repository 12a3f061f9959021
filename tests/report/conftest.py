import pytest
from playwright.sync_api import expect

from agentwatch import report
from tests.support.browser import MonitoredPage, launch_chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="module")
def shared_page(browser):
    """Return a page that the module's tests share, because opening one is slower than most tests."""
    return MonitoredPage(browser, "about:blank")


@pytest.fixture
def open_report(shared_page, tmp_path):
    """Yield a function that opens a run's report. The page must make no other request and log no error."""
    urls = []
    del shared_page.requests[:], shared_page.errors[:]

    def write_and_open_report(run="last", fragment="", width=1280, color_scheme="light"):
        urls.append(report.write(run, tmp_path).as_uri())
        shared_page.page.goto("about:blank")
        shared_page.page.mouse.move(0, 0)
        shared_page.page.set_viewport_size({"width": width, "height": 900})
        shared_page.page.emulate_media(color_scheme=color_scheme)
        shared_page.page.goto(urls[-1] + fragment)
        return shared_page.page

    yield write_and_open_report
    assert (shared_page.requests, shared_page.errors) == (urls, [])
