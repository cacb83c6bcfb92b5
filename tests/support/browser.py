"""Real Chromium, which can resolve no name and so reaches only loopback."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

from phaseline.orchestrator.api.console import BUNDLE
from support.processes import missing

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.asynccontextmanager
async def open_browser(errors, **options):
    """A browser context. Whatever its pages log as an error, or throw, is added to `errors`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium on PATH")
    if not (BUNDLE / "index.html").exists():
        missing("the console; run make console")
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_FLAGS)
        context = await browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | options)
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        context.on("weberror", lambda thrown: errors.append(str(thrown.error)))
        yield context
        await browser.close()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=isinstance(name, str))


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=isinstance(name, str))
