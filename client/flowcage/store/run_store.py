"""`RunStore`: reading, submitting, steering and removing stored runs, from any process. These calls block."""

import asyncio
import copy
import hashlib
import json
import os
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, misconfigured, needs_extra
from flowcage.seam.journal import ID_LENGTH, new_run_id
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Launch, Plan, RunSpec
from flowcage.seam.spending import CallSpend, Spend, spend_by_call
from flowcage.seam.spool import Spool
from flowcage.seam.stored import EventFields, Status, StoredCall, StoredEvent, StoredRun
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.turns import Turn
from flowcage.store import events, log
from flowcage.store.base import Connection, Database, Row, insert, reads, writes
from flowcage.store.commands import add_command, has_pending_cancel, obey_cancel, pending_cancel
from flowcage.store.lease import NEW_RUN, add_attempt
from flowcage.store.records import read, read_dataclass, read_event_fields, read_plan, read_question, read_turn
from flowcage.store.schema import LATEST_ATTEMPT, UNFINISHED
from flowcage.store.spend import charges_of, read_charges
from flowcage.store.sqlite.database import Sqlite
from flowcage.store.watch import Watcher

_RUN = f"""SELECT id, runs.attempt, status, paused, due_at, created_at, runs.started_at, ended_at, scope, origin,
    launch, meta, summary {LATEST_ATTEMPT}"""
_IS_OPEN = "answer IS NULL AND expired = 0 AND (expires_at IS NULL OR expires_at > ?)"
_WAITS_FOR_A_PERSON = f"""status IN (?, ?, ?) AND (paused = 1 OR EXISTS (SELECT 1 FROM questions AS asked
    WHERE asked.run_id = runs.id AND asked.attempt = runs.attempt AND {_IS_OPEN}))"""
_CALL_BYTES_AT_ONCE = 4 << 20
_EVENTS_AT_ONCE = 16_000
_KEYS_AT_ONCE = 2000
# With quotes or a prefix such as jdbc:, with a slash lost to `Path`, or as libpq's keywords.
_URL_LIKE = re.compile(
    r"""[\s"']*(([a-z][\w+.-]*:)+//|postgres(ql)?:/|(host|port|user|dbname|password)=\S*\s+\w+=)""", re.IGNORECASE
)

_SWITCHES = ("false", "true", "no", "yes", "off", "on", "none", "null", "0")


