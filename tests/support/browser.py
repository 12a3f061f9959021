"""Opens reports in the Chromium on PATH."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.programs import require_program

_CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@contextlib.contextmanager
def launch_chromium():
    """Yield a Chromium browser.

    Playwright keeps an event loop running in this thread, so keep it open for at most one test module.
    """
    program = require_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=_CHROMIUM_FLAGS.split(), ignore_default_args=["--hide-scrollbars"]
        )


class MonitoredPage:
    """A browser page that records its requests, console messages and errors."""

    def __init__(self, browser, url, width=1280, **options):
        self.page = browser.new_page(viewport={"width": width, "height": 900}, **options)
        self.requests = []
        self.errors = []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("console", lambda message: self.errors.append(message.text))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.goto(url)
