import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.entrypoints.server.page.user import OTHER_MACHINE, SCREENS, Site, User

BROWSERS = "chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"
FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"

expect.set_options(timeout=30_000)


def pytest_generate_tests(metafunc):
    """Every test runs at both widths. Those that it does not name in `at` are left to `--full`."""
    if "user" in metafunc.fixturenames:
        usual = getattr(metafunc.function, "usual_widths", ["desktop"])
        widths = [pytest.param(each, marks=() if each in usual else pytest.mark.full) for each in SCREENS]
        metafunc.parametrize("user", widths, indirect=True)


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    flags = [f"--disable-{each}" for each in FLAGS]
    flags += [f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def site(runtime, monkeypatch):
    site = Site(runtime, monkeypatch)
    site.start()
    yield site
    site.stop()


@pytest.fixture
def user(request, browser, site):
    """Open the page. It may call no other server, and log no error except that a request failed."""
    complaints, urls = [], []
    with browser.new_context(**SCREENS[request.param]) as context:
        context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        context.on("weberror", lambda event: complaints.append(event.error.message))
        context.on("request", lambda sent: urls.append(sent.url))
        yield User(context, site.url, is_on_phone=request.param == "phone")
    assert [each for each in complaints if not each.startswith("Failed to load resource")] == []
    own = re.compile(rf"(blob:)?http://(127\.0\.0\.1|{OTHER_MACHINE}):{site.port}/")
    assert [url for url in urls if not own.match(url)] == []
