"""Writing to the SQLite store: commits, and the read models that follow from them, in one transaction."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from phaseline.orchestrator.core.catalog import DefinitionSubmitted
from phaseline.orchestrator.core.errors import Unavailable
from phaseline.orchestrator.core.flow.events import FlowPlanned, RequestClosed, RequestOpened
from phaseline.orchestrator.core.streams import Summary
from phaseline.orchestrator.journal.commits import FORMAT, Commit, encode_body

_KEY = "(SELECT key FROM streams WHERE id = ?)"
_APPEND = """
    INSERT INTO commits (stream, last_seq, commit_id, format, body)
    SELECT key, ?, ?, ?, ? FROM streams
    WHERE id = ? AND ? IS (SELECT commit_id FROM commits WHERE stream = key ORDER BY last_seq DESC LIMIT 1)
"""


class Snapshot(Struct, frozen=True):
    """A stream's state just after one commit."""

    stream_id: str
    seq: int
    commit_id: str
    format: int
    state: bytes


class Writer:
    """One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(path)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, path: Path) -> None:
        (stored_format,) = self._db.execute("PRAGMA user_version").fetchone()
        if stored_format > FORMAT:
            raise Unavailable(f"{path} has format {stored_format}, but this release reads up to {FORMAT}; upgrade it")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        if not stored_format:
            schema = Path(__file__).with_name("schema.sql").read_text()
            self._db.executescript(f"BEGIN; {schema}; PRAGMA user_version = {FORMAT}; COMMIT")

    def write(self, commits: Sequence[Commit], snapshots: Sequence[Snapshot]) -> list[int | None]:
        """Each commit's position, or None for one that did not extend its stream."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            positions = [self._append(commit) for commit in commits]
            for each in snapshots:
                row = (each.stream_id, each.seq, each.commit_id, each.format, each.state)
                self._db.execute(f"REPLACE INTO snapshots VALUES ({_KEY}, ?, ?, ?, ?)", row)
        return positions

    def close(self) -> None:
        self._db.close()

    def _append(self, commit: Commit) -> int | None:
        if commit.prev is None:
            self._db.execute("INSERT OR IGNORE INTO streams (id) VALUES (?)", (commit.stream_id,))
        row = (commit.last_seq, commit.commit_id, FORMAT, encode_body(commit.body), commit.stream_id, commit.prev)
        cursor = self._db.execute(_APPEND, row)
        if not cursor.rowcount:
            return None
        self._project(commit, cursor.lastrowid)
        if commit.body.summary:
            self._summarize(commit.stream_id, commit.body.summary)
        return cursor.lastrowid

    def _project(self, commit: Commit, position: int | None) -> None:
        execute, stream_id, time_ms = self._db.execute, commit.stream_id, commit.body.time_ms
        for event in commit.body.events:
            if type(event) is FlowPlanned:
                execute(
                    f"INSERT INTO flows (stream, id, definition_id, version, created_ms) VALUES ({_KEY}, ?, ?, ?, ?)",
                    (stream_id, stream_id, event.definition_id, event.version, time_ms),
                )
            elif type(event) is RequestOpened:
                execute(
                    f"INSERT INTO requests VALUES (?, {_KEY}, 'open', ?, ?, ?)",
                    (event.question.request_id, stream_id, time_ms, position, event.question.service),
                )
            elif type(event) is RequestClosed:
                execute("UPDATE requests SET status = ? WHERE id = ?", (event.status, event.request_id))
            elif type(event) is DefinitionSubmitted:
                execute(
                    "INSERT INTO definitions VALUES (?, ?, ?, ?, ?, ?)",
                    (event.plan.id, event.version, event.digest, event.plan.display_name, time_ms, position),
                )

    def _summarize(self, stream_id: str, summary: Summary) -> None:
        execute = self._db.execute
        execute(
            f"UPDATE flows SET status = ?, phase_id = ? WHERE stream = {_KEY}",
            (summary.status, summary.phase_id, stream_id),
        )
        if summary.busy or summary.due_ms is not None:
            execute(f"REPLACE INTO attention VALUES ({_KEY}, ?, ?)", (stream_id, summary.busy, summary.due_ms))
        else:
            execute(f"DELETE FROM attention WHERE stream = {_KEY}", (stream_id,))
