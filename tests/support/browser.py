"""Real headless Chromium, and plain requests to our own pages."""

import http.client
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
from default_signals import default_signals

PHONE, LAPTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
OURS = {"X-Lapproof": "1"}


@contextmanager
def chromium():
    path = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=path)) as browser:
        yield browser


@contextmanager
def visit(browser, url, size=LAPTOP):
    """The page, which must raise no error, open no dialog and never be wider than the screen."""
    problems = []
    with closing(
        browser.new_context(viewport=size, permissions=["clipboard-read", "clipboard-write"])
    ) as tabs:
        page = tabs.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
        page.goto(url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    assert problems == []


def ask(url, method, path, headers=None):
    """The status and the body."""
    place = urlsplit(url)
    with closing(http.client.HTTPConnection(place.hostname, place.port, timeout=30)) as connection:
        connection.request(method, path, headers=headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


@contextmanager
def serving(*words):
    """Run a command that prints a page's address. Yields the process and that address."""
    command = [sys.executable, "-m", "lapproof", *map(str, words)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=default_signals
    ) as process:
        try:
            said = process.stderr.readline()
            assert "http://" in said, said
            yield process, address_in(said)
        finally:
            process.kill()


def address_in(text):
    return next(word for word in text.split() if word.startswith("http://"))
