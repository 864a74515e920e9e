"""Who has which run: a row that its holder keeps renewing, by the database's clock."""

import secrets
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from flowcage.seam.errors import WorkflowError
from flowcage.store.base import Connection, run_active, taken_over

HOLDS = "run_id TEXT PRIMARY KEY, token TEXT NOT NULL, holder TEXT NOT NULL, until TIMESTAMPTZ NOT NULL"
_FROM_NOW = "clock_timestamp() + make_interval(secs => ?)"
# A holder that froze in the middle of a transaction still has that one's locks.
_END_ITS_TRANSACTIONS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = ? AND usename = session_user AND pid != pg_backend_pid() AND state != 'idle'"""
_RENEWED_AT = 0.8
_TICK_SECONDS = 0.05
Writing = Callable[[], AbstractContextManager[Connection]]


@dataclass(eq=False)
class RowHold:
    run_id: str
    holds: "Holds"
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
        self.holds.release(self)


class Holds:
    """One process's. A thread renews them all, on a connection of its own, so no other work can make it late."""

    def __init__(self, holder: str, writing: Writing, renewing: Writing, seconds: Callable[[], float]) -> None:
        self._holder = holder
        self._writing = writing
        self._renewing = renewing
        self._seconds = seconds
        self._lock = threading.Lock()
        self._ours: set[RowHold] = set()
        self._has_renewer = False

    def take(self, run_id: str) -> RowHold:
        expired = "FROM holds WHERE run_id = ? AND until < clock_timestamp()"
        with self._writing() as connection:
            if gone := connection.execute(f"SELECT holder {expired}", (run_id,)).fetchone():
                connection.execute(_END_ITS_TRANSACTIONS, gone)
                connection.execute(f"DELETE {expired}", (run_id,))
            hold = RowHold(run_id, self, time.monotonic() + (seconds := self._seconds()))
            insert = f"INSERT INTO holds VALUES (?, ?, ?, {_FROM_NOW}) ON CONFLICT DO NOTHING"
            if not connection.execute(insert, (run_id, hold.token, self._holder, seconds)).rowcount:
                raise run_active(run_id)
        with self._lock:
            self._ours.add(hold)
            if not self._has_renewer:
                self._has_renewer = True
                threading.Thread(target=self._keep_renewing, name="flowcage-leases", daemon=True).start()
        return hold

    def release(self, hold: RowHold) -> None:
        with self._lock:
            if hold not in self._ours:
                return
            self._ours.remove(hold)
        # If this fails, the row expires.
        with suppress(WorkflowError), self._writing() as connection:
            connection.execute("DELETE FROM holds WHERE run_id = ? AND token = ?", (hold.run_id, hold.token))

    def _keep_renewing(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if not (ours := list(self._ours)):
                    self._has_renewer = False
                    return
            began, seconds = time.monotonic(), self._seconds()
            ours = [hold for hold in ours if hold.sure_until]
            if any(hold.sure_until < began + seconds * _RENEWED_AT for hold in ours):
                with suppress(WorkflowError):
                    renewed = self._renew([hold.token for hold in ours], seconds)
                    for hold in ours:
                        hold.sure_until = began + seconds if hold.token in renewed else 0

    def _renew(self, tokens: list[str], seconds: float) -> set[str]:
        with self._renewing() as connection:
            update = f"UPDATE holds SET until = {_FROM_NOW} WHERE token = ANY(?) RETURNING token"
            return {token for (token,) in connection.execute(update, (seconds, tokens))}


def held(connection: Connection, run_ids: Collection[str]) -> set[str]:
    query = "SELECT run_id FROM holds WHERE run_id = ANY(?) AND until >= now()"
    return {run_id for (run_id,) in connection.execute(query, (list(run_ids),))} if run_ids else set()
