"""The store's file and its format. docs/runs.md says what a release may change."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line, well_formed

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"flcg")
_BUSY_SECONDS = 30
# Long columns come last, so that a query for the short ones need not read them.
_TABLES = """
CREATE TABLE runs (
    id TEXT PRIMARY KEY, created_at REAL NOT NULL, seed TEXT NOT NULL, cancel_reason TEXT);
CREATE TABLE attempts (                     -- the first start of a run, and each resume
    run_id TEXT NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, ended_at REAL,
    origin TEXT NOT NULL,                   -- JSON: how it was launched, for whoever resumes it
    meta TEXT NOT NULL, summary TEXT,       -- JSON; no summary until the attempt has ended
    plan TEXT NOT NULL, value TEXT,         -- JSON
    PRIMARY KEY (run_id, attempt));
CREATE TABLE events (
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL,
    call_key TEXT, data TEXT NOT NULL);
CREATE INDEX events_of_run ON events (run_id);
CREATE TABLE calls (                        -- every ending of a call that was not reused
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, attempt INTEGER NOT NULL, key TEXT NOT NULL,
    reusable INTEGER NOT NULL, usage TEXT, failure TEXT, options TEXT NOT NULL,
    prompt TEXT NOT NULL, reply TEXT);
CREATE INDEX calls_of_run ON calls (run_id);
CREATE TABLE deliveries (                   -- the order in which the script was answered
    run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
    PRIMARY KEY (run_id, attempt, position)) WITHOUT ROWID;
CREATE TABLE readings (                     -- what the clock read while the script handled an answer
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, key TEXT NOT NULL, numbers TEXT NOT NULL);
CREATE INDEX readings_of_run ON readings (run_id)
"""
_DAMAGED = "it is damaged or not a store; move it aside, or restore it from a backup"
_FIXES = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_ERROR: _DAMAGED,
    sqlite3.SQLITE_BUSY: "another program holds it locked; close that one and try again",
}
# Closing a file drops this process's locks on it, so no thread may open the store while another is creating it.
_creating = threading.Lock()


def store_failed(path: Path, cause: object, fix: str) -> WorkflowError:
    message = f"cannot use the run store {path} ({one_line(str(cause))}): {fix}"
    return WorkflowError(ErrorCode.STORE_FAILED, well_formed(message))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, MemoryError) as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        fix = _FIXES.get(primary_code, "check the free space and the permissions of its folder, then try again")
        raise store_failed(path, error, fix) from error
    except (ValueError, TypeError) as error:
        raise store_failed(path, f"a record is unreadable: {error}", _DAMAGED) from error


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def open_database(path: Path, *, create: bool) -> sqlite3.Connection:
    """Without `create`, a store that does not exist reads as an empty one."""
    with _creating, suppress(FileExistsError):
        if create:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Prompts and replies are private. SQLite gives its side files the same mode.
            path.touch(0o600, exist_ok=False)
    if not create and not path.exists():
        return _empty_store()
    database = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        if _is_blank(database, path):
            if not create:
                database.close()
                return _empty_store()
            _set_up(database, path)
        # A commit then survives any crash of this process; only a power cut can take back the last few.
        database.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        database.close()
        raise
    database.row_factory = sqlite3.Row
    return database


def _empty_store() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.executescript(_TABLES)
    return database


def _is_blank(database: sqlite3.Connection, path: Path) -> bool:
    """Raises for a file that we must not touch."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, tables) == (0, 0):
        return True
    if application != _APPLICATION_ID:
        raise store_failed(path, "it is another program's database", "choose another path")
    if version > VERSION:
        raise store_failed(path, f"it has format {version}, and this release reads up to {VERSION}", "upgrade flowcage")
    return False


def _set_up(database: sqlite3.Connection, path: Path) -> None:
    # Somebody else may have made the empty file.
    path.chmod(0o600)
    # Changing the journal mode does not wait for a lock, and other processes may be creating the store too.
    for tries_left in reversed(range(100)):
        try:
            # So that removing a run gives its space back. Only a file without tables can be given this.
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or not tries_left:
                raise
            time.sleep(0.02)
    with transaction(database):
        if _is_blank(database, path):
            for statement in _TABLES.split(";\n"):
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {VERSION}")