class RunStore:
    """The store at `path`, which names a file or is a `postgresql://` URL. Only the constructor is public.

    `origin` is the user's own notes, which are stored with each run that is started or resumed through this object.
    With a `scope`, the object knows only the runs of that scope, and only by their whole ids. Otherwise a `run`
    argument is an id, or a beginning that only one id has. `launch` is for flowcage's own commands, and `clock`
    is for tests.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        origin: Mapping[str, Any] | None = None,
        *,
        scope: str | None = None,
        launch: Launch | None = None,
        clock: Clock | None = None,
    ) -> None:
        refuse_a_switch(path)
        self.origin = _checked_origin(origin)
        self.scope = _checked_scope(scope)
        self.launch = launch
        self.clock = clock or Clock()
        self.path: Path | None = None
        """`None` in PostgreSQL."""
        self.database: Database
        if is_url(path):
            with needs_extra("postgres", "a store in PostgreSQL"):
                from flowcage.store.postgres.database import Postgres

            self.database = Postgres(os.fspath(path), self.clock.lock_wait)
        else:
            given = Path(os.path.expanduser(path)).resolve()
            self.path = given / "runs.db" if given.is_dir() else given
            self.database = Sqlite(self.path, self.clock.lock_wait)
        self.poll_seconds = self.clock.poll or self.database.poll_seconds
        self.watcher = Watcher(self.poll_seconds)

    @property
    def name(self) -> str:
        """Its path, or its URL without the password."""
        return self.database.name

    def within(self, scope: str | None) -> Self:
        """The same store as a tenant sees it."""
        if scope is None:
            return self
        if self.scope not in (None, scope):
            raise invalid(f"this store is confined to the scope {self.scope!r}, and cannot serve {scope!r}")
        confined = copy.copy(self)
        confined.scope = _checked_scope(scope)
        return confined

    def watch(self, run_id: str | None = None, *, wake: asyncio.Event | None = None) -> AsyncIterator[None]:
        """Yields at once, and then whenever the store, or that run, may have changed, or `wake` is set.

        Unlike the other methods, it is async. A change that is made through this object wakes it at once.
        """
        return self.watcher.watch(run_id, wake)

    # Finding runs.

    def page(
        self, limit: int, before: tuple[float, str] | None = None, status: Status | None = None, waiting: bool = False
    ) -> list[StoredRun]:
        """By their creation, newest first. `before` is the `created_at` and the `id` of the last page's last run."""
        conditions: list[str] = []
        values: list[Any] = []
        if self.scope is not None:
            conditions.append("scope = ?")
            values.append(self.scope)
        if status is not None:
            conditions.append("status = ?")
            values.append("running" if status == "interrupted" else status)
        if waiting:
            conditions.append(_WAITS_FOR_A_PERSON)
            values += [*UNFINISHED, self.clock.now()]

        found: list[StoredRun] = []
        while len(found) < limit:
            where = " AND ".join([*conditions, "(created_at, id) < (?, ?)"] if before else conditions) or "1 = 1"
            runs = self._select(f"{where} ORDER BY created_at DESC, id DESC LIMIT ?", [*values, *(before or ()), limit])
            # Whether a run is live is not in its row.
            found += (run for run in map(self._confirmed, runs) if status in (None, run.status))
            if len(runs) < limit:
                break
            before = runs[-1].created_at, runs[-1].id
        return found[:limit]

    @reads
    def ids_named(self, connection: Connection, name: str) -> list[str]:
        """The runs whose `meta` has this name, newest first. With no scope, only those that belong to none."""
        in_scope, values = ("scope IS NULL", ()) if self.scope is None else ("scope = ?", (self.scope,))
        query = f"SELECT id, meta {LATEST_ATTEMPT} WHERE {in_scope} ORDER BY created_at DESC, id DESC"
        return [run_id for run_id, meta in connection.execute(query, values) if read(Meta, meta).name == name]

    def get(self, run: str) -> StoredRun:
        return self._confirmed(self.database.read(lambda connection: self._get(connection, run)))

    def _get(self, connection: Connection, run: str) -> StoredRun:
        rows = connection.execute(f"{_RUN} WHERE id = ?", (self._resolve(connection, run),))
        return self._stored_runs(connection, list(rows))[0]

    @reads
    def _select(self, connection: Connection, where: str, values: Row) -> list[StoredRun]:
        return self._stored_runs(connection, list(connection.execute(f"{_RUN} WHERE {where}", values)))

    def _confirmed(self, run: StoredRun) -> StoredRun:
        """A run that looks interrupted may have ended, and released its lock, since its row was read."""
        while run.status == "interrupted":
            again = self._select("id = ?", [run.id])
            if again in ([], [run]):
                break
            [run] = again
        return run

    def _stored_runs(self, connection: Connection, rows: list[Row]) -> list[StoredRun]:
        locked = self.database.locked(connection, [row[0] for row in rows])
        return [self._stored_run(connection, row, is_locked=row[0] in locked) for row in rows]

    def _stored_run(self, connection: Connection, row: Row, *, is_locked: bool) -> StoredRun:
        run_id, attempt, status, paused, due_at, created_at, started_at, ended_at, scope, *texts = row
        origin, launch, meta, summary = texts
        is_unfinished = status in UNFINISHED
        cancel = pending_cancel(connection, run_id) if is_unfinished and not is_locked else None
        summary = summary and read(RunSummary, summary)
        if is_locked:
            # A resume may still be waiting for a sandbox, but nobody else can have the run.
            status, ended_at, summary = "running", None, None
        elif cancel is not None:
            status, summary = "cancelled", events.summary_so_far(connection, run_id, cancel)
        elif status == "running":
            status = "interrupted"
        questions = []
        if is_unfinished and summary is None:
            query = f"SELECT data FROM questions WHERE run_id = ? AND attempt = ? AND {_IS_OPEN} ORDER BY asked_at, id"
            found = connection.execute(query, (run_id, attempt, self.clock.now()))
            questions = [read_question(data) for (data,) in found]
        return StoredRun(
            id=run_id,
            meta=read(Meta, meta),
            status=status,
            attempt=attempt,
            created_at=created_at,
            started_at=started_at,
            ended_at=ended_at,
            summary=summary,
            origin=json.loads(origin),
            scope=scope,
            paused=bool(paused),
            questions=tuple(questions),
            wakes_at=due_at if status == "suspended" and not paused else None,
            launch=read_dataclass(Launch, launch),
        )

    def _resolve(self, connection: Connection, run: str) -> str:
        """The whole id of a run that this object knows."""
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

    def _latest(self, connection: Connection, column: str, run: str) -> Any:
        query = f"SELECT {column} {LATEST_ATTEMPT} WHERE id = ?"
        return connection.execute(query, (self._resolve(connection, run),)).fetchone()[0]

    def whole_id(self, run: str) -> str:
        return self.database.read(lambda connection: self._resolve(connection, run))

    # Reading one run.

    @reads
    def plan(self, connection: Connection, run: str) -> Plan:
        return read_plan(self._latest(connection, "plan", run))[0]

    @reads
    def value_json(self, connection: Connection, run: str) -> str | None:
        """`None` until the run has ended."""
        value = self._latest(connection, "value", run)
        return None if value is None else str(value, "utf-8")

    @reads
    def value(self, connection: Connection, run: StoredRun) -> Any:
        """The value of that very attempt, even if the run has been resumed since. `None` unless it completed."""
        query = "SELECT value FROM attempts WHERE run_id = ? AND attempt = ? AND value IS NOT NULL"
        row = connection.execute(query, (self._resolve(connection, run.id), run.attempt)).fetchone()
        return json.loads(row[0]) if row and run.status == "completed" else None

    @reads
    def events(self, connection: Connection, run: str, after: int = 0, limit: int = 2**62) -> list[StoredEvent]:
        """The events of all attempts whose number is above `after`."""
        return events.read_events(connection, self._resolve(connection, run), after, limit)

    def event_fields(self, run: str, after: int, until: int, *, brief: bool = False) -> Iterator[EventFields]:
        """For a fold: the events above `after` and up to `until`, as `events.read_event_rows` chooses them."""
        for first in range(after, until, _EVENTS_AT_ONCE):
            yield from read_event_fields(self._event_rows(run, first, min(until, first + _EVENTS_AT_ONCE), brief))

    @reads
    def _event_rows(self, connection: Connection, run: str, after: int, until: int, brief: bool) -> list[Row]:
        return events.read_event_rows(connection, self._resolve(connection, run), after, until, brief=brief)

    @reads
    def last_event(self, connection: Connection, run: str, attempt: int = 2**62) -> int:
        """The number of the last event of the attempts up to `attempt`, or 0."""
        return events.last_event(connection, self._resolve(connection, run), attempt)

    @reads
    def summary_so_far(self, connection: Connection, run: str) -> RunSummary:
        """For a run that has not ended. Its `stop_reason` is `left`."""
        return events.summary_so_far(connection, self._resolve(connection, run), None)

    def calls(self, run: str, only: str | None = None) -> Iterator[tuple[str, StoredCall]]:
        """Each call by its key, or `only` that one. They are read a few at a time, since they may be large."""
        run_id = self.whole_id(run)
        some: list[Row] = []
        size = 0
        spent: dict[int, dict[str, CallSpend]] = {}
        for one in self.database.read(lambda connection: log.choose_tries(connection, run_id, only)):
            some.append(one)
            size += one[-1]
            if size > _CALL_BYTES_AT_ONCE:
                yield from self._read_calls(run_id, some, spent)
                some, size = [], 0
        yield from self._read_calls(run_id, some, spent)

    @reads
    def _read_calls(
        self, connection: Connection, run_id: str, tries: Sequence[Row], spent: dict[int, dict[str, CallSpend]]
    ) -> list[tuple[str, StoredCall]]:
        """A call's charges also have what it reported after its outcome. `spent` caches them by attempt."""
        found = []
        for key, call in log.read_calls(connection, run_id, tries):
            if call.attempt not in spent:
                spent[call.attempt] = spend_by_call(charges_of(connection, run_id, call.attempt))
            charged = spent[call.attempt].get(key, CallSpend()).usage
            is_more = charged is not None and (call.usage is None or charged.exceeds(call.usage))
            found.append((key, replace(call, usage=charged) if is_more else call))
        return found

    @reads
    def transcript(self, connection: Connection, run: str, seq: int) -> list[Turn]:
        """The turns of all attempts at the call that is number `seq` in the latest one."""
        run_id = self._resolve(connection, run)
        return log.read_turns(connection, run_id, self._find_call(connection, run_id, seq)[0])

    def transcripts(self, run: str, keys: Iterable[str]) -> Iterator[tuple[str, list[Turn]]]:
        """Each of these calls' key and turns. They are read a few at a time, since they may be large."""
        left = deque(keys)
        while left:
            for found in self._some_transcripts(run, left):
                left.popleft()
                yield found

    @reads
    def _some_transcripts(self, connection: Connection, run: str, keys: Iterable[str]) -> list[tuple[str, list[Turn]]]:
        run_id, found, size = self._resolve(connection, run), [], 0
        for key in keys:
            rows = log.turn_rows(connection, run_id, key)
            found.append((key, [read_turn(*row) for row in rows]))
            size += sum(len(data) for *_, data in rows)
            if size > _CALL_BYTES_AT_ONCE:
                break
        return found

    @reads
    def call_key(self, connection: Connection, run: str, seq: int) -> str:
        return self._find_call(connection, self._resolve(connection, run), seq)[0]

    def _find_call(self, connection: Connection, run_id: str, seq: int) -> tuple[str, bool]:
        """The key of call `seq` of the latest attempt, and whether it has ended."""
        query = "SELECT type, call_key FROM events WHERE run_id = ? AND attempt = ? AND seq = ?"
        keys = dict(connection.execute(query, (run_id, self._latest(connection, "runs.attempt", run_id), seq)))
        if not keys:
            raise invalid(f"run {run_id} has no child {seq}")
        return next(iter(keys.values())), "workflow/agent-end" in keys or "workflow/agent-unstarted" in keys

    @reads
    def spend(
        self, connection: Connection, run: str | None = None, since: float = 0, until: float = float("inf")
    ) -> Spend:
        """Of one run, over all its attempts, or of all the runs that this object knows."""
        where = "time >= ? AND time < ?"
        values: list[Any] = [since, until]
        if run is not None:
            where += " AND run_id = ?"
            values.append(self._resolve(connection, run))
        elif self.scope is not None:
            where += " AND run_id IN (SELECT id FROM runs WHERE scope = ?)"
            values.append(self.scope)
        return Spend.of(read_charges(connection, where, values))

    @reads
    def spend_by_call(
        self, connection: Connection, run: str, attempt: int, keys: Collection[str]
    ) -> dict[str, CallSpend]:
        """By each call's key: of the calls with these `keys`, and perhaps of others."""
        run_id = self._resolve(connection, run)
        if not 0 < len(keys) <= _KEYS_AT_ONCE:
            return spend_by_call(charges_of(connection, run_id, attempt))
        where = f"run_id = ? AND attempt = ? AND call_key IN ({', '.join('?' * len(keys))})"
        return spend_by_call(read_charges(connection, where, (run_id, attempt, *keys)))

    @reads
    def workspace(self, connection: Connection, run: str, after: int | None = None) -> tuple[Spool | None, list[bytes]]:
        """What the run's workspace was copied from, if it ever used one, and its snapshots from the last whole one.

        With `after`, the files are as they were when the call with that number in the latest attempt had ended.
        """
        run_id, until = self._resolve(connection, run), 2**62
        if after is not None:
            until = log.last_position_of(connection, run_id, self._find_call(connection, run_id, after)[0]) or 0
            if not until:
                raise invalid(f"child {after} of run {run_id} has no outcome")
            if log.has_migrated_snapshots(connection, run_id, until):
                raise invalid(f"an earlier release stored run {run_id}, and did not note which call changed its files")
        return log.read_base(connection, run_id), log.read_snapshots(connection, run_id, until)

    @reads
    def question(self, connection: Connection, run: str, question_id: str) -> Question:
        """Raises unless it is waiting for an answer."""
        return self._open_question(connection, self._resolve(connection, run), question_id)

    def _open_question(self, connection: Connection, run_id: str, question_id: str) -> Question:
        shown = one_line(str(question_id), 80)
        query = "SELECT attempt, expires_at, expired, answer, data FROM questions WHERE run_id = ? AND id = ?"
        row = connection.execute(query, (run_id, shown)).fetchone()
        if row is None or row[0] != self._latest(connection, "runs.attempt", run_id):
            raise invalid(f"run {run_id} has no question {shown!r}")
        _, expires_at, expired, answer, data = row
        if answer is not None:
            raise invalid(f"question {shown} of run {run_id} has been answered already")
        if expired and expires_at is None:
            raise invalid(f"run {run_id} has no question {shown!r} any more: its child was stopped or restarted")
        if expired or (expires_at is not None and expires_at <= self.clock.now()):
            raise invalid(f"question {shown} of run {run_id} has expired, so the answer is too late")
        if self._latest(connection, "status", run_id) not in UNFINISHED:
            raise invalid(f"run {run_id} has ended, so the answer is too late")
        return read_question(data)

    # Changing runs. Each looks the run up first, so that a wrong id does not create the store.

    def submit(self, plan: Plan, meta: Meta, key: str | None = None) -> StoredRun:
        """Queue a run for a worker. With the `key` of an earlier one in this scope, it gives that run."""
        run = self._submit(new_run_id(), plan, meta, key)
        self.watcher.notify(None)
        return run

    @writes
    def _submit(self, connection: Connection, run_id: str, plan: Plan, meta: Meta, key: str | None) -> StoredRun:
        now = self.clock.now()
        digest = key and _key_digest(self.scope and json.dumps(self.scope), key)
        if key and self.scope:
            # A scope that was no string in store format 2 is now named by its JSON, which went into its digests.
            query = "SELECT submit_key FROM runs WHERE submit_key = ? AND scope = ?"
            [digest] = connection.execute(query, (_key_digest(self.scope, key), self.scope)).fetchone() or [digest]
        row = run_id, self.scope, now, secrets.token_hex(16), 0, now, "queued", now, digest
        insert(connection, NEW_RUN, [row], "ON CONFLICT DO NOTHING")
        if digest:
            [found] = connection.execute("SELECT id FROM runs WHERE submit_key = ?", (digest,)).fetchone()
            if found != run_id:
                query = "SELECT plan FROM attempts WHERE run_id = ? AND attempt = 0"
                if read_plan(connection.execute(query, (found,)).fetchone()[0])[0] != plan:
                    shown = one_line(key or "", 80)
                    raise invalid(
                        f"the key {shown!r} belongs to run {found}, which has another script, args or options"
                    )
                return self._get(connection, found)
        spec = RunSpec(plan, launch=self.launch or Launch(), scope=self.scope)
        add_attempt(connection, run_id, 0, spec, meta, json.dumps(self.origin).encode(), now)
        return self._get(connection, run_id)

    def request_cancel(self, run: str, reason: str) -> str | None:
        """The run's owner obeys at its next look. A run that has none ends here and now, and its id is returned."""
        run_id, data = self.whole_id(run), {"reason": reason}
        self.database.write(lambda connection: add_command(connection, run_id, "cancel", data, self.clock.now()))
        has_obeyed = self.obey_if_unowned(run_id)
        self.watcher.notify(None, run_id)
        return run_id if has_obeyed else None

    def obey_if_unowned(self, run_id: str) -> bool:
        """Carry out a waiting cancel, if the run has no owner. Returns whether it has."""
        if not has_pending_cancel(self.database, run_id):
            return False
        self.database.prepare()
        lock = self.database.try_lock(run_id)
        if lock is None:
            return False
        try:
            obey_cancel(self.database, run_id, lock, self.clock.now())
        finally:
            lock.release()
        return True

    def set_paused(self, run: str, paused: bool) -> None:
        def change(connection: Connection, run_id: str) -> None:
            connection.execute("UPDATE runs SET paused = ? WHERE id = ?", (int(paused), run_id))
            add_command(connection, run_id, "pause", {"paused": paused}, self.clock.now())

        self._change_unfinished(run, "paused" if paused else "unpaused", change)

    def steer_child(self, run: str, seq: int, kind: Literal["stop_child", "restart_child"]) -> None:
        """Stop a child that has not ended, so that its call gives `null`, or have it begin again."""

        def change(connection: Connection, run_id: str) -> None:
            key, has_ended = self._find_call(connection, run_id, seq)
            if has_ended:
                raise invalid(f"child {seq} of run {run_id} has ended")
            # Here, and not only by the run's owner: the run may have none for days.
            withdraw = (
                "UPDATE questions SET expired = 1 WHERE run_id = ? AND attempt = ? AND seq = ? AND answer IS NULL"
            )
            connection.execute(withdraw, (run_id, self._latest(connection, "runs.attempt", run_id), seq))
            self._wake_with(connection, run_id, kind, {"key": key, "seq": seq})

        self._change_unfinished(run, "steered", change)

    def answer(self, run: str, question_id: str, answer_json: str, by: str | None = None) -> None:
        """The caller has checked the answer against the question's schema. `by` is who gave it, if that is known."""

        def change(connection: Connection, run_id: str) -> None:
            self._open_question(connection, run_id, question_id)
            update = "UPDATE questions SET answer = ?, answered_at = ?, answered_by = ? WHERE run_id = ? AND id = ?"
            who = None if by is None else well_formed(by).encode()
            connection.execute(update, (answer_json.encode(), self.clock.now(), who, run_id, question_id))
            self._wake_with(connection, run_id, "answer", {"id": question_id, "answer": answer_json})

        self._change_unfinished(run, "answered", change)

    def remove(self, run: str) -> str:
        run_id = self.whole_id(run)
        self.database.erase(run_id)
        self.watcher.notify(None, run_id)
        return run_id

    def _change_unfinished(self, run: str, verb: str, change: Callable[[Connection, str], None]) -> None:
        run_id = self.whole_id(run)

        def work(connection: Connection) -> None:
            query = f"SELECT status FROM runs WHERE id = ? {self.database.row_lock}"
            if connection.execute(query, (self._resolve(connection, run_id),)).fetchone()[0] not in UNFINISHED:
                raise invalid(f"run {run_id} has ended, so it cannot be {verb}")
            change(connection, run_id)

        self.database.write(work)
        self.watcher.notify(None, run_id)

    def _wake_with(self, connection: Connection, run_id: str, kind: str, data: dict[str, Any]) -> None:
        now = self.clock.now()
        add_command(connection, run_id, kind, data, now)
        connection.execute("UPDATE runs SET due_at = ? WHERE id = ? AND status = 'suspended'", (now, run_id))


