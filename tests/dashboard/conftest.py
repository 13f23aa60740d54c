import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.dashboard.tab import Tab

expect.set_options(timeout=20_000)


@pytest.fixture
async def tab(rig):
    """A browser tab. The test fails if its page errs, opens a prompt or asks another origin for anything."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed: apt-get install chromium")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        tab = Tab(await browser.new_page())
        yield tab
        await browser.close()
    tab.check()
