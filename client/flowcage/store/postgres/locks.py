"""Who has which run: a row that its holder keeps renewing, by the database's clock."""

import secrets
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from flowcage.seam.errors import WorkflowError
from flowcage.seam.journal import run_active
from flowcage.store.base import Connection, taken_over

HOLDS = "run_id TEXT PRIMARY KEY, token TEXT NOT NULL, holder TEXT NOT NULL, until TIMESTAMPTZ NOT NULL"
_FROM_NOW = "clock_timestamp() + make_interval(secs => ?)"
# A holder that froze in the middle of a transaction still has that one's locks.
_END_ITS_TRANSACTIONS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = ? AND usename = session_user AND pid != pg_backend_pid() AND state != 'idle'"""
_RENEWED_AT = 0.8
_TICK_SECONDS = 0.05
T = TypeVar("T")


class Write(Protocol):
    def __call__(self, work: Callable[[Connection], T], /) -> T: ...


@dataclass(eq=False)
class RowLock:
    run_id: str
    locks: "Locks"
    sure_until: float
    """By our own clock. It was read before the database's, so this comes first."""
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def lapsed(self) -> bool:
        return time.monotonic() > self.sure_until

    def confirm(self, connection: Connection) -> None:
        # This lock keeps the row from being deleted, and not from being renewed.
        query = "SELECT 1 FROM holds WHERE run_id = ? AND token = ? FOR KEY SHARE"
        if not connection.execute(query, (self.run_id, self.token)).fetchone():
            raise taken_over(self.run_id)

    def release(self) -> None:
        self.locks.release(self)


class Locks:
    """The locks of one process. A thread renews them on a connection of its own, so no other work makes it late."""

    def __init__(self, holder: str, write: Write, write_renewal: Write, seconds: Callable[[], float]) -> None:
        self._holder = holder
        self._write = write
        self._write_renewal = write_renewal
        self._seconds = seconds
        self._mutex = threading.Lock()
        self._ours: set[RowLock] = set()
        self._has_renewer = False

    def take(self, run_id: str) -> RowLock:
        expired = "FROM holds WHERE run_id = ? AND until < clock_timestamp()"

        def insert_row(connection: Connection) -> RowLock:
            if gone := connection.execute(f"SELECT holder {expired}", (run_id,)).fetchone():
                connection.execute(_END_ITS_TRANSACTIONS, gone)
                connection.execute(f"DELETE {expired}", (run_id,))
            seconds = self._seconds()
            lock = RowLock(run_id, self, time.monotonic() + seconds)
            insert = f"""INSERT INTO holds (run_id, token, holder, until) VALUES (?, ?, ?, {_FROM_NOW})
                ON CONFLICT DO NOTHING"""
            if not connection.execute(insert, (run_id, lock.token, self._holder, seconds)).rowcount:
                raise run_active(run_id)
            return lock

        lock = self._write(insert_row)
        with self._mutex:
            self._ours.add(lock)
            if not self._has_renewer:
                self._has_renewer = True
                threading.Thread(target=self._keep_renewing, name="flowcage-leases", daemon=True).start()
        return lock

    def release(self, lock: RowLock) -> None:
        with self._mutex:
            if lock not in self._ours:
                return
            self._ours.remove(lock)
        # If this fails, the row expires.
        delete = "DELETE FROM holds WHERE run_id = ? AND token = ?"
        with suppress(WorkflowError):
            self._write(lambda connection: connection.execute(delete, (lock.run_id, lock.token)))

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._mutex:
                ours = list(self._ours)
                if not ours:
                    self._has_renewer = False
                    return
            began, seconds = time.monotonic(), self._seconds()
            ours = [lock for lock in ours if lock.sure_until]
            if any(lock.sure_until < began + seconds * _RENEWED_AT for lock in ours):
                with suppress(WorkflowError):
                    renewed = self._renew([lock.token for lock in ours], seconds)
                    for lock in ours:
                        lock.sure_until = began + seconds if lock.token in renewed else 0

    def _renew(self, tokens: list[str], seconds: float) -> set[str]:
        update = f"UPDATE holds SET until = {_FROM_NOW} WHERE token = ANY(?) RETURNING token"
        return self._write_renewal(
            lambda connection: {token for (token,) in connection.execute(update, (seconds, tokens))}
        )


def locked(connection: Connection, run_ids: Collection[str]) -> set[str]:
    query = "SELECT run_id FROM holds WHERE run_id = ANY(?) AND until >= now()"
    return {run_id for (run_id,) in connection.execute(query, (list(run_ids),))} if run_ids else set()
