"""What other processes ask of a run's owner, and carrying out a cancel for a run that has none."""

import json
import secrets
from collections.abc import Collection
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Command
from flowcage.seam.results import cancelled_message
from flowcage.store.base import Connection, Database, RunLock, insert
from flowcage.store.events import end_unowned
from flowcage.store.schema import UNFINISHED


def add_command(connection: Connection, run_id: str, kind: str, data: dict[str, Any], now: float) -> None:
    row = run_id, secrets.token_hex(8), now, kind, json.dumps(data).encode()
    insert(connection, "commands (run_id, id, time, kind, data)", [row])


def read_commands(connection: Connection, run_ids: Collection[str]) -> list[Command]:
    """Oldest first."""
    # Filtered here, since few are ever waiting, and a worker may have more runs than a statement has values.
    rows = connection.execute("SELECT run_id, id, kind, data FROM commands ORDER BY time, id")
    return [Command(run_id, name, kind, json.loads(data)) for run_id, name, kind, data in rows if run_id in run_ids]


def pending_cancel(connection: Connection, run_id: str) -> WorkflowError | None:
    query = "SELECT data FROM commands WHERE run_id = ? AND kind = 'cancel' ORDER BY time LIMIT 1"
    row = connection.execute(query, (run_id,)).fetchone()
    return WorkflowError(ErrorCode.CANCELLED, cancelled_message(json.loads(row[0])["reason"])) if row else None


def has_pending_cancel(database: Database, run_id: str) -> bool:
    return database.read(lambda connection: pending_cancel(connection, run_id)) is not None


def obey_cancel(database: Database, run_id: str, lock: RunLock, now: float) -> None:
    """Carry out a cancel that no owner lived to see, if there is one."""

    def end(connection: Connection) -> None:
        lock.confirm(connection)
        row = connection.execute(f"SELECT status FROM runs WHERE id = ? {database.row_lock}", (run_id,)).fetchone()
        cancel = pending_cancel(connection, run_id)
        if row and row[0] in UNFINISHED and cancel:
            end_unowned(connection, run_id, cancel, now)
        connection.execute("DELETE FROM commands WHERE run_id = ?", (run_id,))

    if has_pending_cancel(database, run_id):
        database.write(end)
