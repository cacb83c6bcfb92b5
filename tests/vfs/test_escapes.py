"""No path or digest leads out of the blob folder or a download's folder."""

import contextlib
import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from phaseline.vfs import paths
from phaseline.vfs.export import Export
from phaseline.vfs.store import BlobStore

PIECES = st.sampled_from(["..", ".", "", "out", "link", "secret", "%2e%2e", "\\", "sha256:", "0" * 64, "\n", "é"])
PATHS = st.lists(PIECES, min_size=1, max_size=5).map("/".join)


@contextlib.contextmanager
def beside_a_secret():
    """A folder with a link that leads out. Nothing around it may change."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "secret").write_text("hush")
        (root / "out").mkdir()
        (root / "out" / "link").symlink_to(root)
        yield root / "out"
        assert {each.name for each in root.iterdir()} == {"secret", "out"}
        assert (root / "secret").read_text() == "hush"


@settings(deadline=None)
@given(st.sets(PATHS, max_size=3), st.dictionaries(PATHS, PATHS, max_size=2))
def test_a_download_writes_only_inside_its_folder_whatever_a_server_lists(files, targets):
    with beside_a_secret() as folder, contextlib.suppress(paths.BadPath, OSError):
        files, targets = {f"/{each}" for each in files}, {f"/{path}": target for path, target in targets.items()}
        export = Export(folder, files | set(targets), targets)
        export.make_folders()
        for path in files - set(targets):
            with export.create(path, executable=False) as stream:
                stream.write(b"written")
        export.make_links()
        assert all(Path(os.path.realpath(export.place(path))).is_relative_to(folder.resolve()) for path in targets)


@settings(deadline=None)
@given(st.sampled_from(["", "sha256:", "sha256:00", "/"]), PATHS)
def test_a_digest_names_nothing_outside_the_blob_folder(prefix, rest):
    with beside_a_secret() as folder:
        blobs = BlobStore(folder)
        blobs.put(b"so that its folders exist")
        for digest in (prefix + rest, f"{prefix}{rest}/secret"):
            with contextlib.suppress(ValueError):
                assert blobs.size(digest) is None
            with contextlib.suppress(ValueError, OSError):
                blobs.remove(digest)
