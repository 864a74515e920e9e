"""Removing a run, which must work on a full disk: that is where it is most needed.

Even a deletion is written to the log first, and a log can be emptied only into a file that has room to grow. So a
reserve is set aside beside the store, and the log is kept smaller than that.
"""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from flowcage.store.log import delete_if_unused, objects_of, unused_objects
from flowcage.store.schema import VERSION
from flowcage.store.sqlite.errors import cannot_write
from flowcage.store.sqlite.files import connect, transaction

_RESERVE_BYTES = 6 << 20
_PAGE_BYTES = 4096
_AT_ONCE = 16


def keep_reserve(path: Path, connection: sqlite3.Connection) -> None:
    with suppress(OSError):
        size = _size(_reserve(path))
        wanted = min(_RESERVE_BYTES, (shutil.disk_usage(path).free + size) // 8)
        if wanted > size:
            with open(_reserve(path), "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(bytes(wanted - size))
    pages = _size(_reserve(path)) * 2 // 3 // _PAGE_BYTES
    connection.execute(f"PRAGMA wal_autocheckpoint = {max(1, pages)}")


def erase(path: Path, patience: float, run_id: str) -> None:
    try:
        _at_once(path, patience, run_id)
    except sqlite3.OperationalError as error:
        if not cannot_write(error):
            raise
        _in_steps(path, patience, run_id)


def _at_once(path: Path, patience: float, run_id: str) -> None:
    connection, version = connect(path, patience)
    with closing(connection):
        with transaction(connection):
            digests = objects_of(connection, run_id) if version == VERSION else []
            _delete_rows(connection, run_id)
            delete_if_unused(connection, digests)
        shrink(connection)


def _in_steps(path: Path, patience: float, run_id: str) -> None:
    """The run's own row and its attempts go last, so a removal that is cut short can be repeated."""
    _reserve(path).unlink(missing_ok=True)
    connection, version = connect(path, patience)
    with closing(connection):
        _empty_log_if_it_fits(connection, path)
        # Overwriting whole pages would take as much room as the run has.
        connection.execute("PRAGMA secure_delete = FAST")
        for table in sorted(_parts_of_a_run(connection) - {"attempts"}):
            key = ", ".join(row[1] for row in connection.execute(f"PRAGMA table_info({table})").fetchall() if row[5])
            some = f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE run_id = ? LIMIT ?)"
            while connection.execute(some, (run_id, _AT_ONCE * _AT_ONCE)).rowcount:
                _empty_log_if_it_fits(connection, path)
        for digest in unused_objects(connection) if version == VERSION else ():
            delete_if_unused(connection, [digest])
            _empty_log_if_it_fits(connection, path)
        with transaction(connection):
            _delete_rows(connection, run_id)
        shrink(connection)


def _parts_of_a_run(connection: sqlite3.Connection) -> set[str]:
    """The file is asked, since an old store on a full disk cannot be migrated until some runs are removed."""
    query = "SELECT each.name FROM sqlite_master AS each, pragma_table_info(each.name) AS its WHERE its.name = 'run_id'"
    return {name for (name,) in connection.execute(query) if name.isidentifier()}


def _delete_rows(connection: sqlite3.Connection, run_id: str) -> None:
    for table in _parts_of_a_run(connection):
        connection.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))
    connection.execute("DELETE FROM runs WHERE id = ?", (run_id,))


def shrink(connection: sqlite3.Connection) -> None:
    """Give free pages back to the disk, in small steps if it is full. What stays is used again by the store."""
    for step in (0, _AT_ONCE):
        with suppress(sqlite3.OperationalError):
            [free] = connection.execute("PRAGMA freelist_count").fetchone()
            for _ in range(0, free, step or free or 1):
                connection.executescript(f"PRAGMA incremental_vacuum({step})")
                _empty_log(connection)
            break
    _empty_log(connection)


def _empty_log_if_it_fits(connection: sqlite3.Connection, path: Path) -> None:
    """The file must grow by the pages that only the log has. A try that fails would use up the room that is left."""
    [pages] = connection.execute("PRAGMA page_count").fetchone()
    if pages * _PAGE_BYTES - _size(path) <= shutil.disk_usage(path).free:
        _empty_log(connection)


def _empty_log(connection: sqlite3.Connection) -> None:
    """The write-ahead log still has the run's text. This empties it, unless somebody is using it just now."""
    [patience] = connection.execute("PRAGMA busy_timeout").fetchone()
    connection.execute("PRAGMA busy_timeout = 0")
    with suppress(sqlite3.OperationalError):
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    connection.execute(f"PRAGMA busy_timeout = {patience}")


def _reserve(path: Path) -> Path:
    return path.with_name(f"{path.name}-reserve")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
