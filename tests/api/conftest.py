import contextlib
import json
from urllib.parse import quote

import aiohttp
import jsonschema
import pytest

from phaseline.orchestrator.api.openapi import document
from phaseline.orchestrator.api.server import serving


class Api:
    """A real server on the rig's engine. Every JSON response is checked against the OpenAPI file."""

    def __init__(self, url, http):
        self.url = url
        self.http = http

    async def __call__(self, method, route, expect=200, *, ids=None, **keys):
        path = route.format(**{name: quote(str(value)) for name, value in (ids or {}).items()})
        async with self.http.request(method, self.url + path, **keys) as response:
            body = await response.json(content_type=None)
            assert response.status == expect, body
            responses = document()["paths"][route][method.lower()]["responses"]
            content = responses["default" if expect >= 400 else str(expect)]["content"]
            jsonschema.validate(
                body, content[response.content_type]["schema"] | {"components": document()["components"]}
            )
            return body

    @contextlib.asynccontextmanager
    async def stream(self, path, **keys):
        async with self.http.get(self.url + path, **keys) as response:
            assert (response.status, response.content_type) == (200, "text/event-stream")
            yield _messages(response)


async def _messages(response):
    """Each message as its fields; a comment's name is empty."""
    fields = {}
    async for line in response.content:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if value:
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield fields
            fields = {}


@pytest.fixture
async def api(rig):
    await rig.open()
    async with serving(rig.engine, "127.0.0.1", 0) as url, aiohttp.ClientSession() as http:
        yield Api(url, http)
