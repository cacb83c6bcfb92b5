"""Errors as RFC 9457 problem details."""

import json
import logging
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from phaseline.bridge.values import Json
from phaseline.orchestrator.core.errors import PhaselineError, problem_details

logger = logging.getLogger("phaseline")

STREAMING = web.RequestKey("streaming", bool)
"""Set once a response has begun, after which an error can only break the connection."""

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_CODES = {400: "unreadable", 413: "too_large"}


@web.middleware
async def as_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        code = _CODES.get(error.status) or HTTPStatus(error.status).name.lower()
        unrouted = error is request.match_info.http_exception
        detail = (
            f"there is no route {request.method} {request.rel_url.raw_path}" if unrouted else error.text or error.reason
        )
        kept = {name: error.headers[name] for name in ("Allow", "Content-Range") if name in error.headers}
        return _response(problem_details(error.status, code, detail), kept)
    except web.RequestPayloadError as error:
        response = _response(problem_details(400, "unreadable", f"the body cannot be read: {error}"), {})
        response.force_close()
        return response
    except (web.HTTPException, ConnectionError):
        raise
    except Exception as error:
        if request.get(STREAMING):
            raise
        if isinstance(error, PhaselineError):
            return _response(error.as_problem(), _HEADERS.get(error.status, {}))
        logger.exception("%s %s failed", request.method, request.rel_url.raw_path)
        return _response(problem_details(500, "internal", "something went wrong in the server; its log says what"), {})


def _response(details: dict[str, Json], headers: dict[str, str]) -> web.Response:
    body = json.dumps(details, ensure_ascii=False).encode(errors="backslashreplace")  # It may quote broken text.
    return web.Response(body=body, status=details["status"], headers=headers, content_type="application/problem+json")
