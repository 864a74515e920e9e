"""What the store knows of whether a run still needs its disk. These calls block."""

from dataclasses import dataclass
from typing import Literal

from flowcage.seam.workspace import DiskAddress
from flowcage.store.base import Connection, reads
from flowcage.store.log import read_disk
from flowcage.store.run_store import RunStore
from flowcage.store.schema import UNFINISHED

_LAST_EVENT_TIME = "(SELECT time FROM events WHERE run_id = runs.id ORDER BY number DESC LIMIT 1)"


@dataclass(frozen=True)
class DiskUse:
    state: Literal["live", "waiting", "interrupted", "ended", "gone"]
    disk: DiskAddress | None = None
    """The latest that was made for the run."""
    last_position: int = 0
    """Of the run's log. It shows whether the run has gone on since."""


class DiskRecords:
    def __init__(self, store: RunStore) -> None:
        self.database = store.database
        self._store = store

    @reads
    def use(self, connection: Connection, run_id: str) -> DiskUse:
        """It looks in all scopes, or another scope's run would seem to be gone."""
        row = connection.execute("SELECT status FROM runs WHERE id = ?", (run_id,)).fetchone()
        disk = read_disk(connection, run_id)
        query = "SELECT coalesce(max(position), 0) FROM entries WHERE run_id = ?"
        [position] = connection.execute(query, (run_id,)).fetchone()
        if self.database.locked(connection, [run_id]):
            return DiskUse("live", disk, position)
        if row is None:
            return DiskUse("gone")
        if row[0] not in UNFINISHED:
            return DiskUse("ended", disk, position)
        return DiskUse("interrupted" if row[0] == "running" else "waiting", disk, position)

    @reads
    def idle(self, connection: Connection, seconds: float) -> list[str]:
        """The runs that will not wake by themselves, and in which nothing has happened for so long."""
        scope = self._store.scope
        query = f"""SELECT id FROM runs WHERE status IN ('suspended', 'queued') AND (due_at IS NULL OR paused = 1)
            AND {_LAST_EVENT_TIME} < ? {"" if scope is None else "AND scope = ?"}"""
        values = [self._store.clock.now() - seconds, *filter(None, [scope])]
        return [run_id for (run_id,) in connection.execute(query, values)]
