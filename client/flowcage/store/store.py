"""Submitting, steering, leasing and removing stored runs, from any process. These calls block."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.spec import Plan, Reuse
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line
from flowcage.store.base import Connection, Hold, again_if_outdated, insert
from flowcage.store.history import History, read_history
from flowcage.store.lease import NEW_ATTEMPT, NEW_RUN, STANDING, Entries, Lease, Standing, attempt_row, is_due
from flowcage.store.reader import ID_LENGTH, Reader, pending_cancel
from flowcage.store.records import Command, read_plan, read_question, read_reuse
from flowcage.store.schema import UNFINISHED
from flowcage.store.unowned import end_unowned


@dataclass(frozen=True)
class Leased:
    lease: Lease
    plan: Plan
    reuse: Reuse
    """This and `plan` are the latest attempt's."""
    unknown_settings: list[str]
    """Those in the plan that a later release has stored."""
    submitted: bool
    origin: dict[str, Any]
    commands: list[Command]
    """Those that came while nobody held the run."""


class Store(Reader):
    """`origin` is stored with each run that is submitted, started or resumed through this object."""

    def within(self, scope: str | None) -> "Store":
        """The same store as a tenant sees it."""
        if scope is None:
            return self
        if self.scope is not None and self.origin["scope"] != scope:
            raise invalid(f"this store is confined to the scope {self.origin['scope']!r}, and cannot serve {scope!r}")
        return Store(self.database, self.origin | {"scope": scope})

    def submit(self, plan: Plan, meta: Meta, key: str | None = None) -> StoredRun:
        """Queue a run for a worker. With the `key` of an earlier one in this scope, it gives that run."""
        run_id, now = secrets.token_hex(ID_LENGTH // 2), time.time()
        digest = key and hashlib.sha256(json.dumps([self.scope, key]).encode()).hexdigest()
        row = run_id, self.scope, now, secrets.token_hex(16), 0, now, "queued", now, digest
        with self.database.writing() as connection:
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
            insert(
                connection, NEW_ATTEMPT, [attempt_row(run_id, 0, json.dumps(self.origin).encode(), plan, Reuse(), meta)]
            )
            return self._get(connection, run_id)

    def request_cancel(self, run: str, reason: str) -> None:
        """The run's owner looks four times a second. A run that has none ends here and now, unless it has ended."""
        run_id = self._id(run)
        if not self.database.cancel_in_old_format(run_id, reason):
            with self.database.writing() as connection:
                _command(connection, run_id, "cancel", {"reason": reason})
            self.obey_if_unowned(run_id)

    def set_paused(self, run: str, paused: bool) -> None:
        with self._unfinished(run, "paused" if paused else "unpaused") as (connection, run_id):
            connection.execute("UPDATE runs SET paused = ? WHERE id = ?", (int(paused), run_id))
            _command(connection, run_id, "pause", {"paused": paused})

    def steer_child(self, run: str, seq: int, kind: Literal["stop_child", "restart_child"]) -> None:
        """Stop a child that has not ended, so that its call gives `null`, or have it begin again."""
        with self._unfinished(run, "steered") as (connection, run_id):
            query = "SELECT type, call_key FROM events WHERE run_id = ? AND attempt = ? AND seq = ?"
            events = dict(connection.execute(query, (run_id, self._latest(connection, "runs.attempt", run_id), seq)))
            if not events or "workflow/agent-end" in events:
                raise invalid(
                    f"child {seq} of run {run_id} has ended" if events else f"run {run_id} has no child {seq}"
                )
            _command(connection, run_id, kind, {"key": events.popitem()[1], "seq": seq})
            _wake(connection, run_id)

    def question(self, run: str, question_id: str) -> Question:
        """Raises unless it is waiting for an answer."""
        with self.database.reading() as connection:
            return self._open_question(connection, self._resolve(connection, run), question_id)

    def answer(self, run: str, question_id: str, answer_json: str) -> None:
        """The caller has checked it against the question's schema."""
        with self._unfinished(run, "answered") as (connection, run_id):
            self._open_question(connection, run_id, question_id)
            update = "UPDATE questions SET answer = ? WHERE run_id = ? AND id = ?"
            connection.execute(update, (answer_json.encode(), run_id, question_id))
            _command(connection, run_id, "answer", {"id": question_id, "answer": answer_json})
            _wake(connection, run_id)

    def remove(self, run: str) -> str:
        hold = self.database.hold(run_id := self._id(run))
        try:
            self.database.erase(run_id, hold)
        finally:
            hold.release()
        return run_id

    def obey_if_unowned(self, run_id: str) -> None:
        if not self._has_cancel(run_id):
            return
        self._make_current()
        if hold := self.try_hold(run_id):
            try:
                self._obey_cancel(run_id, hold)
            finally:
                hold.release()

    def try_hold(self, run_id: str) -> Hold | None:
        try:
            return self.database.hold(run_id, at_once=True)
        except WorkflowError as error:
            if error.code != ErrorCode.RUN_ACTIVE:
                raise
            return None

    def lease_new(self) -> Lease:
        """Nothing is stored until the lease's `begin`."""
        run_id = secrets.token_hex(ID_LENGTH // 2)
        self._make_current()
        return Lease(self.database, self.database.hold(run_id), run_id, 1, History(seed=secrets.token_hex(16)), None)

    def lease(self, run: str) -> Leased:
        """For the run's next attempt."""
        run_id = self.get(run).id
        self._make_current()
        leased = self._lease(run_id, self.database.hold(run_id), continuing=False)
        assert leased is not None
        return leased

    def lease_if_due(self, run_id: str) -> Leased | None:
        """To begin a queued run, or to go on with one that has woken or lost its owner."""
        hold = self.try_hold(run_id)
        return self._lease(run_id, hold, continuing=True) if hold else None

    @again_if_outdated
    def commit(self, work: Sequence[tuple[Lease, Entries]]) -> dict[Lease, WorkflowError]:
        """Write for many runs in one transaction. Returns the leases that have gone stale."""
        stale: dict[Lease, WorkflowError] = {lease: lease.lost for lease, _ in work if lease.lost}
        with self.database.writing() as connection:
            # Every host locks the rows of scopes in the same order.
            for lease, entries in sorted(work, key=lambda one: one[0].scope or ""):
                try:
                    if lease not in stale:
                        lease.write(connection, entries)
                except WorkflowError as error:
                    if error.code != ErrorCode.RUN_ACTIVE:
                        raise
                    stale[lease] = error
        if any(entries.must_flush for _, entries in work):
            self.database.flush()
        for lease, entries in work:
            if lease not in stale and (events := entries.rows.get("events")):
                lease.last_stored_event = events[-1][1]
        return stale

    def _make_current(self) -> None:
        """Before any hold, which a change of format would take for an earlier release's."""
        with self.database.writing():
            pass

    def _lease(self, run_id: str, hold: Hold, *, continuing: bool) -> Leased | None:
        leased = None
        try:
            self._obey_cancel(run_id, hold)
            with self.database.writing() as connection:
                hold.confirm(connection)
                if not continuing:
                    self._resolve(connection, run_id)
                query = f"SELECT {STANDING} FROM runs WHERE id = ? {self.database.row_lock}"
                found = Standing(*connection.execute(query, (run_id,)).fetchone() or ())
                if continuing and not is_due(found.status, found.due_at, found.paused, time.time()):
                    return None
                # What these say is in the history, or in the run's row.
                connection.execute("DELETE FROM commands WHERE run_id = ? AND kind IN ('answer', 'pause')", (run_id,))
            waiting = self.commands([run_id])
            with self.database.reading() as connection:
                attempt = found.attempt if continuing and found.attempt else found.attempt + 1
                lease = Lease(self.database, hold, run_id, attempt, read_history(connection, run_id, attempt), found)
                plan, unknown = read_plan(self._latest(connection, "plan", run_id))
                first = connection.execute("SELECT min(attempt) FROM attempts WHERE run_id = ?", (run_id,)).fetchone()
                reuse = read_reuse(self._latest(connection, "reuse", run_id))
                origin = json.loads(self._latest(connection, "origin", run_id))
            return (leased := Leased(lease, plan, reuse, unknown, first[0] == 0, origin, waiting))
        finally:
            if leased is None:
                hold.release()

    def _has_cancel(self, run_id: str) -> bool:
        with self.database.reading() as connection:
            return pending_cancel(connection, run_id) is not None

    def _obey_cancel(self, run_id: str, hold: Hold) -> None:
        """Carry out a cancel that no owner lived to see."""
        if not self._has_cancel(run_id):
            return
        with self.database.writing() as connection:
            hold.confirm(connection)
            query = f"SELECT status FROM runs WHERE id = ? {self.database.row_lock}"
            row = connection.execute(query, (run_id,)).fetchone()
            if row and row[0] in UNFINISHED and (cancel := pending_cancel(connection, run_id)):
                end_unowned(connection, run_id, cancel)
            connection.execute("DELETE FROM commands WHERE run_id = ?", (run_id,))

    @contextmanager
    def _unfinished(self, run: str, verb: str) -> Iterator[tuple[Connection, str]]:
        run_id = self._id(run)
        with self.database.writing() as connection:
            query = f"SELECT status FROM runs WHERE id = ? {self.database.row_lock}"
            if connection.execute(query, (self._resolve(connection, run_id),)).fetchone()[0] not in UNFINISHED:
                raise invalid(f"run {run_id} has ended, so it cannot be {verb}")
            yield connection, run_id

    def _open_question(self, connection: Connection, run_id: str, question_id: str) -> Question:
        query = "SELECT id, attempt, expires_at, expired, answer, data FROM questions WHERE run_id = ? AND id = ?"
        row = connection.execute(query, (run_id, one_line(str(question_id), 80))).fetchone()
        if row is None or row[1] != self._latest(connection, "runs.attempt", run_id):
            raise invalid(f"run {run_id} has no question {one_line(str(question_id), 80)!r}")
        name, _, expires_at, expired, answer, data = row
        if answer is not None:
            raise invalid(f"question {name} of run {run_id} has been answered already")
        if expired or (expires_at is not None and expires_at <= time.time()):
            raise invalid(f"question {name} of run {run_id} has expired, so the answer is too late")
        if self._latest(connection, "status", run_id) not in UNFINISHED:
            raise invalid(f"run {run_id} has ended, so the answer is too late")
        return read_question(data)


def _command(connection: Connection, run_id: str, kind: str, data: dict[str, Any]) -> None:
    insert(connection, "commands", [(run_id, secrets.token_hex(8), time.time(), kind, json.dumps(data).encode())])


def _wake(connection: Connection, run_id: str) -> None:
    connection.execute("UPDATE runs SET due_at = ? WHERE id = ? AND status = 'suspended'", (time.time(), run_id))
