"""Opens our pages in the Chromium found on PATH."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def _find_chromium():
    for path in filter(None, map(shutil.which, _NAMES)):
        return path
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail("CI must have chromium on PATH, or the pages go untested")
    pytest.skip("needs chromium on PATH")


@contextlib.contextmanager
def open_page(path, *, dark=False, width=1200, height=800):
    """Yields a Playwright page. Fails on a script error, a policy violation, a dialog or a request."""
    executable = _find_chromium()
    address = path.absolute().as_uri()
    problems = []

    def note_request(request):
        if request.url.partition("#")[0] != address:
            problems.append(f"request: {request.url}")

    def note_dialog(dialog):
        problems.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)
        with contextlib.closing(browser):
            page = browser.new_page(
                viewport={"width": width, "height": height},
                color_scheme="dark" if dark else "light",
                offline=True,
            )
            page.on("pageerror", lambda error: problems.append(f"script: {error}"))
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("request", note_request)
            page.on("dialog", note_dialog)
            page.goto(address)
            yield page
    assert not problems, problems
