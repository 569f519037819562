import pytest


# While Playwright runs, this thread has an event loop, and asyncio.run fails in other modules' tests.
@pytest.fixture(scope="module")
def browser():
    from host.editor import launch
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = launch(playwright)
        if not chromium:
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield chromium
        chromium.close()
