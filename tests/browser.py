"""Chromium, for the pages that the product writes."""

import contextlib
import shutil

import pytest

HOSTILE = "</script><img src=x onerror=window.ran=1>\"'<!--"
#: Without these Chromium calls its makers.
_FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync""".split()  # noqa: SIM905


@contextlib.contextmanager
def new_page():
    """An empty page, and a list that gets all that it requests or complains of."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_FLAGS).new_page()
        heard = []
        for kind in ("request", "console", "pageerror"):
            page.on(kind, lambda message: heard.append(message))
        yield page, heard
