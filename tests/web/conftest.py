import pytest

from tests.support import browser as browsers


@pytest.fixture(scope="module")
def browser():
    if not browsers.EXECUTABLE:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browsers.chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """A page in New York that fails its test if a script fails, or if it asks anything of another server."""
    troubles = []
    with browser.new_context(timezone_id="America/New_York") as context:
        opened = context.new_page()
        opened.on("pageerror", troubles.append)
        opened.on("console", lambda said: "Content Security" in said.text and troubles.append(said.text))
        opened.on(
            "request", lambda sent: sent.url.startswith("http://127.0.0.1:") or troubles.append(sent.url)
        )
        yield opened
    assert troubles == []
