import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# A busy machine may take long, and a passing test never waits this out.
PATIENCE_MS = 120_000


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on the PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A laptop's window. The test fails if the page raises, breaks its content policy, or asks another host."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(PATIENCE_MS)
    page, faults = context.new_page(), []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    page.on("pageerror", faults.append)
    page.on("console", on_console)
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    context.close()
    assert faults == []
