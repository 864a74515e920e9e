"""The backend for one machine: a file in WAL mode, and an `flock` for each live run."""

import os
import socket
import sqlite3
import threading
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from flowcage.seam.journal import ID_LENGTH, run_active
from flowcage.store.base import Connection, Database
from flowcage.store.schema import VERSION
from flowcage.store.sqlite import erasing, files
from flowcage.store.sqlite.errors import cannot_write, explained, store_failed
from flowcage.store.sqlite.files import SqliteConnection, transaction
from flowcage.store.sqlite.flushing import Flusher
from flowcage.store.sqlite.locks import FileLock, is_locked, locked_runs

T = TypeVar("T")


class _Kept(threading.local):
    """What a thread has, between its `keep_open` and its `close`."""

    wanted = False
    connection: SqliteConnection | None = None
    file: os.stat_result
    locks: list[FileLock]


class Sqlite(Database):
    poll_seconds = 0.1

    def __init__(self, path: Path, lock_wait: float) -> None:
        self.name = str(path)
        self.locks = path.with_name(f"{path.name}-locks")
        self._path = path
        self._lock_wait = lock_wait
        self._kept = _Kept()
        self._flusher = Flusher(path)
        self._copy: tuple[object, SqliteConnection] | None = None
        """For an old store that cannot be migrated in place: the state of its files, and a migrated copy."""
        self._copy_lock = threading.RLock()

    def location(self) -> str:
        # Machines that share a Docker daemon or a cluster may each have a store at this path.
        return f"{socket.gethostname()}:{self._path}"

    def read(self, work: Callable[[Connection], T]) -> T:
        with explained(self._path):
            if kept := self._kept_connection():
                with transaction(kept, "DEFERRED"):
                    return work(kept)
            connection, version = self._open_to_read()
            with closing(connection):
                if version < VERSION and not self._try_to_migrate(connection):
                    with self._copy_lock:
                        return work(self._migrated_copy(connection))
                with transaction(connection, "DEFERRED"):
                    return work(connection)

    def write(self, work: Callable[[Connection], T]) -> T:
        with explained(self._path):
            if not self._kept.wanted:
                with closing(self._open_to_write()) as connection:
                    with transaction(connection):
                        result = work(connection)
                    self._flusher.now()
                return result
            kept = self._kept_connection()
            if kept is None:
                kept = self._open_to_write()
                self._kept.connection, self._kept.file = kept, self._path.stat()
            with transaction(kept):
                result = work(kept)
            self._flusher.soon()
            return result

    def flush(self) -> None:
        with explained(self._path):
            self._flusher.now()

    def lock(self, run_id: str, *, at_once: bool = False) -> FileLock:
        with explained(self._path):
            if at_once and is_locked(self.locks, run_id):
                raise run_active(run_id)
            lock = FileLock(self.locks, run_id)
        if self._kept.wanted:
            self._kept.locks = [*(kept for kept in self._kept.locks if kept.held), lock]
        return lock

    def locked(self, connection: Connection, run_ids: Collection[str]) -> set[str]:
        return {run_id for run_id in run_ids if is_locked(self.locks, run_id)}

    def unheld_locks(self) -> dict[str, str]:
        files = self.locks.glob("[0-9a-f]" * ID_LENGTH)
        return {path.name: str(path) for path in files if not is_locked(self.locks, path.name)}

    def erase(self, run_id: str) -> None:
        with explained(self._path):
            lock = self.lock(run_id)
            try:
                erasing.erase(self._path, self._lock_wait, run_id)
                self._flusher.now()
            finally:
                lock.release()

    def keep_open(self) -> None:
        self._kept.wanted, self._kept.locks = True, []

    def close(self) -> None:
        self._kept.wanted = False
        self._disconnect()
        self.flush()

    def _disconnect(self) -> None:
        if self._kept.connection is not None:
            self._kept.connection.close()
            self._kept.connection = None

    def _kept_connection(self) -> SqliteConnection | None:
        kept, path = self._kept, self._path
        # SQLite would go on writing to a file that nobody can find any more.
        if kept.connection is not None and not self._is_still(kept.file):
            if any(lock.held for lock in kept.locks):
                raise store_failed(path, "it was moved or deleted during a run", "put it back, or start again")
            self._disconnect()
        return kept.connection

    def _is_still(self, file: os.stat_result) -> bool:
        try:
            return os.path.samestat(file, self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _open_to_read(self) -> tuple[SqliteConnection, int]:
        if self._path.exists():
            connection, version = files.connect_to_read(self._path, self._lock_wait)
            if version != files.BLANK:
                return connection, version
            connection.close()
        return files.empty_store(), VERSION

    def _open_to_write(self) -> SqliteConnection:
        files.touch(self._path)
        connection, version = files.connect(self._path, self._lock_wait)
        try:
            if version == files.BLANK:
                files.set_up(connection, self._path)
            elif version < VERSION:
                self._migrate_in_place(connection)
            erasing.keep_reserve(self._path, connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _try_to_migrate(self, connection: SqliteConnection) -> bool:
        """Returns false if an earlier release is running a run in the file, or the file cannot be written."""
        if locked_runs(self.locks) or self._has_current_copy():
            return False
        try:
            self._migrate_in_place(connection)
        except sqlite3.OperationalError as error:
            if not cannot_write(error):
                raise
            return False
        return True

    def _migrate_in_place(self, connection: SqliteConnection) -> None:
        from flowcage.store.migrations import still_in_use

        # So that removing a run can give its space back.
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        with transaction(connection):
            # Another process may have migrated it meanwhile.
            if files.format_of(connection, self._path) == VERSION:
                return
            # A run that takes its lock after this look cannot write: its statements no longer fit the tables.
            if live := locked_runs(self.locks):
                raise still_in_use(str(self._path), live)
            self._migrate(connection)
        erasing.shrink(connection)

    def _migrate(self, connection: SqliteConnection) -> None:
        from flowcage.store.migrations import migrate

        migrate(connection, files.format_of(connection, self._path))
        connection.execute(f"PRAGMA user_version = {VERSION}")

    def _migrated_copy(self, original: SqliteConnection) -> SqliteConnection:
        """It is made again when the file has changed. SQLite keeps it in a temporary file that has no name."""
        if self._copy is None or not self._has_current_copy():
            state = self._state_of_files()
            copy = sqlite3.connect("", isolation_level=None, factory=SqliteConnection, check_same_thread=False)
            original.backup(copy)
            with transaction(copy):
                self._migrate(copy)
            self._copy = state, copy
        return self._copy[1]

    def _has_current_copy(self) -> bool:
        return self._copy is not None and self._copy[0] == self._state_of_files()

    def _state_of_files(self) -> object:
        found = [path.stat() for path in (self._path, Path(f"{self._path}-wal")) if path.exists()]
        return [(each.st_size, each.st_mtime_ns) for each in found if each.st_size]
