"""The store as a worker sees it: which runs are due, which have lost their owner, and which are old. These block."""

import json
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.store.base import Hold
from flowcage.store.lease import Lease, is_due
from flowcage.store.schema import UNFINISHED
from flowcage.store.store import Store
from flowcage.store.unowned import LATEST, end_unowned

MOST_CRASHES = 4
_DUE = "due_at <= ? AND paused = 0 AND status != 'running'"
_IDS_AT_ONCE = 500


@dataclass(frozen=True)
class Due:
    run_id: str
    scope: str | None
    crashes: int


class Queue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._mine, self._values = ("", []) if store.scope is None else ("AND scope = ?", [store.scope])

    @property
    def lease_seconds(self) -> float:
        return self._database.lease_seconds

    def prepare(self) -> None:
        with self._database.writing():
            pass

    def due(self, most: int) -> list[Due]:
        """The first `most` in each scope: those that a drain or a death interrupted, then the longest due."""
        order = "PARTITION BY scope ORDER BY (status = 'queued' AND attempt > 0) DESC, due_at"
        query = f"""SELECT id, scope, crashes FROM (
            SELECT id, scope, crashes, due_at, row_number() OVER ({order}) AS place
            FROM runs WHERE {_DUE} {self._mine}) AS waiting WHERE place <= ? ORDER BY place, due_at"""
        with self._database.reading() as connection:
            rows = list(connection.execute(query, (time.time(), *self._values, most)))
            being_started = self._database.held(connection, [row[0] for row in rows])
        return [Due(run_id, _name(scope), crashes) for run_id, scope, crashes in rows if run_id not in being_started]

    def find(self, run_id: str) -> Due | None:
        query = f"SELECT scope, crashes FROM runs WHERE id = ? AND {_DUE} {self._mine}"
        with self._database.reading() as connection:
            row = connection.execute(query, (run_id, time.time(), *self._values)).fetchone()
            return Due(run_id, _name(row[0]), row[1]) if row else None

    def asleep(self) -> dict[str, float | None]:
        """The runs that are suspended or paused, each with the time from which it is due."""
        query = f"""SELECT id, due_at, paused FROM runs
            WHERE (status = 'suspended' OR (status = 'queued' AND paused = 1)) {self._mine}"""
        with self._database.reading() as connection:
            rows = connection.execute(query, self._values)
            return {run_id: None if paused else due_at for run_id, due_at, paused in rows}

    def running(self) -> Counter[str | None]:
        """How many runs each scope has, on any worker."""
        query = "SELECT scope, count(*) FROM runs WHERE status = 'running' AND due_at IS NOT NULL GROUP BY scope"
        with self._database.reading() as connection:
            return Counter({_name(scope): count for scope, count in connection.execute(query)})

    def depth(self) -> list[tuple[str, str, int, float]]:
        """For each scope and unfinished status: its runs, and for how long the first has been due with no worker."""
        query = f"""SELECT scope, status, count(*), min(CASE WHEN {_DUE} THEN due_at END) FROM runs
            WHERE status IN (?, ?, ?) {self._mine} GROUP BY status, scope"""
        with self._database.reading() as connection:
            rows = connection.execute(query, (now := time.time(), *UNFINISHED, *self._values))
            return [(_name(scope) or "", status, count, now - (due_at or now)) for scope, status, count, due_at in rows]

    def stirring(self, run_ids: Collection[str]) -> dict[str, bool]:
        """Of runs that were asleep, those that are due (true) or have ended or gone (false)."""
        ids, now = list(run_ids), time.time()
        found = dict.fromkeys(ids, False)
        with self._database.reading() as connection:
            for start in range(0, len(ids), _IDS_AT_ONCE):
                some = ids[start : start + _IDS_AT_ONCE]
                query = f"SELECT id, status, due_at, paused FROM runs WHERE id IN ({','.join('?' * len(some))})"
                for run_id, status, due_at, paused in connection.execute(query, some):
                    if status in UNFINISHED:
                        found[run_id] = True
                        if not is_due(status, due_at, paused, now):
                            del found[run_id]
            for run_id in self._database.held(connection, [run_id for run_id, due in found.items() if due]):
                del found[run_id]
        return found

    def requeue_orphans(self) -> bool:
        """A run whose process has died goes back into the queue, unless it has been at too many such deaths."""
        query = f"SELECT id FROM runs WHERE status = 'running' AND due_at IS NOT NULL {self._mine}"
        with self._database.reading() as connection:
            running = {run_id for (run_id,) in connection.execute(query, self._values)}
            orphans = running - self._database.held(connection, running)
        found = False
        for run_id in orphans:
            if hold := self._store.try_hold(run_id):
                found = True
                try:
                    self._requeue(run_id, hold)
                finally:
                    hold.release()
        return found

    def _requeue(self, run_id: str, hold: Hold) -> None:
        with self._database.writing() as connection:
            hold.confirm(connection)
            query = "SELECT crashes, progress FROM runs WHERE id = ? AND status = 'running'"
            if (row := connection.execute(query, (run_id,)).fetchone()) is None:
                return
            count = "SELECT count(*) FROM {} WHERE run_id = ?"
            progress = sum(
                connection.execute(count.format(table), (run_id,)).fetchone()[0] for table in ("outcomes", "turns")
            )
            crashes = row[0] + 1 if progress == row[1] else 1
            if crashes >= MOST_CRASHES:
                message = (
                    f"its worker died {crashes} times in a row while the run got no further, so it was given up: "
                    "look at the workers' logs, then resume it"
                )
                end_unowned(connection, run_id, WorkflowError(ErrorCode.RUN_ABANDONED, message))
            else:
                update = "UPDATE runs SET status = 'queued', due_at = ?, crashes = ?, progress = ? WHERE id = ?"
                connection.execute(update, (time.time(), crashes, progress, run_id))

    def fail(self, lease: Lease, why: WorkflowError) -> None:
        """End a run that can never begin or go on."""
        with self._database.writing() as connection:
            lease.hold.confirm(connection)
            end_unowned(connection, lease.run_id, why)

    def postpone(self, seconds: float, crash: str | None, lease: Lease) -> None:
        """With `crash`, the run may itself be why it could not start."""
        with self._database.writing() as connection:
            lease.hold.confirm(connection)
            update = "UPDATE runs SET due_at = ?, crashes = crashes + ? WHERE id = ? AND due_at IS NOT NULL"
            connection.execute(update, (time.time() + seconds, int(crash is not None), lease.run_id))
            [crashes] = connection.execute("SELECT crashes FROM runs WHERE id = ?", (lease.run_id,)).fetchone()
            if crash is not None and crashes >= MOST_CRASHES:
                message = f"it was given up after {crashes} tries to start it, the last with: {crash}"
                end_unowned(connection, lease.run_id, WorkflowError(ErrorCode.RUN_ABANDONED, message))

    def remove_older_than(self, seconds: float, most: int) -> int:
        """Only runs that have ended. Returns how many it found."""
        query = f"""SELECT id {LATEST}
            WHERE created_at < ? AND ended_at < ? {self._mine} ORDER BY created_at LIMIT ?"""
        cutoff = time.time() - seconds
        with self._database.reading() as connection:
            old = [run_id for (run_id,) in connection.execute(query, (cutoff, cutoff, *self._values, most))]
        for run_id in old:
            # Somebody may have resumed or removed it meanwhile.
            with suppress(WorkflowError):
                self._store.remove(run_id)
        return len(old)


def _name(scope_json: str | None) -> str | None:
    return None if scope_json is None else str(json.loads(scope_json))
