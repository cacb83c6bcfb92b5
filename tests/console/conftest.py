from contextlib import AsyncExitStack

import pytest

from phaseline.orchestrator.api.server import serving
from support.browser import open_browser


@pytest.fixture
def errors():
    """A test that provokes some takes them out."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
async def page(errors):
    async with open_browser(errors) as context:
        yield await context.new_page()


@pytest.fixture
async def visit(rig, page):
    """Opens a view of the rig's engine, and gives its URL."""
    async with AsyncExitStack() as stack:
        served = []

        async def visit(view=""):
            if not served:
                await rig.open()
                served.append(await stack.enter_async_context(serving(rig.engine, "127.0.0.1", 0)))
            await page.goto(f"{served[0]}/#/{view}")
            return served[0]

        yield visit
        await page.context.close()  # Before its server, whose going it would report.
