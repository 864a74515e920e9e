"""A schema in a PostgreSQL database, as a store's backend."""

import secrets
from collections.abc import Callable, Collection
from contextlib import closing
from typing import TypeVar

from flowcage.store.base import Connection, Database
from flowcage.store.log import delete_if_unused, objects_of
from flowcage.store.postgres import tables
from flowcage.store.postgres.address import Address
from flowcage.store.postgres.locks import Locks, RowLock, locked
from flowcage.store.postgres.pool import Pool
from flowcage.store.postgres.transaction import Kind, run_transaction
from flowcage.store.schema import PARTS_OF_A_RUN, VERSION
from flowcage.store.sqlite.files import empty_store

T = TypeVar("T")

# The rest of the lease is for noticing that a lock has expired, and for starting its run again.
_LOCK_SHARE = 0.8
# A server may be set to acknowledge a commit before it is on the disk. Any stricter setting stays.
_FLUSH_COMMITS = """SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'"""


class Postgres(Database):
    row_lock = "FOR UPDATE"
    poll_seconds = 0.25
    may_lose_commits = True

    def __init__(self, url: str, lock_wait: float) -> None:
        address = Address.read(url)
        self.name = address.name
        self._lock_wait = lock_wait
        self._use_schema = f'SET LOCAL search_path = "{address.schema}"'
        self._holder = f"flowcage {secrets.token_hex(8)}"
        # A server that is silent for longer than any wait for a lock has stopped answering.
        self._pool = Pool(address, address.pool_size, 2 * lock_wait)
        self._renewers_pool = Pool(address, 1, 2 * lock_wait)
        self._locks = Locks(self._holder, self.write, self._write_renewal, lambda: self._lock_seconds)
        self._is_readable = self._is_prepared = False

    def location(self) -> str:
        def ask(connection: Connection) -> str:
            # Hosts may spell one server's URL differently, and use one URL for different servers.
            if not connection.execute("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')").fetchone()[0]:
                return self.name
            query = "SELECT system_identifier, current_database() FROM pg_control_system()"
            server, database = connection.execute(query).fetchone()
            return f"{server}/{database}/{self._pool.address.schema}"

        return self._read(ask)

    def read(self, work: Callable[[Connection], T]) -> T:
        if not self._is_readable:
            version = self._read(lambda connection: tables.format_of(connection, self._pool))
            if version is None:
                with closing(empty_store()) as empty:
                    return work(empty)
            if version < VERSION:
                self.prepare()
            self._is_readable = True
        return self._read(work)

    def write(self, work: Callable[[Connection], T]) -> T:
        self.prepare()
        return self._write(self._pool, "once", work)

    def prepare(self) -> None:
        if not self._is_prepared:
            self._write(self._pool, "repeatable", lambda connection: tables.make_current(connection, self._pool))
            self._is_readable = self._is_prepared = True

    def lock(self, run_id: str, *, at_once: bool = False) -> RowLock:
        return self._locks.take(run_id)

    def locked(self, connection: Connection, run_ids: Collection[str]) -> set[str]:
        return locked(connection, run_ids)

    def keep_objects(self, connection: Connection) -> None:
        # Writers share this lock. Only that of `erase` conflicts with it.
        connection.execute("LOCK TABLE objects IN ROW EXCLUSIVE MODE")

    def erase(self, run_id: str) -> None:
        def delete(connection: Connection) -> None:
            lock.confirm(connection)
            digests = objects_of(connection, run_id)
            connection.execute("DELETE FROM runs WHERE id = ?", (run_id,))
            for table in PARTS_OF_A_RUN:
                connection.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))
            if digests:
                connection.execute("LOCK TABLE objects IN SHARE ROW EXCLUSIVE MODE")
                delete_if_unused(connection, digests)

        lock = self.lock(run_id)
        try:
            self.write(delete)
        finally:
            lock.release()

    def close(self) -> None:
        self._pool.close()
        self._renewers_pool.close()

    @property
    def _lock_seconds(self) -> float:
        return self.lease_seconds * _LOCK_SHARE

    def _write_renewal(self, work: Callable[[Connection], T]) -> T:
        return self._write(self._renewers_pool, "repeatable", work)

    def _read(self, work: Callable[[Connection], T]) -> T:
        begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._use_schema}"
        return run_transaction(self._pool, begin, self.lease_seconds, "read", work)

    def _write(self, pool: Pool, kind: Kind, work: Callable[[Connection], T]) -> T:
        """Settings last for one transaction only, as they must behind a pooler."""
        begin = f"""BEGIN ISOLATION LEVEL READ COMMITTED; {self._use_schema};
            SET LOCAL application_name = '{self._holder}'; SET LOCAL lock_timeout = {self._lock_wait * 1000:.0f};
            SET LOCAL idle_in_transaction_session_timeout = {self._lock_seconds * 1000:.0f}; {_FLUSH_COMMITS}"""
        return run_transaction(pool, begin, self.lease_seconds, kind, work)
