"""Serving a flow's file, with Range and ETag, and never as something that a browser would run."""

import tarfile
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from aiohttp import web

from phaseline.orchestrator.api.problems import STREAMING
from phaseline.orchestrator.api.routing import Call
from phaseline.orchestrator.core.bodies import FileQuery
from phaseline.vfs.manifest import File

TAR = "application/x-tar"


async def get_file(call: Call[FileQuery]) -> web.StreamResponse:
    return await send_file(
        call, await call.engine.files.find(call["flowId"], call["path"], call.query.at), call["path"]
    )


async def send_file(call: Call[Any], file: File, path: str) -> web.StreamResponse:
    request, etag = call.request, f'"{file.digest}"'
    if request.if_match and not any(tag.value in ("*", file.digest) for tag in request.if_match):
        raise web.HTTPPreconditionFailed(text="the file has changed")
    if any(tag.value in ("*", file.digest) for tag in request.if_none_match or ()):
        return web.Response(status=304, headers={"ETag": etag})
    response = web.StreamResponse(
        headers={
            "Accept-Ranges": "bytes",
            "Cache-Control": "no-cache",
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
            "Content-Security-Policy": "sandbox; default-src 'none'",
            "Content-Type": "application/octet-stream",
            "ETag": etag,
            "X-Content-Type-Options": "nosniff",
        }
    )
    start, end = 0, file.size
    if request.headers.get("If-Range", etag) == etag and (span := _span(request, file)):
        start, end = span
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {start}-{end - 1}/{file.size}"
    response.content_length = end - start
    async with aclosing(call.engine.files.chunks(file, start, end)) as chunks:
        first = await anext(chunks, b"")  # A missing blob is still told as a problem.
        request[STREAMING] = True
        await response.prepare(request)
        if request.method != "HEAD":
            await response.write(first)
            async for chunk in chunks:
                await response.write(chunk)
    return response


async def send_tar(call: Call[Any], files: Iterable[tuple[str, File]]) -> web.StreamResponse:
    """Files by their names in the archive, streamed."""
    response = web.StreamResponse(headers={"Content-Type": TAR})
    call.request[STREAMING] = True
    await response.prepare(call.request)
    for name, file in files:
        member = tarfile.TarInfo(name)
        member.size, member.mode = file.size, 0o755 if file.executable else 0o644
        await response.write(member.tobuf())
        async with aclosing(call.engine.files.chunks(file)) as chunks:
            async for chunk in chunks:
                await response.write(chunk)
        await response.write(bytes(-file.size % tarfile.BLOCKSIZE))
    await response.write(bytes(2 * tarfile.BLOCKSIZE))
    return response


def _span(request: web.Request, file: File) -> tuple[int, int] | None:
    try:
        wanted = request.http_range
    except ValueError:
        return None  # HTTP lets a server answer a range that it does not understand with the whole.
    if wanted.start is None and wanted.stop is None:
        return None
    start, end, _ = wanted.indices(file.size)
    if start >= end:
        headers = {"Content-Range": f"bytes */{file.size}"}
        raise web.HTTPRequestRangeNotSatisfiable(headers=headers, text=f"the file has {file.size} bytes")
    return start, end
