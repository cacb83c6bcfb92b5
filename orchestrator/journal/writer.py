"""Writing to the SQLite store: commits, and the read models that follow from them, in one transaction."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from phaseline.orchestrator.core.catalog import DefinitionSubmitted
from phaseline.orchestrator.core.errors import Unavailable
from phaseline.orchestrator.core.flow.events import (
    ApprovalGiven,
    FlowPlanned,
    FlowPurged,
    PhaseRolledBack,
    RequestClosed,
    RequestOpened,
)
from phaseline.orchestrator.core.streams import Summary
from phaseline.orchestrator.journal.commits import FORMAT, Body, Commit, encode_body

KEY = "(SELECT key FROM streams WHERE id = ?)"
LAST_POSITION = """SELECT max(coalesce((SELECT max(position) FROM commits), 0),
                              coalesce((SELECT value FROM facts WHERE name = 'position'), 0))"""

_APPEND = """
    INSERT INTO commits (position, stream, last_seq, commit_id, format, part, record_offset, record_key, body)
    SELECT ?1, key, ?2, ?3, ?4, ?5, ?6, ?7, ?8 FROM streams
    WHERE id = ?9 AND NOT purged AND coalesce(
        (SELECT commit_id IS ?10 AND last_seq < ?2 FROM commits WHERE stream = key ORDER BY last_seq DESC LIMIT 1),
        ?10 IS NULL)
"""
_NOTABLE = {FlowPlanned, RequestOpened, ApprovalGiven, RequestClosed, DefinitionSubmitted, PhaseRolledBack, FlowPurged}


class Origin(NamedTuple):
    """Where Kafka has a commit."""

    partition: int | None = None
    offset: int | None = None
    key: bytes | None = None


_HERE = Origin()


class Snapshot(Struct, frozen=True):
    """A stream's state just after one commit."""

    stream_id: str
    seq: int
    commit_id: str
    format: int
    state: bytes


class Writer:
    """One thread at a time may use it."""

    synchronous = "FULL"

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
        self._db.executescript(
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {self.synchronous}; PRAGMA fullfsync = ON"
        )
        if not stored_format:
            schema = Path(__file__).with_name("schema.sql").read_text()
            self._db.executescript(f"BEGIN; {schema}; PRAGMA user_version = {FORMAT}; COMMIT")
        self._position: int = self._db.execute(LAST_POSITION).fetchone()[0]

    def write(self, commits: Sequence[Commit], snapshots: Sequence[Snapshot]) -> list[int | None]:
        """Each commit's position, or None for one that did not extend its stream."""
        positions = []
        with self._transaction():
            for commit in commits:
                positions.append(position := self._insert(commit, FORMAT, encode_body(commit.body), _HERE))
                if position is not None:
                    self._derive(commit.stream_id, commit.body, position, 0)
            self._keep(snapshots)
        return positions

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def _insert(self, commit: Commit, stored_format: int, body: bytes, origin: Origin) -> int | None:
        """Its position, if it extends its stream's last commit."""
        if commit.prev is None:
            self._db.execute("INSERT OR IGNORE INTO streams (id) VALUES (?)", (commit.stream_id,))
        row = (self._position + 1, commit.last_seq, commit.commit_id, stored_format, *origin, body)
        if not self._db.execute(_APPEND, (*row, commit.stream_id, commit.prev)).rowcount:
            return None
        self._position += 1
        return self._position

    def _keep(self, snapshots: Sequence[Snapshot]) -> None:
        for each in snapshots:
            row = (each.seq, each.commit_id, each.format, each.state, each.stream_id)
            self._db.execute(
                "REPLACE INTO snapshots SELECT key, ?, ?, ?, ? FROM streams WHERE id = ? AND NOT purged", row
            )

    def _purge(self, stream_id: str) -> None:
        self._forget_derived(stream_id)
        self._db.execute(f"DELETE FROM commits WHERE stream = {KEY}", (stream_id,))
        self._db.execute("UPDATE streams SET purged = max(purged, 1) WHERE id = ?", (stream_id,))
        # Subscribers hold positions, so none may come up again.
        self._db.execute("REPLACE INTO facts VALUES ('position', ?)", (self._position,))

    def _forget_derived(self, stream_id: str) -> None:
        for table in ("snapshots", "attention", "flows", "requests"):
            self._db.execute(f"DELETE FROM {table} WHERE stream = {KEY}", (stream_id,))

    def _derive(self, stream_id: str, body: Body, position: int, partition: int) -> None:
        execute, time_ms = self._db.execute, body.time_ms
        for event in body.events:
            if type(event) not in _NOTABLE:
                continue
            if type(event) is FlowPlanned:
                execute(
                    f"INSERT INTO flows (stream, id, definition_id, version, created_ms) VALUES ({KEY}, ?, ?, ?, ?)",
                    (stream_id, stream_id, event.definition_id, event.version, time_ms),
                )
            elif type(event) is RequestOpened:
                execute(
                    f"INSERT INTO requests VALUES (?, {KEY}, 'open', ?, ?, ?, '[]')",
                    (event.question.request_id, stream_id, time_ms, position, event.question.service),
                )
            elif type(event) is ApprovalGiven:
                sql = "UPDATE requests SET approved_by = json_insert(approved_by, '$[#]', ?) WHERE id = ?"
                execute(sql, (event.by, event.request_id))
            elif type(event) is RequestClosed:
                execute("UPDATE requests SET status = ? WHERE id = ?", (event.status, event.request_id))
            elif type(event) is DefinitionSubmitted:
                execute(
                    "REPLACE INTO definitions VALUES (?, ?, ?, ?, ?, ?)",
                    (event.plan.id, event.version, event.digest, event.plan.display_name, time_ms, position),
                )
            elif type(event) is PhaseRolledBack and event.version:
                execute(f"UPDATE flows SET version = ? WHERE stream = {KEY}", (event.version, stream_id))
            elif type(event) is FlowPurged:
                return self._purge(stream_id)
        return self._summarize(stream_id, body.summary, partition) if body.summary else None

    def _summarize(self, stream_id: str, summary: Summary, partition: int) -> None:
        execute = self._db.execute
        execute(
            f"UPDATE flows SET status = ?, phase_id = ?, stuck = ? WHERE stream = {KEY}",
            (summary.status, summary.phase_id, summary.stuck, stream_id),
        )
        if summary.runners or summary.due_ms is not None:
            runners = json.dumps(summary.runners) if summary.runners else None
            execute(f"REPLACE INTO attention VALUES ({KEY}, ?, ?, ?)", (stream_id, partition, runners, summary.due_ms))
        else:
            execute(f"DELETE FROM attention WHERE stream = {KEY}", (stream_id,))
