"""A database in memory that is safe to run other people's SQL in: it reaches no file, and its work is bounded."""

import itertools
import sqlite3

MAX_STEPS = 50_000_000
MAX_PAGES = 16_384
MAX_VALUE_BYTES = 16 * 2**20

_STEPS_PER_CALL = 1_000
_PRAGMAS = {
    *("table_xinfo", "foreign_key_list", "index_list", "index_info"),  # To describe tables.
    *("foreign_keys", "defer_foreign_keys", "page_count"),  # To try rows.
    *("data_version", "page_size"),  # Virtual tables ask for these.
}


def open_sandbox(image: bytes | None = None) -> sqlite3.Connection:
    """Open an empty database, or a copy of the one that `image` holds. Each statement commits by itself."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    connection.execute("PRAGMA temp_store = MEMORY")
    connection.execute("PRAGMA foreign_keys = OFF")
    if image:
        connection.deserialize(image)
    else:
        connection.execute(f"PRAGMA max_page_count = {MAX_PAGES}")
        connection.execute(f"PRAGMA temp.max_page_count = {MAX_PAGES}")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    connection.set_authorizer(_authorize)
    steps = itertools.count(step=_STEPS_PER_CALL)
    connection.set_progress_handler(lambda: next(steps) > MAX_STEPS, _STEPS_PER_CALL)
    return connection


def explain(error: sqlite3.Error) -> str:
    """Return SQLite's message, or a clearer one where the sandbox is the cause."""
    return {
        "SQLITE_AUTH": "a schema may not reach other files",
        "SQLITE_INTERRUPT": f"it takes more than {MAX_STEPS:,} steps to run",
        "SQLITE_FULL": f"it makes more than {MAX_PAGES:,} pages of data",
    }.get(getattr(error, "sqlite_errorname", ""), str(error))


def _authorize(action: int, subject: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_ATTACH:  # VACUUM INTO attaches its file too.
        return sqlite3.SQLITE_DENY
    if action == sqlite3.SQLITE_PRAGMA and (subject or "").lower() not in _PRAGMAS:
        return sqlite3.SQLITE_IGNORE
    return sqlite3.SQLITE_OK
