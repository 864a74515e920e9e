"""Opening the store's file, and creating it."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from flowcage.store.schema import VERSION, create_tables
from flowcage.store.sqlite.errors import cannot_write, store_failed

BLANK = 0
_APPLICATION_ID = int.from_bytes(b"flcg")
# Their rows are short, so one tree serves as both the table and its key.
_WITHOUT_ROWID = ("spend", "scopes")
# Closing a file drops this process's locks on it, so no thread may open the store while another is creating it.
_creating = threading.Lock()


class SqliteConnection(sqlite3.Connection):
    def write_long(self, table: str, column: str, where: str, values: Sequence[Any], data: bytes) -> None:
        # A bound value is copied twice, and one of the copies stays with the statement.
        self.execute(f"UPDATE {table} SET {column} = zeroblob(?) WHERE {where}", (len(data), *values))
        [row] = self.execute(f"SELECT rowid FROM {table} WHERE {where}", values).fetchone()
        with self.blobopen(table, column, row) as blob:
            blob.write(data)

    def create_table(self, name: str, columns: str) -> None:
        self.execute(f"CREATE TABLE {name} ({columns}) {'WITHOUT ROWID' * (name in _WITHOUT_ROWID)}")


@contextmanager
def transaction(connection: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    connection.execute(f"BEGIN {kind}")
    with connection:
        yield


def connect(
    path: Path, patience: float, options: str = "mode=rw", *, exclusive: bool = False
) -> tuple[SqliteConnection, int]:
    """A connection that waits `patience` seconds for a lock, and the file's format. Raises for a foreign file."""
    uri = f"{path.as_uri()}?{options}"
    with _creating:
        connection = sqlite3.connect(uri, timeout=patience, uri=True, isolation_level=None, factory=SqliteConnection)
    try:
        if exclusive:
            # Then the index of the write-ahead log stays in memory, and needs no file.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = format_of(connection, path)
        # A commit then survives any crash of this process; `Flusher` makes it survive a power cut.
        connection.execute("PRAGMA synchronous = NORMAL")
        # Only some builds have this on. Without it, rows that move leave copies that removing their run would miss.
        connection.execute("PRAGMA secure_delete = ON")
    except BaseException:
        connection.close()
        raise
    return connection, version


def connect_to_read(path: Path, patience: float) -> tuple[SqliteConnection, int]:
    try:
        return connect(path, patience)
    except sqlite3.OperationalError as error:
        if not cannot_write(error):
            raise
    # There is no room or no right to make the side files. Any live writer would have made them, so no lock is needed.
    if Path(f"{path}-wal").exists():
        return connect(path, patience, "mode=ro&vfs=unix-none", exclusive=True)
    return connect(path, patience, "immutable=1")


def format_of(connection: sqlite3.Connection, path: Path) -> int:
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, tables) == (0, 0):
        return BLANK
    if application != _APPLICATION_ID:
        raise store_failed(path, "it is another program's database", "choose another path")
    if version > VERSION:
        raise store_failed(path, f"it has format {version}, and this release reads up to {VERSION}", "upgrade flowcage")
    return int(version)


def touch(path: Path) -> None:
    with _creating, suppress(FileExistsError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Prompts and replies are private. SQLite gives its side files the same mode.
        path.touch(0o600, exist_ok=False)


def set_up(connection: SqliteConnection, path: Path) -> None:
    # Somebody else may have made the empty file.
    path.chmod(0o600)
    # Changing the journal mode does not wait for a lock, and other processes may be creating the store too.
    for tries_left in reversed(range(100)):
        try:
            # So that removing a run can give its space back. Only a file without tables can be given this.
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or not tries_left:
                raise
            time.sleep(0.02)
    with transaction(connection):
        if format_of(connection, path) == BLANK:
            _create(connection)


def empty_store() -> SqliteConnection:
    """What is read in place of a store that does not exist yet."""
    empty = sqlite3.connect(":memory:", isolation_level=None, factory=SqliteConnection)
    _create(empty)
    return empty


def _create(connection: SqliteConnection) -> None:
    create_tables(connection)
    connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {VERSION}")