def refuse_a_switch(store: str | PathLike[str]) -> None:
    """Whoever writes `store = "false"` wants no store, and not a file of that name."""
    if isinstance(store, str) and store.strip().lower() in _SWITCHES:
        raise misconfigured(
            f"the store {store!r} reads like a switch. For no store, write store = false with no quotes, or give "
            f"--no-store; for a file of that name, write ./{store.strip()}"
        )


def is_url(store: str | PathLike[str]) -> bool:
    """Also a mistyped one, which must not become the name of a file."""
    return _URL_LIKE.match(os.fspath(store)) is not None


def _key_digest(scope_json: str | None, key: str) -> str:
    """Stored runs depend on this exact recipe."""
    return hashlib.sha256(json.dumps([scope_json, key]).encode()).hexdigest()


def _checked_origin(origin: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        notes: dict[str, Any] = json.loads(json.dumps(dict(origin or {})))
    except (TypeError, ValueError) as error:
        raise invalid(f"a store's origin must be JSON: {error}") from None
    if "scope" in notes:
        # To take it for a mere note would show one tenant the runs of all.
        raise invalid("a scope is no longer given in origin: write RunStore(path, scope=NAME), or rename that note")
    return notes


def _checked_scope(scope: str | None) -> str | None:
    if scope is not None and not (
        isinstance(scope, str) and scope and "\0" not in scope and well_formed(scope) == scope
    ):
        raise invalid(f"a scope is a non-empty string with no NUL or lone surrogate, not {scope!r}")
    return scope
