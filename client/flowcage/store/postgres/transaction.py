"""A transaction that outlasts its connection.

When the connection breaks, the statements so far are sent again on a new one. If they give what they gave before,
whatever the caller has concluded from them still holds, and it need never know.
"""

import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeVar

import psycopg
from psycopg import errors

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.text import one_line
from flowcage.store.base import CutOff, Outdated, Row
from flowcage.store.postgres.pool import Line, Pool

T = TypeVar("T")
Kind = Literal["read", "repeatable", "once"]
# A line's last transaction. After a COMMIT that got no answer, this tells whether it took effect.
RECEIPTS = "line TEXT PRIMARY KEY, number BIGINT NOT NULL, time TIMESTAMPTZ NOT NULL"
_RECEIPT = """INSERT INTO receipts VALUES ('{}', {}, now()) ON CONFLICT (line)
    DO UPDATE SET number = excluded.number, time = excluded.time WHERE receipts.number < excluded.number"""
_LOST_A_RACE = (errors.DeadlockDetected, errors.SerializationFailure, errors.LockNotAvailable)
# Out of some resource, interrupted by an operator, or become a standby.
_PASSING_STATES = ("53", "57", "25006")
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

    def fingerprint(self) -> int:
        return hash((self.rowcount, *self.rows))


@contextmanager
def transaction(pool: Pool, begin: str, patience: float, kind: Kind) -> Iterator["Transaction"]:
    """`begin` is the SQL that opens it, and `patience` the seconds for which it waits out an outage."""
    with pool.line() as line:
        opened = Transaction(pool, line, begin, patience, receipt=kind == "once")
        try:
            yield opened
            if kind != "read":
                opened.commit()
        except (ValueError, TypeError, LookupError) as error:
            raise store_failed(pool, f"a record is unreadable: {error}", "restore it from a backup") from error
        finally:
            opened.roll_back()


class Transaction:
    def __init__(self, pool: Pool, line: Line, begin: str, patience: float, *, receipt: bool) -> None:
        line.transactions += 1
        self._pool = pool
        self._line = line
        self._begin = f"{begin}; {_RECEIPT.format(line.id, line.transactions)}" if receipt else begin
        self._patience = patience
        self._has_receipt = receipt
        self._sent: list[tuple[str, Row, int]] = []
        self._open = False

    def execute(self, sql: str, values: Row = (), /) -> Result:
        result = self._persist(lambda connection: _run(connection, sql, values))
        assert result is not None
        self._sent.append((sql, values, result.fingerprint()))
        return result

    def write_long(self, table: str, column: str, where: str, values: Row, data: bytes) -> None:
        self.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", (data, *values))

    def commit(self) -> None:
        if self._sent:
            cursor = self._persist(lambda connection: connection.execute("COMMIT"))
            assert cursor is None or cursor.statusmessage == "COMMIT", "the fault of a statement was swallowed"
            # If it had been committed before, the connection is still in the transaction that found that out.
            self._open = cursor is None
            self._pool.has_committed = True

    def roll_back(self) -> None:
        if self._open and (connection := self._line.connection) is not None:
            with suppress(psycopg.Error):
                connection.execute("ROLLBACK")
                self._open = False
        if self._open:
            self._line.hang_up()
            self._open = False

    def _persist(self, step: Callable[[psycopg.Connection[Any]], T]) -> T | None:
        """`None` if the whole transaction turns out to be committed."""
        pool, line, give_up_at = self._pool, self._line, None
        while True:
            try:
                connection = line.connection = line.connection or pool.connect()
                return step(connection) if self._open or self._start_over(connection) else None
            except psycopg.Error as error:
                broken = line.connection is None or line.connection.closed
                if not pool.has_connected:
                    raise store_failed(pool, error, "check its URL, and that the server is running") from None
                state = error.sqlstate or ""
                may_pass = pool.has_committed and state.startswith(_PASSING_STATES)
                if not (broken or may_pass or isinstance(error, _LOST_A_RACE)):
                    raise store_failed(pool, error, _FIXES.get(state, "see the server's log")) from None
                line.hang_up()
                self._open = False
                if give_up_at is None:
                    # Those who queued behind the first to notice an outage do not each wait their own turn.
                    give_up_at = (pool.down_since or time.monotonic()) + self._patience
                    logging.getLogger("flowcage").info("waiting for the run store: %s", one_line(str(error)))
                elif time.monotonic() < give_up_at:
                    time.sleep(_PAUSE_SECONDS)
                else:
                    raise store_failed(pool, error, _FIXES.get(state, _TRY_AGAIN), CutOff) from None

    def _start_over(self, connection: psycopg.Connection[Any]) -> bool:
        self._open = True
        begun = connection.execute(self._begin)
        if self._has_receipt and not begun.set_result(-1).rowcount:
            return False
        for sql, values, fingerprint in self._sent:
            if _run(connection, sql, values).fingerprint() != fingerprint:
                raise store_failed(self._pool, "the connection broke, and others changed it", _TRY_AGAIN, Outdated)
        return True


def _run(connection: psycopg.Connection[Any], sql: str, values: Row) -> Result:
    cursor = connection.execute(_numbered(sql), values, binary=True)
    return Result([] if cursor.rownumber is None else cursor.fetchall(), cursor.rowcount)


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def store_failed(pool: Pool, cause: object, fix: str, kind: type[WorkflowError] = WorkflowError) -> WorkflowError:
    # The server's details may quote a row, and so a prompt.
    said = (cause.diag.message_primary if isinstance(cause, psycopg.Error) else None) or " ".join(str(cause).split())
    message = f"cannot use the run store {pool.address.name} ({one_line(said, 400)}): {fix}"
    return kind(ErrorCode.STORE_FAILED, message)
