"""A real browser, and commands that serve pages to it."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def running(*words):
    """Run a command, yield the address that it announces, and kill it without warning."""
    line = [sys.executable, "-m", "anyshift", *map(str, words)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(x for x in server.stderr if re.search("(Label|Serving) on", x)).split()[-1]
        finally:
            server.kill()


@pytest.fixture
def page():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as tool:
        browser = tool.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 820, "height": 1100})
        expect.set_options(timeout=30_000)
        yield page
        browser.close()
