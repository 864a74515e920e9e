"""A schema in a PostgreSQL database, as a store's backend."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from flowcage.store import schema
from flowcage.store.base import Connection, Database, Hold
from flowcage.store.postgres import tables
from flowcage.store.postgres.address import Address
from flowcage.store.postgres.holds import Holds, RowHold, held
from flowcage.store.postgres.pool import Pool
from flowcage.store.postgres.transaction import Kind, transaction
from flowcage.store.sqlite.files import empty_store

# The rest of the lease is for noticing that a hold has expired, and for starting its run again.
_HOLD_SHARE = 0.8
_LOCK_WAIT_SECONDS = 30
# A server may be set to acknowledge a commit before it is on the disk. Any stricter setting stays.
_FLUSH_COMMITS = """SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'"""


class Postgres(Database):
    row_lock = "FOR UPDATE"

    def __init__(self, url: str) -> None:
        address = Address.read(url)
        self.name = address.name
        self._use_schema = f'SET LOCAL search_path = "{address.schema}"'
        self._holder = f"flowcage {secrets.token_hex(8)}"
        self._pool, self._renewers_pool = Pool(address, address.pool_size), Pool(address, 1)
        self._holds = Holds(self._holder, self.writing, self._renewing, lambda: self._hold_seconds)
        self._exists = self._is_current = False

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        if not self._exists:
            with self._read() as connection:
                self._exists = tables.exist(connection, self._pool)
        with self._read() if self._exists else closing(empty_store()) as connection:
            yield connection

    def writing(self) -> AbstractContextManager[Connection]:
        if not self._is_current:
            with self._write(self._pool, "repeatable") as connection:
                tables.make_current(connection, self._pool)
            self._exists = self._is_current = True
        return self._write(self._pool, "once")

    def hold(self, run_id: str, *, at_once: bool = False) -> RowHold:
        return self._holds.take(run_id)

    def held(self, connection: Connection, run_ids: Collection[str]) -> set[str]:
        return held(connection, run_ids)

    def lock_bases(self, connection: Connection) -> None:
        connection.execute("LOCK TABLE bases IN SHARE ROW EXCLUSIVE MODE")

    def erase(self, run_id: str, hold: Hold) -> None:
        with self.writing() as connection:
            hold.confirm(connection)
            base = connection.execute("DELETE FROM runs WHERE id = ? RETURNING base", (run_id,)).fetchone()
            for table in schema.PARTS_OF_A_RUN:
                connection.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))
            if base and base[0]:
                self.lock_bases(connection)
                connection.execute(schema.UNUSED_BASES)

    def close(self) -> None:
        self._pool.close()
        self._renewers_pool.close()

    @property
    def _hold_seconds(self) -> float:
        return self.lease_seconds * _HOLD_SHARE

    def _renewing(self) -> AbstractContextManager[Connection]:
        return self._write(self._renewers_pool, "repeatable")

    def _read(self) -> AbstractContextManager[Connection]:
        begin = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {self._use_schema}"
        return transaction(self._pool, begin, self.lease_seconds, "read")

    def _write(self, pool: Pool, kind: Kind) -> AbstractContextManager[Connection]:
        """Settings last for one transaction only, as they must behind a pooler."""
        begin = f"""BEGIN ISOLATION LEVEL READ COMMITTED; {self._use_schema};
            SET LOCAL application_name = '{self._holder}'; SET LOCAL lock_timeout = '{_LOCK_WAIT_SECONDS}s';
            SET LOCAL idle_in_transaction_session_timeout = {self._hold_seconds * 1000:.0f}; {_FLUSH_COMMITS}"""
        return transaction(pool, begin, self.lease_seconds, kind)
