"""Helpers for browser tests. CLEARCBM_BROWSER=firefox selects Firefox instead of Chromium."""

import json
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from support.server import parse_export

from clearcbm.server.app import bind_socket

TIMEOUT_SECONDS = 20
VIEWPORT = {"width": 1366, "height": 768}
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


def find_executable(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip the test, or fail it in CI."""
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return path


@contextmanager
def launch_browser():
    if os.environ.get("CLEARCBM_BROWSER") == "firefox":
        path = find_executable("firefox-esr", "firefox")
        engine, options = "firefox", {"executable_path": path, "channel": "moz-firefox"}
    else:
        path = find_executable("chromium", "chromium-browser", "google-chrome")
        engine, options = "chromium", {"executable_path": path, "args": CHROMIUM_OFFLINE_FLAGS}
    with sync_playwright() as playwright, getattr(playwright, engine).launch(**options) as browser:
        yield browser


@contextmanager
def create_tab_factory(browser):
    """Yield `open_tab`, and assert on exit that no tab raised an error or sent a request beyond loopback."""
    errors = []

    def check_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            errors.append(f"request beyond loopback: {request.url}")

    with ExitStack() as stack:

        def open_tab(sibling=None):
            """Open a tab that shares the storage of the tab `sibling`, or by default has its own."""
            context = sibling.context if sibling else stack.enter_context(browser.new_context(viewport=VIEWPORT))
            tab = context.new_page()
            tab.on("pageerror", lambda error: errors.append(f"unhandled error: {error.stack or error}"))
            tab.on("request", check_request)
            return tab

        yield open_tab
    assert not errors, "\n".join(errors)


@contextmanager
def serve_app(app, port=0):
    """Serve `app` on loopback in a thread, and yield its base URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=1))
    with bind_socket("127.0.0.1", port, None) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive(), f"the server did not stop within {TIMEOUT_SECONDS} s"


def wait_for_case(page, other_than=None):
    """Wait until `page` displays a case whose title is not `other_than`, and return that title."""
    if other_than:
        expect(page.locator("#case-title")).not_to_have_text(other_than)
    expect(page.locator("#panel")).to_be_visible()
    return page.locator("#case-title").inner_text()


def open_page(page, url):
    """Navigate to `url`, and return the title of the case that it displays."""
    page.goto(url)
    return wait_for_case(page)


def intercept_requests(page, pattern, handler):
    """Route the loaded `page`'s requests for `pattern` to `handler`, and wait until that is in effect.

    `page.route` returns before the page's process intercepts, so under CPU load the next request can reach the server.
    """
    page.route(pattern, handler)
    page.route("**/interception-probe", lambda route: route.fulfill(status=204))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while page.evaluate("fetch('interception-probe').then((response) => response.status)") != 204:
        assert time.monotonic() < deadline, f"requests were not intercepted within {TIMEOUT_SECONDS} s"


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def set_clock(page, seconds):
    """Freeze the page's `performance.now` at `seconds`, so that a test of key timing does not depend on CPU load."""
    page.evaluate("(seconds) => { performance.now = () => seconds * 1000; }", seconds)


def wait_until_saved(page):
    page.evaluate("import('./save-queue.js').then((saveQueue) => saveQueue.waitForSaves())")


def get_case_id(page):
    return urlsplit(page.url).fragment


def get_value_button(page, label):
    return page.locator("#concepts").get_by_role("button", name=label, exact=True)


def fetch_json(url):
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        return json.load(response)


def fetch_history(base_url, case_id):
    return fetch_json(f"{base_url}api/cases/{case_id}")["history"]


def fetch_exported_rows(base_url):
    """Return the rows of the export, by the filename of their image."""
    with urlopen(f"{base_url}api/export", timeout=TIMEOUT_SECONDS) as response:
        return {os.path.basename(row["image"]): row for row in parse_export(response.read())}
