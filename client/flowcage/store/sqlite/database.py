"""The backend for one machine: a file in WAL mode, and an `flock` for each live run."""

import os
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from flowcage.seam.text import well_formed
from flowcage.store.base import Connection, Database, Hold, run_active
from flowcage.store.sqlite import erasing, files, format1
from flowcage.store.sqlite.faults import explained, store_failed
from flowcage.store.sqlite.files import SqliteConnection, transaction
from flowcage.store.sqlite.flushing import Flusher
from flowcage.store.sqlite.locks import RunLock, is_locked


class _Kept(threading.local):
    """What a thread has, between its `keep_open` and its `close`."""

    wanted = False
    connection: SqliteConnection | None = None
    file: os.stat_result
    locks: list[RunLock]


class Sqlite(Database):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.locks = path.with_name(f"{path.name}-locks")
        self._path = path
        self._kept = _Kept()
        self._flusher = Flusher(path)

    @contextmanager
    def reading(self) -> Iterator[SqliteConnection]:
        with explained(self._path):
            if kept := self._kept_connection():
                with transaction(kept, "DEFERRED"):
                    yield kept
            else:
                with closing(self._open_to_read()) as connection, transaction(connection, "DEFERRED"):
                    yield connection

    @contextmanager
    def reading_to_copy(self) -> Iterator[SqliteConnection]:
        with self.reading() as connection:
            if files.format_of(connection, self._path) != 1:
                yield connection
                return
            # A temporary copy is migrated, so that the earlier release can still open the file.
            with closing(sqlite3.connect("", isolation_level=None, factory=SqliteConnection)) as scratch:
                connection.backup(scratch)
                format1.migrate(scratch, self._path, self.locks)
                yield scratch

    @contextmanager
    def writing(self) -> Iterator[SqliteConnection]:
        with explained(self._path):
            if self._kept.wanted:
                if (kept := self._kept_connection()) is None:
                    kept = self._open_to_write()
                    self._kept.connection, self._kept.file = kept, self._path.stat()
                with transaction(kept):
                    yield kept
                self._flusher.soon()
            else:
                with closing(self._open_to_write()) as connection:
                    with transaction(connection):
                        yield connection
                    self._flusher.now()

    def flush(self) -> None:
        with explained(self._path):
            self._flusher.now()

    def hold(self, run_id: str, *, at_once: bool = False) -> RunLock:
        with explained(self._path):
            if at_once and is_locked(self.locks, run_id):
                raise run_active(run_id)
            lock = RunLock(self.locks, run_id)
        if self._kept.wanted:
            self._kept.locks = [*(kept for kept in self._kept.locks if kept.held), lock]
        return lock

    def held(self, connection: Connection, run_ids: Collection[str]) -> set[str]:
        return {run_id for run_id in run_ids if is_locked(self.locks, run_id)}

    def erase(self, run_id: str, hold: Hold) -> None:
        with explained(self._path):
            erasing.erase(self._path, run_id)
            self._flusher.now()

    def cancel_in_old_format(self, run_id: str, reason: str) -> bool:
        with explained(self._path):
            connection, version = files.connect(self._path)
            with closing(connection):
                if version == 1:
                    connection.execute("UPDATE runs SET cancel_reason = ? WHERE id = ?", (well_formed(reason), run_id))
        return version == 1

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
        if kept.connection is not None and not (path.exists() and os.path.samestat(kept.file, path.stat())):
            if any(lock.held for lock in kept.locks):
                raise store_failed(path, "it was moved or deleted during a run", "put it back, or start again")
            self._disconnect()
        return kept.connection

    def _open_to_read(self) -> SqliteConnection:
        if self._path.exists():
            connection, version = files.connect_to_read(self._path)
            if version == 1:
                format1.show_as_today(connection)
            if version != files.BLANK:
                return connection
            connection.close()
        return files.empty_store()

    def _open_to_write(self) -> SqliteConnection:
        files.touch(self._path)
        connection, version = files.connect(self._path)
        try:
            if version == files.BLANK:
                files.set_up(connection, self._path)
            elif version == 1:
                format1.migrate(connection, self._path, self.locks)
                erasing.shrink(connection)
            erasing.keep_reserve(self._path, connection)
        except BaseException:
            connection.close()
            raise
        return connection
