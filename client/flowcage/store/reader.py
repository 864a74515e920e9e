"""Looking up stored runs, from any process. These calls block."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.meta import Meta
from flowcage.seam.results import ChildFailure, RunSummary, cancelled_message
from flowcage.seam.spec import Launch, Plan
from flowcage.seam.spending import CallSpend, Spend, Usage
from flowcage.seam.stored import Status, StoredCall, StoredEvent, StoredRun
from flowcage.seam.text import one_line
from flowcage.seam.turns import Turn
from flowcage.store.base import Connection, Database, Row
from flowcage.store.history import last_event, read_charges, read_spend_by_call
from flowcage.store.lease import read_turns
from flowcage.store.records import Command, read, read_plan, read_question
from flowcage.store.schema import UNFINISHED
from flowcage.store.unowned import LATEST, read_events, summary_from_records

ID_LENGTH = 16
_RUN = f"""SELECT id, runs.attempt, status, paused, due_at, created_at, runs.started_at, ended_at, scope, origin, meta,
    summary {LATEST}"""
_WAITS_FOR_A_PERSON = """status IN (?, ?, ?) AND (paused = 1 OR EXISTS (SELECT 1 FROM questions AS asked
    WHERE asked.run_id = runs.id AND asked.attempt = runs.attempt AND answer IS NULL AND expired = 0
    AND (expires_at IS NULL OR expires_at > ?)))"""
_ALL = 2**62


class Reader:
    """A `run` argument is an id, or a beginning that only one id has.

    If `origin` has a `scope`, the object knows only the runs of that scope, and only by their whole ids.
    """

    def __init__(self, database: Database, origin: Mapping[str, Any] | None = None) -> None:
        self.database = database
        try:
            self.origin: dict[str, Any] = json.loads(json.dumps(dict(origin or {})))
        except (TypeError, ValueError) as error:
            raise invalid(f"a store's origin must be JSON: {error}") from None

    @property
    def scope(self) -> str | None:
        return scope_of(self.origin)

    async def watch(self) -> AsyncIterator[None]:
        """Yields at once, and then each time that the store may have changed."""
        while True:
            yield
            await asyncio.sleep(0.1)

    def runs(self, limit: int = -1) -> list[StoredRun]:
        """By their latest start, newest first."""
        return self._select([], [], "runs.started_at", _ALL if limit < 0 else limit)

    def page(
        self, limit: int, before: tuple[float, str] | None = None, status: Status | None = None, waiting: bool = False
    ) -> list[StoredRun]:
        """By their creation, newest first. `before` is the `created_at` and the `id` of the last page's last run."""
        found: list[StoredRun] = []
        while len(found) < limit:
            conditions, values = (["(created_at, id) < (?, ?)"], [*before]) if before else ([], [])
            if status is not None:
                conditions.append("status = ?")
                values.append("running" if status == "interrupted" else status)
            if waiting:
                conditions.append(_WAITS_FOR_A_PERSON)
                values += [*UNFINISHED, time.time()]
            runs = self._select(conditions, values, "created_at", limit)
            # Whether a run is live is not in its row.
            found += (run for run in runs if status in (None, run.status))
            if len(runs) < limit:
                break
            before = runs[-1].created_at, runs[-1].id
        return found[:limit]

    def get(self, run: str) -> StoredRun:
        with self.database.reading() as connection:
            found = self._get(connection, self._resolve(connection, run))
        return self._confirmed(found)

    def plan(self, run: str) -> Plan:
        with self.database.reading() as connection:
            return read_plan(self._latest(connection, "plan", run))[0]

    def value_json(self, run: str) -> str | None:
        """`None` until the run has ended."""
        with self.database.reading() as connection:
            value = self._latest(connection, "value", run)
            return None if value is None else str(value, "utf-8")

    def value(self, run: StoredRun) -> Any:
        """The value of that very attempt, even if the run has been resumed since. `None` unless it completed."""
        with self.database.reading() as connection:
            query = "SELECT value FROM attempts WHERE run_id = ? AND attempt = ? AND value IS NOT NULL"
            row = connection.execute(query, (self._resolve(connection, run.id), run.attempt)).fetchone()
            return json.loads(row[0]) if row and run.status == "completed" else None

    def events(self, run: str, after: int = 0, limit: int = _ALL) -> list[StoredEvent]:
        """The events of all attempts whose number is above `after`."""
        with self.database.reading() as connection:
            return read_events(connection, self._resolve(connection, run), after, limit)

    def summary_so_far(self, run: str) -> RunSummary:
        with self.database.reading() as connection:
            why = WorkflowError(ErrorCode.CANCELLED, "it has not ended")
            return summary_from_records(connection, self._resolve(connection, run), why)

    def last_event(self, run: str) -> int:
        with self.database.reading() as connection:
            return last_event(connection, self._resolve(connection, run))

    def calls(self, run: str, only: str | None = None) -> Iterator[tuple[str, StoredCall]]:
        """Each call by its key, or `only` that one. One at a time, since they may be large."""
        joined = "FROM calls LEFT JOIN outcomes USING (run_id, attempt, position) WHERE run_id = ?"
        one, keys = ("", ()) if only is None else ("AND calls.key = ?", (only,))
        tries = f"SELECT calls.key, attempt, position {joined} {one} ORDER BY coalesce(reusable, 0), attempt, position"
        details = f"SELECT prompt, options, reply, failure, usage {joined} AND attempt = ? AND position = ?"
        with self.database.reading() as connection:
            run_id = self._resolve(connection, run)
            for key, place in {key: place for key, *place in connection.execute(tries, (run_id, *keys))}.items():
                prompt, options, reply, failure, usage = connection.execute(details, (run_id, *place)).fetchone()
                failure, usage = failure and read(ChildFailure, failure), usage and read(Usage, usage)
                yield (
                    key,
                    StoredCall(
                        place[0], prompt.decode(), json.loads(options), reply and reply.decode(), failure, usage
                    ),
                )

    def transcript(self, run: str, seq: int) -> list[Turn]:
        """The turns of all attempts at the call that is number `seq` in the latest one."""
        with self.database.reading() as connection:
            run_id = self._resolve(connection, run)
            query = "SELECT call_key FROM events WHERE run_id = ? AND attempt = ? AND seq = ? LIMIT 1"
            row = connection.execute(query, (run_id, self._latest(connection, "runs.attempt", run_id), seq)).fetchone()
            if row is None:
                raise invalid(f"run {run_id} has no child {seq}")
            return read_turns(connection, run_id, row[0])

    def spend(self, run: str | None = None, since: float = 0, until: float = float("inf")) -> Spend:
        """Of one run, over all its attempts, or of all the runs that this object knows."""
        with self.database.reading() as connection:
            where, values = "time >= ? AND time < ?", [since, until]
            if run is not None:
                return Spend.of(
                    read_charges(connection, f"{where} AND run_id = ?", [*values, self._resolve(connection, run)])
                )
            if self.scope is not None:
                where += " AND run_id IN (SELECT id FROM runs WHERE scope = ?)"
            return Spend.of(read_charges(connection, where, [*values, *filter(None, [self.scope])]))

    def spend_by_call(self, run: str, attempt: int) -> dict[str, CallSpend]:
        """By each call's key."""
        with self.database.reading() as connection:
            return read_spend_by_call(connection, self._resolve(connection, run), attempt)

    def workspace(self, run: str) -> tuple[bytes | None, list[bytes]]:
        """What the run's workspace was copied from, if it ever used one, and its snapshots in order."""
        return self.base(run), self.snapshots(run)

    def base(self, run: str) -> bytes | None:
        query = "SELECT data FROM bases JOIN runs ON digest = base WHERE id = ? ORDER BY part"
        return b"".join(self._blobs(query, run)) or None

    def snapshots(self, run: str) -> list[bytes]:
        return self._blobs("SELECT data FROM snapshots WHERE run_id = ? ORDER BY position", run)

    def commands(self, run_ids: Sequence[str]) -> list[Command]:
        """What has been asked of these runs, oldest first."""
        # Filtered here, since few are ever waiting, and a worker may have more runs than a statement has values.
        wanted = set(run_ids)
        with self.database.reading() as connection:
            rows = connection.execute("SELECT run_id, id, kind, data FROM commands ORDER BY time, id")
            return [
                Command(run_id, name, kind, json.loads(data)) for run_id, name, kind, data in rows if run_id in wanted
            ]

    def _select(self, conditions: list[str], values: list[Any], order: str, limit: int) -> list[StoredRun]:
        if self.scope is not None:
            conditions, values = [*conditions, "scope = ?"], [*values, self.scope]
        where = f"WHERE {' AND '.join(conditions)}" if conditions else ""
        with self.database.reading() as connection:
            rows = connection.execute(f"{_RUN} {where} ORDER BY {order} DESC, id DESC LIMIT ?", (*values, limit))
            runs = self._stored_runs(connection, list(rows))
        return [self._confirmed(run) for run in runs]

    def _blobs(self, query: str, run: str) -> list[bytes]:
        with self.database.reading() as connection:
            return [data for (data,) in connection.execute(query, (self._resolve(connection, run),))]

    def _latest(self, connection: Connection, column: str, run: str) -> Any:
        query = f"SELECT {column} {LATEST} WHERE id = ?"
        return connection.execute(query, (self._resolve(connection, run),)).fetchone()[0]

    def _id(self, run: str) -> str:
        with self.database.reading() as connection:
            return self._resolve(connection, run)

    def _resolve(self, connection: Connection, run: str) -> str:
        if not isinstance(run, str):
            raise invalid(f"a run's id is a string, not {type(run).__name__}")
        found: list[str] = []
        if re.fullmatch(f"[0-9a-f]{{1,{ID_LENGTH}}}", run):
            # A range, which the index serves. No id has a letter beyond f.
            query, values = "SELECT id FROM runs WHERE id >= ? AND id < ? LIMIT 6", (run, f"{run}g")
            if self.scope is not None:
                query, values = "SELECT id FROM runs WHERE id = ? AND scope = ?", (run, self.scope)
            found = [run_id for (run_id,) in connection.execute(query, values)]
        if len(found) == 1:
            return found[0]
        shown = repr(one_line(run, 80))
        if found:
            message = f"several runs begin with {shown} ({', '.join(found)}); give more of the id"
        elif self.scope is not None:
            message = f"this scope has no run {shown}; give the whole id"
        else:
            message = f"the store {self.database.name} has no run {shown}; `flowcage runs` lists them"
        raise WorkflowError(ErrorCode.RUN_NOT_FOUND, message)

    def _get(self, connection: Connection, run_id: str) -> StoredRun:
        return self._stored_runs(connection, list(connection.execute(f"{_RUN} WHERE id = ?", (run_id,))))[0]

    def _stored_runs(self, connection: Connection, rows: list[Row]) -> list[StoredRun]:
        held = self.database.held(connection, [row[0] for row in rows])
        return [self._stored_run(connection, row, is_held=row[0] in held) for row in rows]

    def _stored_run(self, connection: Connection, row: Row, *, is_held: bool) -> StoredRun:
        run_id, attempt, status, paused, due_at, created_at, started_at, ended_at, scope, origin, meta, summary = row
        summary, questions = summary and read(RunSummary, summary), []
        # Held, it counts as running: a resume may be waiting for a sandbox, and nobody else can have it yet.
        if is_held:
            status, ended_at, summary = "running", None, None
        elif status in UNFINISHED and (cancel := pending_cancel(connection, run_id)):
            status, summary = "cancelled", summary_from_records(connection, run_id, cancel)
        elif status == "running":
            status = "interrupted"
        if summary is None and row[2] in UNFINISHED:
            query = """SELECT data FROM questions WHERE run_id = ? AND attempt = ? AND answer IS NULL AND expired = 0
                AND (expires_at IS NULL OR expires_at > ?) ORDER BY asked_at, id"""
            questions = [read_question(data) for (data,) in connection.execute(query, (run_id, attempt, time.time()))]
        return StoredRun(
            *(run_id, read(Meta, meta), status, attempt, created_at, started_at, ended_at, summary, json.loads(origin)),
            scope=scope and json.loads(scope),
            paused=bool(paused),
            launch=Launch(
                "cli" if "flags" in (notes := json.loads(origin)) else "sdk",
                notes.get("directory"),
                notes.get("flags", {}),
            ),
            questions=tuple(questions),
            wakes_at=due_at if status == "suspended" and not paused else None,
        )

    def _confirmed(self, run: StoredRun) -> StoredRun:
        """A run that looks interrupted may have ended, and let go of its lease, since its row was read."""
        while run.status == "interrupted":
            with self.database.reading() as connection:
                row = connection.execute(f"{_RUN} WHERE id = ?", (run.id,)).fetchone()
                before, run = run, self._stored_runs(connection, [row])[0] if row else run
            if run == before:
                break
        return run


def scope_of(origin: Mapping[str, Any]) -> str | None:
    """As it is stored. JSON, so that any value of a released store's origin keeps its meaning."""
    scope = origin.get("scope")
    return None if scope is None else json.dumps(scope, sort_keys=True)


def pending_cancel(connection: Connection, run_id: str) -> WorkflowError | None:
    query = "SELECT data FROM commands WHERE run_id = ? AND kind = 'cancel' ORDER BY time LIMIT 1"
    row = connection.execute(query, (run_id,)).fetchone()
    return WorkflowError(ErrorCode.CANCELLED, cancelled_message(json.loads(row[0])["reason"])) if row else None
