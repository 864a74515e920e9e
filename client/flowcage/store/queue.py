"""The store as a worker sees it: which runs are due, which have lost their owner, and which are old. These block."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import ID_LENGTH
from flowcage.seam.stored import Backlog
from flowcage.store.base import Connection, RunLock, reads, writes
from flowcage.store.crashes import MOST_CRASHES, count_crash, give_up_if_hopeless
from flowcage.store.events import end_unowned
from flowcage.store.lease import Lease, is_due
from flowcage.store.run_store import RunStore
from flowcage.store.schema import LATEST_ATTEMPT, UNFINISHED
from flowcage.store.sqlite.database import Sqlite
from flowcage.store.sqlite.locks import is_locked

_DUE = "due_at <= ? AND paused = 0 AND status != 'running'"
_FIRST_TO_LAST = "(status = 'queued' AND attempt > 0) DESC, due_at"
_IDS_AT_ONCE = 500


@dataclass(frozen=True)
class Due:
    run_id: str
    scope: str | None
    crashes: int


class Queue:
    def __init__(self, store: RunStore) -> None:
        self.database = store.database
        self._store = store
        self._now = store.clock.now
        self._in_scope = "" if store.scope is None else "AND scope = ?"
        self._scope = [] if store.scope is None else [store.scope]

    @reads
    def due(self, connection: Connection, most: int) -> list[Due]:
        """The first `most` in each scope: those that a drain or a death interrupted, then the longest due."""
        order = f"PARTITION BY scope ORDER BY {_FIRST_TO_LAST}"
        query = f"""SELECT id, scope, crashes FROM (
            SELECT id, scope, crashes, due_at, row_number() OVER ({order}) AS place
            FROM runs WHERE {_DUE} {self._in_scope}) AS waiting WHERE place <= ? ORDER BY place, due_at"""
        found = [Due(*row) for row in connection.execute(query, (self._now(), *self._scope, most))]
        being_started = self.database.locked(connection, [due.run_id for due in found])
        return [due for due in found if due.run_id not in being_started]

    @reads
    def find(self, connection: Connection, run_id: str) -> Due | None:
        query = f"SELECT id, scope, crashes FROM runs WHERE id = ? AND {_DUE} {self._in_scope}"
        row = connection.execute(query, (run_id, self._now(), *self._scope)).fetchone()
        return Due(*row) if row else None

    @reads
    def asleep(self, connection: Connection) -> dict[str, float | None]:
        """The runs that are suspended or paused, each with the time from which it is due."""
        query = f"""SELECT id, due_at, paused FROM runs
            WHERE (status = 'suspended' OR (status = 'queued' AND paused = 1)) {self._in_scope}"""
        return {run_id: None if paused else due_at for run_id, due_at, paused in connection.execute(query, self._scope)}

    @reads
    def running(self, connection: Connection) -> Counter[str | None]:
        """How many runs each scope has, on any worker."""
        query = "SELECT scope, count(*) FROM runs WHERE status = 'running' AND due_at IS NOT NULL GROUP BY scope"
        return Counter(dict(connection.execute(query)))

    @reads
    def backlogs(self, connection: Connection) -> dict[str, Backlog]:
        """For each named scope, its runs that are running or due."""
        query = f"""SELECT id, scope, status FROM runs WHERE scope IS NOT NULL AND due_at IS NOT NULL
            AND (status = 'running' OR ({_DUE})) {self._in_scope} ORDER BY {_FIRST_TO_LAST}, id"""
        found: dict[str, Backlog] = defaultdict(Backlog)
        for run_id, scope, status in connection.execute(query, (self._now(), *self._scope)):
            (found[scope].running if status == "running" else found[scope].due).append(run_id)
        return dict(found)

    @reads
    def locked(self, connection: Connection, run_ids: Sequence[str]) -> set[str]:
        return self.database.locked(connection, run_ids)

    @reads
    def depth(self, connection: Connection) -> list[tuple[str, str, int, float]]:
        """For each scope and unfinished status: its runs, and for how long the first has been due with no worker."""
        query = f"""SELECT scope, status, count(*), min(CASE WHEN {_DUE} THEN due_at END) FROM runs
            WHERE status IN (?, ?, ?) {self._in_scope} GROUP BY status, scope"""
        now = self._now()
        rows = connection.execute(query, (now, *UNFINISHED, *self._scope))
        return [(scope or "", status, count, now - (due_at or now)) for scope, status, count, due_at in rows]

    @reads
    def due_or_ended(self, connection: Connection, run_ids: Sequence[str]) -> tuple[set[str], set[str]]:
        """Of these runs, those that may be taken up now, and those that have ended or been removed."""
        now, due, ended = self._now(), set(), set(run_ids)
        for start in range(0, len(run_ids), _IDS_AT_ONCE):
            some = run_ids[start : start + _IDS_AT_ONCE]
            query = f"SELECT id, status, due_at, paused FROM runs WHERE id IN ({','.join('?' * len(some))})"
            for run_id, status, due_at, paused in connection.execute(query, some):
                if status in UNFINISHED:
                    ended.remove(run_id)
                    if is_due(status, due_at, paused, now):
                        due.add(run_id)
        return due - self.database.locked(connection, due), ended

    def requeue_orphans(self) -> list[str]:
        """Returns the runs whose process has died. Each goes back into the queue, unless too many have died with it."""
        found = []
        for run_id in self._orphans():
            if lock := self.database.try_lock(run_id):
                found.append(run_id)
                try:
                    self._requeue(run_id, lock)
                finally:
                    lock.release()
        return found

    def remove_stale_locks(self) -> list[str]:
        """A process that is killed just before a run is stored, or just after its end, leaves the file of its lock.

        That of an unfinished run goes when the run is taken up or removed. Returns the paths of those removed.
        """
        if not isinstance(self.database, Sqlite):
            return []
        folder = self.database.locks
        unheld = [path.name for path in folder.glob("[0-9a-f]" * ID_LENGTH) if not is_locked(folder, path.name)]
        removed = []
        for run_id in self.due_or_ended(unheld)[1] if unheld else ():
            if lock := self.database.try_lock(run_id):
                lock.release()
                removed.append(str(folder / run_id))
        return removed

    @reads
    def _orphans(self, connection: Connection) -> set[str]:
        query = f"SELECT id FROM runs WHERE status = 'running' AND due_at IS NOT NULL {self._in_scope}"
        running = {run_id for (run_id,) in connection.execute(query, self._scope)}
        return running - self.database.locked(connection, running)

    @writes
    def _requeue(self, connection: Connection, run_id: str, lock: RunLock) -> None:
        lock.confirm(connection)
        update = "UPDATE runs SET status = 'queued', due_at = ? WHERE id = ? AND status = 'running'"
        if connection.execute(update, (self._now(), run_id)).rowcount:
            count_crash(connection, run_id)
            give_up_if_hopeless(connection, run_id, self._now())

    @writes
    def fail(self, connection: Connection, why: WorkflowError, lease: Lease) -> None:
        """End a run that can never begin or go on."""
        lease.lock.confirm(connection)
        end_unowned(connection, lease.run_id, why, self._now())

    @writes
    def postpone(self, connection: Connection, seconds: float, crash: str | None, lease: Lease) -> None:
        """With `crash`, the run may itself be why it could not start."""
        lease.lock.confirm(connection)
        update = "UPDATE runs SET due_at = ?, crashes = crashes + ? WHERE id = ? AND due_at IS NOT NULL"
        connection.execute(update, (self._now() + seconds, int(crash is not None), lease.run_id))
        [crashes] = connection.execute("SELECT crashes FROM runs WHERE id = ?", (lease.run_id,)).fetchone()
        if crash is not None and crashes >= MOST_CRASHES:
            message = f"it was given up after {crashes} tries to start it, the last with: {crash}"
            end_unowned(connection, lease.run_id, WorkflowError(ErrorCode.RUN_ABANDONED, message), self._now())

    @reads
    def ended_long_ago(self, connection: Connection, seconds: float, most: int) -> list[str]:
        cutoff = self._now() - seconds
        query = f"""SELECT id {LATEST_ATTEMPT}
            WHERE created_at < ? AND ended_at < ? {self._in_scope} ORDER BY created_at LIMIT ?"""
        return [run_id for (run_id,) in connection.execute(query, (cutoff, cutoff, *self._scope, most))]
