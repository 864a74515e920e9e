"""Looking up, cancelling and removing stored runs, from any process. These calls block."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from flowcage.seam.agents import Usage
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.events import Event, RunInfo
from flowcage.seam.meta import Meta
from flowcage.seam.plan import Plan
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.text import one_line, well_formed
from flowcage.store.database import explained, open_database, transaction
from flowcage.store.locks import RunLock, is_locked
from flowcage.store.records import StoredCall, StoredEvent, StoredRun

Model = TypeVar("Model", bound=BaseModel)
_LATEST = "FROM runs JOIN attempts ON run_id = id AND attempt = (SELECT max(attempt) FROM attempts WHERE run_id = id)"
_RUN = f"SELECT id, attempt, created_at, started_at, ended_at, origin, meta, summary {_LATEST}"


class RunStore:
    """The store at `path`. A `run` argument is an id, or a beginning that only one id has.

    `origin` is stored with each run that is started or resumed through this object.
    """

    def __init__(self, path: str | PathLike[str], origin: Mapping[str, Any] | None = None) -> None:
        given = Path(os.path.expanduser(path)).resolve()
        self.path = given / "runs.db" if given.is_dir() else given
        self.locks = self.path.with_name(f"{self.path.name}-locks")
        try:
            self.origin: dict[str, Any] = json.loads(json.dumps(dict(origin or {})))
        except (TypeError, ValueError) as error:
            raise invalid(f"a store's origin must be JSON: {error}") from None

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with explained(self.path), closing(open_database(self.path, create=False)) as database:
            yield database

    def runs(self, limit: int = -1) -> list[StoredRun]:
        """Newest first."""
        with self._open() as database:
            rows = database.execute(f"{_RUN} ORDER BY started_at DESC LIMIT ?", (limit,)).fetchall()
            return [self._stored_run(database, row) for row in rows]

    def get(self, run: str) -> StoredRun:
        with self._open() as database:
            return self._stored_run(database, self._select(database, _RUN, run))

    def plan(self, run: str) -> Plan:
        return Plan(**json.loads(self._latest("plan", run)))

    def value_json(self, run: str) -> str | None:
        """`None` until the run has ended."""
        value: str | None = self._latest("value", run)
        return value

    def value(self, run: StoredRun) -> Any:
        """The value of that very attempt, even if the run has been resumed since. `None` unless it completed."""
        with self._open() as database:
            query = "SELECT value FROM attempts WHERE run_id = ? AND attempt = ? AND value NOTNULL"
            row = database.execute(query, (self._resolve(database, run.id), run.attempt)).fetchone()
            return json.loads(row[0]) if row and run.status == "completed" else None

    def events(self, run: str, after: int = 0) -> list[StoredEvent]:
        """The events of all attempts whose id is above `after`."""
        with self._open() as database:
            run_id, meta = self._select(database, f"SELECT id, meta {_LATEST}", run)
            info = RunInfo(id=run_id, meta=_read(Meta, meta))
            query = "SELECT id, attempt, time, call_key, data FROM events WHERE run_id = ? AND id > ? ORDER BY id"
            return [
                StoredEvent(number, attempt, time, key, _read_event(info, data))
                for number, attempt, time, key, data in database.execute(query, (run_id, after))
            ]

    def calls(self, run: str) -> Iterator[tuple[str, StoredCall]]:
        """Each call by its key, one at a time, since they may be large."""
        # A call that was cancelled while its reply was being committed has two endings, and the reply counts.
        query = """SELECT * FROM calls WHERE id IN (
            SELECT coalesce(max(iif(reusable, id, NULL)), max(id)) FROM calls WHERE run_id = ? GROUP BY key)"""
        with self._open() as database:
            for row in database.execute(query, (self._resolve(database, run),)):
                failure = row["failure"] and _read(ChildFailure, row["failure"])
                usage = row["usage"] and _read(Usage, row["usage"])
                options = json.loads(row["options"])
                yield row["key"], StoredCall(row["attempt"], row["prompt"], options, row["reply"], failure, usage)

    def request_cancel(self, run: str, reason: str) -> None:
        """Ask the process that owns the run to cancel it. It looks four times a second."""
        with self._open() as database:
            run_id = self._resolve(database, run)
            database.execute("UPDATE runs SET cancel_reason = ? WHERE id = ?", (well_formed(reason), run_id))

    def remove(self, run: str) -> str:
        with self._open() as database:
            run_id = self._resolve(database, run)
            lock = RunLock(self.locks, run_id)
            try:
                database.execute("PRAGMA secure_delete = ON")
                with transaction(database):
                    for table in ("attempts", "events", "calls", "deliveries", "readings"):
                        database.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))
                    database.execute("DELETE FROM runs WHERE id = ?", (run_id,))
            finally:
                lock.release()
            # The write-ahead log still has the run's text. This empties it, unless somebody is using it just now.
            database.execute("PRAGMA busy_timeout = 0")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return run_id

    def _latest(self, column: str, run: str) -> Any:
        with self._open() as database:
            return self._select(database, f"SELECT {column} {_LATEST}", run)[0]

    def _select(self, database: sqlite3.Connection, query: str, run: str) -> sqlite3.Row:
        # One snapshot, so that the run cannot be removed between the two queries.
        database.execute("BEGIN")
        with database:
            row: sqlite3.Row = database.execute(f"{query} WHERE id = ?", (self._resolve(database, run),)).fetchone()
        return row

    def _resolve(self, database: sqlite3.Connection, run: str) -> str:
        if not isinstance(run, str):
            raise invalid(f"a run's id is a string, not {type(run).__name__}")
        query = "SELECT id FROM runs WHERE substr(id, 1, length(:run)) = :run AND :run != '' LIMIT 6"
        found: list[str] = [row[0] for row in database.execute(query, {"run": well_formed(run)})]
        if len(found) == 1:
            return found[0]
        shown = repr(one_line(run, 80))
        if found:
            message = f"several runs begin with {shown} ({', '.join(found)}); give more of the id"
        else:
            message = f"the store {self.path} has no run {shown}; `flowcage runs` lists them"
        raise WorkflowError(ErrorCode.RUN_NOT_FOUND, well_formed(message))

    def _stored_run(self, database: sqlite3.Connection, row: sqlite3.Row) -> StoredRun:
        live = row["summary"] is None and is_locked(self.locks, row["id"])
        if row["summary"] is None and not live:
            # It may have ended, and let go of its lock, since the row was read.
            again = database.execute(f"{_RUN} WHERE id = ?", (row["id"],)).fetchone()
            if again not in (row, None):
                return self._stored_run(database, again)
        summary = row["summary"] and _read(RunSummary, row["summary"])
        return StoredRun(
            id=row["id"],
            meta=_read(Meta, row["meta"]),
            status=summary.stop_reason if summary else "running" if live else "interrupted",
            attempt=row["attempt"],
            created_at=row["created_at"],
            started_at=row["started_at"],
            ended_at=row["ended_at"],
            summary=summary,
            origin=json.loads(row["origin"]),
        )


def _read(model: type[Model], text: str) -> Model:
    # A later release may add fields without changing the format's version.
    return model.model_validate_json(text, extra="ignore")


def _read_event(info: RunInfo, data: str) -> Event:
    return _events().validate_python({**json.loads(data), "run": info}, extra="ignore")


@cache
def _events() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="type")])
