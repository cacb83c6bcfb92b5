"""What one attempt sees: its execution's snapshot plus its own writes, which nobody else sees until it completes.

Whatever it learns from the snapshot is recorded, so that the engine can later tell what its result depends on.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO

from msgspec.structs import replace

from phaseline.vfs import links, paths
from phaseline.vfs.blobs import INLINE_BYTES, Blobs, BlobWriter
from phaseline.vfs.manifest import Changes, File, Overlay, Tree, digest_of_bytes, same_content, whole

_INLINE_BYTES_PER_ATTEMPT = 8 * 1024 * 1024
"""Past this, small files go to the blob store too, which bounds the size of one event."""

_RECORDINGS: ContextVar[tuple[tuple["Workspace", Changes], ...]] = ContextVar("recordings", default=())


class Workspace:
    def __init__(self, snapshot: Tree, blobs: Blobs, home: str, max_file_bytes: int) -> None:
        self.home = home
        self.blobs = blobs
        self.files_read: dict[str, str | None] = {}
        self.folders_listed: dict[str, str] = {}
        self._tree = Overlay(snapshot)
        self.max_file_bytes = max_file_bytes
        self.inline_bytes_left = _INLINE_BYTES_PER_ATTEMPT
        self._lock = threading.Lock()

    def resolve(self, path: str | os.PathLike[str]) -> str:
        return paths.resolve(os.fspath(path), self.home)

    def find(self, path: str) -> File | None:
        """The file at a resolved path, if there is one."""
        if path not in self._tree.changes:
            self._record_read(path)
        return self._tree.get(path)

    def require(self, path: str) -> File:
        if file := self.find(path):
            return file
        raise _os_error(errno.EISDIR if self._tree.is_folder(path) else errno.ENOENT, path)

    def exists(self, path: str) -> bool:
        return self.find(path) is not None or self._tree.is_folder(path)

    def files_under(self, folder: str) -> list[str]:
        self._record_listing(folder)
        return sorted(path for path, _ in self._tree.walk(folder))

    def children(self, folder: str) -> list[str]:
        """The paths of the files and folders directly in a folder."""
        self._record_listing(folder)
        candidates = (paths.join(folder, name) for name in self._tree.names(folder))
        return sorted(path for path in candidates if self._tree.get(path) or self._tree.is_folder(path))

    def read_folder(self, folder: str) -> dict[str, File]:
        """The files under a folder. One record stands for them all, so the journal does not grow with their number."""
        if self.find(folder):
            raise _os_error(errno.ENOTDIR, folder)
        self._record_listing(folder)
        self._record_read(whole(folder))
        return dict(self._tree.walk(folder))

    def open(self, path: str) -> IO[bytes]:
        return self.blobs.open(self.require(path))

    def create(self, path: str, *, executable: bool = False) -> BlobWriter:
        """A writer whose file is staged when it is closed."""
        self._check_writable(path)
        return BlobWriter(
            self.blobs,
            self.max_file_bytes,
            inline_bytes=INLINE_BYTES if self.fits_inline(INLINE_BYTES) else 0,
            on_stored=lambda file: self.stage(path, replace(file, executable=executable)),
        )

    def write(self, path: str, data: bytes) -> None:
        if self.fits_inline(len(data)) and len(data) <= self.max_file_bytes:
            self.stage(path, File(digest_of_bytes(data), len(data), data))
        else:
            with self.create(path) as writer:
                writer.write(data)

    def fits_inline(self, size: int) -> bool:
        """Whether a file of this size is written without touching the blob store."""
        return size <= INLINE_BYTES <= self.inline_bytes_left

    def stage(self, path: str, file: File) -> None:
        if file.link:
            links.check(path, file.link)
        with self._lock:
            self._check_writable(path)
            self.inline_bytes_left -= len(file.data or b"")
            self._put(path, file)

    def stage_all(self, changes: Changes) -> None:
        """All of them, or none."""
        with self._lock:
            self.check_all(changes)
            for path, file in changes.items():
                self.inline_bytes_left -= len(file.data or b"") if file else 0
                self._put(path, file)

    def check_all(self, changes: Changes) -> None:
        merged = Overlay(self._tree, changes)
        for path, file in changes.items():
            _check_not_read_only(path)
            if file and (other := merged.obstacle(path)):
                raise FileExistsError(errno.EEXIST, f"{path} cannot stand beside {other}, which the flow still has")

    def delete(self, path: str) -> None:
        """Delete a file, or a folder with all that is under it."""
        doomed = [path] if self.find(path) else self.files_under(path)
        if not doomed:
            raise _os_error(errno.ENOENT, path)
        with self._lock:
            for each in doomed:
                _check_not_read_only(each)
            for each in doomed:
                self._put(each, None)

    def changes(self) -> Changes:
        """What differs from the snapshot. Writing what was already there counts as having read it."""
        changed: Changes = {}
        with self._lock:
            for path, file in self._tree.changes.items():
                if same_content(file, self._tree.base.get(path)):
                    self._record_read(path)
                else:
                    changed[path] = file
        return changed

    def is_at_hand(self, path: str) -> bool:
        return self._tree.base.is_at_hand(path)

    def fetch(self, path: str) -> None:
        self._tree.base.get(path)

    def adopt(self, changes: Changes) -> None:
        """Take on changes that were made elsewhere: by an earlier attempt's step, or by a callee."""
        with self._lock:
            for path, file in changes.items():
                self._put(path, file)

    @contextmanager
    def recording(self) -> Iterator[Changes]:
        """What is changed within the block, by its own task and those that it starts, but by no other."""
        changes: Changes = {}
        token = _RECORDINGS.set((*_RECORDINGS.get(), (self, changes)))
        try:
            yield changes
        finally:
            _RECORDINGS.reset(token)

    def _put(self, path: str, file: File | None) -> None:
        self._tree.put(path, file)
        for workspace, changes in _RECORDINGS.get():
            if workspace is self:
                changes[path] = file

    def _record_read(self, path: str) -> None:
        if path not in self.files_read:
            self.files_read[path] = self._tree.base.observe(path)

    def _record_listing(self, folder: str) -> None:
        if folder not in self.folders_listed:
            self.folders_listed[folder] = self._tree.base.listing_digest(folder)

    def _check_writable(self, path: str) -> None:
        _check_not_read_only(path)
        if path == "/" or ((obstacle := self._tree.obstacle(path)) and paths.is_within(obstacle, path)):
            raise _os_error(errno.EISDIR, path)
        if obstacle:
            raise NotADirectoryError(errno.ENOTDIR, f"{obstacle} is a file, not a folder", path)


def _check_not_read_only(path: str) -> None:
    if folder := paths.read_only_folder(path):
        raise PermissionError(errno.EROFS, f"{folder}/ is read-only", path)


def _os_error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)  # OSError picks the subclass, such as FileNotFoundError.
