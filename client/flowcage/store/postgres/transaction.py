"""Running a transaction so that it outlasts its connection: when that breaks, the work is run again on a new one."""

import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

import psycopg
from psycopg import errors

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Disconnected
from flowcage.seam.text import one_line
from flowcage.store.base import Connection, Row
from flowcage.store.postgres.pool import Pool, PooledConnection

T = TypeVar("T")
Kind = Literal["read", "repeatable", "once"]
"""A transaction that must take effect only `once` has a receipt."""

# A pooled connection's last transaction. After a COMMIT that got no answer, this tells whether it took effect.
RECEIPTS = "line TEXT PRIMARY KEY, number BIGINT NOT NULL, time TIMESTAMPTZ NOT NULL"
_RECEIPT = """INSERT INTO receipts (line, number, time) VALUES ('{}', {}, now()) ON CONFLICT (line)
    DO UPDATE SET number = excluded.number, time = excluded.time WHERE receipts.number < excluded.number"""
# Ids are compared as bytes, whatever the database's language.
_TYPES = {"TEXT": 'TEXT COLLATE "C"', "REAL": "DOUBLE PRECISION", "INTEGER": "BIGINT", "BLOB": "BYTEA"}
_LOST_A_RACE = (errors.DeadlockDetected, errors.SerializationFailure, errors.LockNotAvailable)
# Out of some resource, interrupted by an operator, or become a standby.
_TRANSIENT_STATES = ("53", "57", "25006")
_PAUSE_SECONDS = 0.2
_TRY_AGAIN = "its runs are kept; try again"
_FIXES = {
    "42501": "grant its user CREATE on the database, or make the schema for that user",
    "53100": "free some space on the database's disk",
    "25006": "name the primary, not a standby",
}


@dataclass
class Result:
    rows: list[tuple[Any, ...]]
    rowcount: int

    def fetchone(self) -> Any:
        return self.rows[0] if self.rows else None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)


class _Broken(Exception):
    """Names its transaction, since the work of one may use another, as when a store is copied."""

    def __init__(self, transaction: "Transaction", error: psycopg.Error) -> None:
        self.transaction = transaction
        self.error = error


class Transaction:
    def __init__(self, pool: Pool, pooled: PooledConnection) -> None:
        self._pool = pool
        self._pooled = pooled
        self._is_open = False

    def begin(self, sql: str) -> int:
        """Returns how many rows the last statement of `sql` has changed."""
        self._is_open = True
        return self._send(lambda connection: connection.execute(sql).set_result(-1).rowcount)

    def execute(self, sql: str, values: Row = (), /) -> Result:
        def run(connection: psycopg.Connection[Any]) -> Result:
            cursor = connection.execute(_numbered(sql), values, binary=True)
            return Result([] if cursor.rownumber is None else cursor.fetchall(), cursor.rowcount)

        return self._send(run)

    def write_long(self, table: str, column: str, where: str, values: Row, data: bytes) -> None:
        self.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", (data, *values))

    def create_table(self, name: str, columns: str) -> None:
        typed = re.sub(rf"\b({'|'.join(_TYPES)})\b", lambda found: _TYPES[found[0]], columns)
        self.execute(f"CREATE TABLE {name} ({typed})")

    def commit(self) -> None:
        status = self._send(lambda connection: connection.execute("COMMIT").statusmessage)
        assert status == "COMMIT", "the fault of a statement was swallowed"
        self._is_open = False
        self._pool.has_committed = True

    def roll_back(self) -> None:
        if self._is_open and self._pooled.connection is not None:
            with suppress(psycopg.Error):
                self._pooled.connection.execute("ROLLBACK")
                self._is_open = False
        if self._is_open:
            self._pooled.close()
            self._is_open = False

    def _send(self, step: Callable[[psycopg.Connection[Any]], T]) -> T:
        try:
            self._pooled.connection = self._pooled.connection or self._pool.connect()
            return step(self._pooled.connection)
        except psycopg.Error as error:
            raise _Broken(self, error) from None


def run_transaction(pool: Pool, begin: str, patience: float, kind: Kind, work: Callable[[Connection], T]) -> T:
    """`begin` is the SQL that opens it, and `patience` the seconds for which it waits out an outage."""
    with pool.borrow() as pooled:
        transaction = Transaction(pool, pooled)
        if kind == "once":
            pooled.transactions += 1
            begin = f"{begin}; {_RECEIPT.format(pooled.id, pooled.transactions)}"
        results: list[T] = []
        give_up_at = None
        while True:
            try:
                if transaction.begin(begin) == 0 and kind == "once":
                    # The last try's COMMIT took effect, although its answer was lost.
                    return results[-1]
                results.append(work(transaction))
                if kind != "read":
                    transaction.commit()
                return results[-1]
            except _Broken as broken:
                if broken.transaction is not transaction:
                    raise
                give_up_at = _prepare_to_retry(pool, pooled, broken.error, give_up_at, patience)
            except (ValueError, TypeError, LookupError) as error:
                raise store_failed(pool, f"a record is unreadable: {error}", "restore it from a backup") from error
            finally:
                transaction.roll_back()


def _prepare_to_retry(
    pool: Pool, pooled: PooledConnection, error: psycopg.Error, give_up_at: float | None, patience: float
) -> float:
    """Raises unless another try may help. Returns the time at which to give up."""
    if not pool.has_connected:
        raise store_failed(pool, error, "check its URL, and that the server is running") from None
    state = error.sqlstate or ""
    is_closed = pooled.connection is None or pooled.connection.closed
    is_transient = pool.has_committed and state.startswith(_TRANSIENT_STATES)
    if not (is_closed or is_transient or isinstance(error, _LOST_A_RACE)):
        raise store_failed(pool, error, _FIXES.get(state, "see the server's log")) from None
    pooled.close()
    if give_up_at is None:
        logging.getLogger("flowcage").info("waiting for the run store: %s", one_line(str(error)))
        # Those who queued behind the first to notice an outage do not each wait their own turn.
        return (pool.down_since or time.monotonic()) + patience
    if time.monotonic() >= give_up_at:
        raise store_failed(pool, error, _FIXES.get(state, _TRY_AGAIN), Disconnected) from None
    time.sleep(_PAUSE_SECONDS)
    return give_up_at


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def store_failed(pool: Pool, cause: object, fix: str, kind: type[WorkflowError] = WorkflowError) -> WorkflowError:
    # The server's details may quote a row, and so a prompt.
    said = (cause.diag.message_primary if isinstance(cause, psycopg.Error) else None) or " ".join(str(cause).split())
    message = f"cannot use the run store {pool.address.name} ({one_line(said, 400)}): {fix}"
    return kind(ErrorCode.STORE_FAILED, message)
