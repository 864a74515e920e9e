"""The store's file and its format."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flowcage.seam.errors import ErrorCode, WorkflowError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"flcg")
_BUSY_SECONDS = 30
_TABLES = """
CREATE TABLE runs (
    id TEXT PRIMARY KEY, created_at REAL NOT NULL, seed TEXT NOT NULL,
    origin TEXT NOT NULL,                   -- JSON: how the run was launched, for whoever resumes it
    attempt INTEGER NOT NULL, cancel_reason TEXT);
CREATE TABLE attempts (
    run_id TEXT NOT NULL, attempt INTEGER NOT NULL, started_at REAL NOT NULL, ended_at REAL,
    meta TEXT NOT NULL, summary TEXT,       -- JSON; no summary until the attempt has ended
    plan TEXT NOT NULL, value TEXT,         -- JSON
    PRIMARY KEY (run_id, attempt));
CREATE TABLE events (
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, attempt INTEGER NOT NULL, time REAL NOT NULL,
    call_key TEXT, data TEXT NOT NULL);
CREATE INDEX events_of_run ON events (run_id);
CREATE TABLE calls (
    run_id TEXT NOT NULL, key TEXT NOT NULL,
    reusable INTEGER NOT NULL, usage TEXT, failure TEXT, options TEXT NOT NULL,
    prompt TEXT NOT NULL, reply TEXT,       -- the reply is JSON, and null if the call failed or was cancelled
    PRIMARY KEY (run_id, key));
CREATE TABLE deliveries (                   -- the order in which the script was answered
    run_id TEXT NOT NULL, attempt INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL,
    PRIMARY KEY (run_id, attempt, position)) WITHOUT ROWID;
CREATE TABLE readings (                     -- what the clock read while the script handled an answer
    id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, key TEXT NOT NULL, numbers TEXT NOT NULL);
CREATE INDEX readings_of_run ON readings (run_id)
"""


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            fix = "it is damaged or not a store; move it aside, or restore it from a backup"
        elif name.startswith("SQLITE_BUSY"):
            fix = "another program holds it locked; close that one and try again"
        else:
            fix = "check the free space and the permissions of its folder, then resume the run"
        raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot use the run store {path} ({error}): {fix}") from error


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def open_database(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Prompts and replies are private. SQLite gives its side files the same mode.
        path.touch(0o600)
    database = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
    try:
        if _is_blank(database, path):
            _create_tables(database, path)
        # A commit then survives any crash of this process; only a power cut can take back the last few.
        database.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        database.close()
        raise
    database.row_factory = sqlite3.Row
    return database


def _is_blank(database: sqlite3.Connection, path: Path) -> bool:
    """Raises for a file that we must not touch."""
    application, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, tables) == (0, 0):
        return True
    if application != _APPLICATION_ID:
        raise WorkflowError(ErrorCode.STORE_FAILED, f"{path} is another program's database; choose another path")
    if version > VERSION:
        message = (
            f"the run store {path} has format {version}, and this flowcage reads up to {VERSION}; upgrade flowcage"
        )
        raise WorkflowError(ErrorCode.STORE_FAILED, message)
    return False


def _create_tables(database: sqlite3.Connection, path: Path) -> None:
    # Changing the journal mode does not wait for a lock, and other processes may be creating the store too.
    for tries_left in reversed(range(100)):
        try:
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
