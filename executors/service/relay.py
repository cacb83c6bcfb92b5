"""Bytes by way of the orchestrator, for a service with no blob store of its own.

They are kept in a temporary folder for the attempt, and sent only when a step or the result names them.
"""

import asyncio
import errno
import hashlib
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import aiohttp
from yarl import URL

from phaseline.bridge.transports import describe
from phaseline.executors.service.lines import Line, detail_of
from phaseline.executors.service.snapshots import Source
from phaseline.vfs.blobs import CHUNK_BYTES, Blobs
from phaseline.vfs.manifest import Changes


class RelayedBlobs(Blobs):
    def __init__(self, url: str, line: Line, source: Source, seen_at: Mapping[str, str]) -> None:
        self._url = URL(url, encoded=True)
        self._line = line
        self._source = source
        self._seen_at = seen_at
        self._unsent: set[str] = set()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="phaseline-", ignore_cleanup_errors=True)

    def spool_folder(self) -> Path:
        return Path(self._folder.name)

    def adopt(self, spooled: Path, digest: str) -> None:
        spooled.replace(self._place(digest))
        if digest not in self._seen_at:
            self._unsent.add(digest)

    def open_blob(self, digest: str) -> IO[bytes]:
        if not self._place(digest).exists():
            self._source.block_on(self._line.insist(partial(self._download, digest)))
        return self._place(digest).open("rb")

    async def send(self, changes: Changes) -> None:
        """Make the bytes of these files durable at the orchestrator."""
        for digest in self._unsent & {file.digest for file in changes.values() if file}:
            await self._line.insist(partial(self._upload, digest))
            self._unsent.discard(digest)

    def discard(self) -> None:
        if "_folder" in vars(self):
            self._folder.cleanup()

    def _place(self, digest: str) -> Path:
        return self.spool_folder() / hashlib.sha256(digest.encode()).hexdigest()  # Whatever text the digest is.

    async def _upload(self, digest: str) -> None:
        with self._place(digest).open("rb") as file:
            async with self._transfer("PUT", self._url, data=file):
                pass

    async def _download(self, digest: str) -> None:
        url = (self._url / digest).with_query(path=self._seen_at.get(digest, "/"))
        with tempfile.NamedTemporaryFile(dir=self.spool_folder(), delete=False) as file:
            async with self._transfer("GET", url) as response:
                async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                    await asyncio.to_thread(file.write, chunk)
        Path(file.name).replace(self._place(digest))  # noqa: ASYNC240 (a rename is as quick as a call)

    @asynccontextmanager
    async def _transfer(self, method: str, url: URL, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._line.request(method, url, **options) as response:
                if response.status == 429 or response.status >= 500:
                    raise self._line.away(await detail_of(response))
                if response.status != 200:
                    raise OSError(errno.EIO, f"the orchestrator refused a file: {await detail_of(response)}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._line.away(describe(error)) from error
