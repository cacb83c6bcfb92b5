"""`ctx.fs` passes the suite that fsspec gives every file system."""

import posixpath

import pytest
from fsspec.tests import abstract

from phaseline.vfs.filesystem import WorkspaceFileSystem
from phaseline.vfs.manifest import Manifest, Snapshot
from phaseline.vfs.store import BlobStore
from phaseline.vfs.workspace import Workspace


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, tmp_path_factory):
        blobs = BlobStore(tmp_path_factory.mktemp("blobs"))
        return WorkspaceFileSystem(Workspace(Snapshot(Manifest(), 0), blobs, "/agents/a", 10**9))

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def fs_path(self):
        return "/agents/a"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
