"""The right to write one attempt at one run. These calls block."""

import hashlib
import json
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.meta import Meta
from flowcage.seam.spec import Plan, Reuse
from flowcage.seam.spending import Charge
from flowcage.seam.turns import Turn
from flowcage.store.base import Connection, CutOff, Database, Hold, Row, again_if_outdated, insert, taken_over
from flowcage.store.history import History
from flowcage.store.records import charge_json, has_borrowed_children, read_turn
from flowcage.store.schema import UNUSED_BASES

NEW_RUN = "runs (id, scope, created_at, seed, attempt, started_at, status, due_at, submit_key)"
NEW_ATTEMPT = "attempts (run_id, attempt, started_at, origin, reuse, meta, plan)"
_BASE_PART_BYTES = _LONG_BYTES = 1 << 20
_LONG_COLUMNS = {"calls": "prompt", "outcomes": "reply"}


@dataclass(frozen=True)
class EndRecord:
    status: str
    summary: bytes
    value: bytes


@dataclass(frozen=True)
class SuspensionRecord:
    status: str
    due_at: float | None


@dataclass
class Entries:
    """What an attempt commits together."""

    rows: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    """New rows, by table."""
    reusable: list[tuple[bool, int, int]] = field(default_factory=list)
    """Changes to that flag, each with the attempt and the position of its outcome."""
    usages: dict[int, bytes] = field(default_factory=dict)
    """By position: what a child reported after its outcome was stored."""
    charges: dict[int, Row] = field(default_factory=dict)
    """New or changed rows of `spend`, by position."""
    cost_added: float = 0
    """What those add to the cost of the run's scope."""
    questions: dict[str, Row | None] = field(default_factory=dict)
    """By id, and `None` for one that is withdrawn. A restarted child may ask again within one batch."""
    obeyed: list[str] = field(default_factory=list)
    """The ids of commands."""
    ending: EndRecord | SuspensionRecord | None = None
    must_flush: bool = False
    """Whoever waits for this commit needs it on the disk."""


@dataclass(frozen=True)
class Standing:
    """A run's row as a lease found it."""

    attempt: int = 0
    started_at: float = 0
    status: str = "queued"
    epoch: int = 0
    due_at: float | None = None
    paused: int = 0
    scope: str | None = None


STANDING = "attempt, started_at, status, epoch, due_at, paused, scope"


def is_due(status: str, due_at: float | None, paused: int, now: float) -> bool:
    """For a run that nobody holds. A running one of format 1, or with borrowed children, has no `due_at`."""
    return not paused and (status == "running" if due_at is None else due_at <= now)


class Lease:
    """Only one lease on a run exists at a time. Should a stale one linger, its epoch fences it off."""

    def __init__(
        self, database: Database, hold: Hold, run_id: str, attempt: int, history: History, found: Standing | None
    ) -> None:
        self.run_id = run_id
        self.attempt = attempt
        self.history = history
        self.found = found
        """`None` for a run that is not stored yet."""
        self.scope = found.scope if found else None
        self.hold = hold
        self.lost: CutOff | None = None
        """Why it may write no more: what it wrote next would follow a gap."""
        self.last_stored_event = history.last_event
        self._database = database
        self._epoch = found.epoch if found else 0
        self._untouched = False

    @property
    def continuing(self) -> bool:
        return self.found is not None and self.found.attempt == self.attempt

    def begin(
        self, plan: Plan, reuse: Reuse, meta: Meta, origin: dict[str, Any], scope: str | None, share: int | None = None
    ) -> None:
        """Store the attempt, or that it goes on. An empty `origin` keeps the last attempt's.

        Raises `RUN_ACTIVE` if the run's scope already has `share` others running.
        """
        now, run_id, launched = time.time(), self.run_id, json.dumps(origin).encode()
        with self._database.writing() as connection:
            if self.found is None:
                self.scope = scope
                insert(connection, NEW_RUN, [(run_id, scope, now, self.history.seed, 0, now, "queued", None, None)])
            elif not origin:
                query = "SELECT origin FROM attempts WHERE run_id = ? AND attempt = ?"
                [launched] = connection.execute(query, (run_id, self.found.attempt)).fetchone()
            self._fence(connection, begun=False)
            if share is not None and self.scope is not None:
                # Its row is the lock under which the scope's runs are counted.
                add_to_scope(connection, self.scope, 0)
                others = "SELECT count(*) FROM runs WHERE scope = ? AND status = 'running' AND due_at > 0 AND id != ?"
                if connection.execute(others, (self.scope, run_id)).fetchone()[0] >= share:
                    message = f"the scope has its max_concurrent_runs ({share}) running; try later, or submit the run"
                    raise WorkflowError(ErrorCode.RUN_ACTIVE, message, limit="max_concurrent_runs")
            update = "UPDATE runs SET epoch = epoch + 1, status = 'running', due_at = ? WHERE id = ?"
            connection.execute(update, (None if has_borrowed_children(json.loads(launched)) else now, run_id))
            # Requests that were in flight when the last owner went will never be settled.
            connection.execute("UPDATE spend SET in_flight = 0 WHERE run_id = ? AND in_flight = 1", (run_id,))
            if not self.continuing:
                update = "UPDATE runs SET attempt = ?, started_at = ?, crashes = 0, paused = 0 WHERE id = ?"
                connection.execute(update, (self.attempt, now, run_id))
                insert(connection, NEW_ATTEMPT, [attempt_row(run_id, self.attempt, launched, plan, reuse, meta)])
        self._epoch += 1
        self._untouched = True

    def withdraw(self) -> None:
        """Take back a `begin` after which the script never ran."""
        if not self._untouched:
            return
        with self._database.writing() as connection:
            self._fence(connection)
            if not self.continuing:
                connection.execute("DELETE FROM attempts WHERE run_id = ? AND attempt = ?", (self.run_id, self.attempt))
            if (found := self.found) is None:
                connection.execute("DELETE FROM runs WHERE id = ?", (self.run_id,))
            else:
                update = "UPDATE runs SET attempt = ?, started_at = ?, status = ?, due_at = ?, paused = ? WHERE id = ?"
                before = found.attempt, found.started_at, found.status, found.due_at, found.paused
                connection.execute(update, (*before, self.run_id))
        self._untouched = False

    def write(self, connection: Connection, entries: Entries) -> None:
        """Raises `RUN_ACTIVE`, with nothing written, if the run has passed to another lease."""
        run_id = self.run_id
        self._fence(connection)
        self._untouched = False
        for table, rows in entries.rows.items():
            if table in _LONG_COLUMNS:
                _insert_with_long_texts(connection, table, rows)
            else:
                insert(connection, table, rows)
        for flag, attempt, position in entries.reusable:
            update = "UPDATE outcomes SET reusable = ? WHERE run_id = ? AND attempt = ? AND position = ?"
            connection.execute(update, (int(flag), run_id, attempt, position))
        self._write_money(connection, entries)
        again = "ON CONFLICT (run_id, id) DO UPDATE SET attempt = excluded.attempt, expires_at = excluded.expires_at"
        asked = [row for row in entries.questions.values() if row]
        insert(connection, "questions", asked, f"{again}, data = excluded.data")
        for question in (name for name, row in entries.questions.items() if row is None):
            connection.execute("DELETE FROM questions WHERE run_id = ? AND id = ?", (run_id, question))
        for command in entries.obeyed:
            connection.execute("DELETE FROM commands WHERE run_id = ? AND id = ?", (run_id, command))
        if isinstance(ending := entries.ending, EndRecord):
            end_attempt(connection, run_id, self.attempt, ending)
        elif ending is not None:
            # An answer may have come that we have not seen.
            unseen = connection.execute("SELECT 1 FROM commands WHERE run_id = ?", (run_id,)).fetchone()
            update = "UPDATE runs SET status = ?, due_at = ?, crashes = 0 WHERE id = ?"
            connection.execute(update, (ending.status, time.time() if unseen else ending.due_at, run_id))

    def amend(self, summary: bytes, entries: Entries) -> None:
        """Add what children reported after the end. It changes only this attempt's own rows, so it needs no fence."""
        if self.lost is not None:
            return
        with self._database.writing() as connection:
            update = "UPDATE attempts SET summary = ? WHERE run_id = ? AND attempt = ? AND summary IS NOT NULL"
            if connection.execute(update, (summary, self.run_id, self.attempt)).rowcount:
                self._write_money(connection, entries)

    @again_if_outdated
    def take_from_scope(self, ceiling: float, position: int, model: str, most: float, least: float) -> float | None:
        """Charge the run's scope with up to `most`, and return how much. It is 0 if `least` will never fit.

        It is `None` if there may be room once the requests in flight are settled.
        """
        with self._database.writing() as connection:
            self._fence(connection)
            add_to_scope(connection, self.scope, 0)
            query = f"SELECT cost FROM scopes WHERE scope = ? {self._database.row_lock}"
            room = ceiling - connection.execute(query, (self.scope,)).fetchone()[0]
            if room < most:
                busy = """SELECT 1 FROM runs JOIN spend ON run_id = id
                    WHERE scope = ? AND status = 'running' AND in_flight = 1 LIMIT 1"""
                if connection.execute(busy, (self.scope,)).fetchone():
                    return None
                if room < least:
                    return 0
            charge = Charge(model, min(most, room), in_flight=True)
            rows = {position: charge_row(self.run_id, self.attempt, position, charge)}
            self._write_money(connection, Entries(charges=rows, cost_added=charge.cost))
            return charge.cost

    def settled_in_scope(self) -> float:
        """The scope's cost, without what is only reserved."""
        query = """SELECT coalesce((SELECT cost FROM scopes WHERE scope = ?), 0) - coalesce(sum(spend.cost), 0)
            FROM runs JOIN spend ON run_id = id WHERE scope = ? AND status = 'running' AND in_flight = 1"""
        with self._database.reading() as connection:
            return float(connection.execute(query, (self.scope, self.scope)).fetchone()[0])

    @again_if_outdated
    def expire(self, question_id: str) -> bytes | None:
        """Close a question whose time is up. Returns the answer, if one came first."""
        with self._database.writing() as connection:
            self._fence(connection)
            where = "WHERE run_id = ? AND id = ?"
            connection.execute(
                f"UPDATE questions SET expired = 1 {where} AND answer IS NULL", (self.run_id, question_id)
            )
            [answer] = connection.execute(
                f"SELECT answer FROM questions {where}", (self.run_id, question_id)
            ).fetchone()
            return None if answer is None else bytes(answer)

    def turns(self, key: str) -> list[Turn]:
        with self._database.reading() as connection:
            return read_turns(connection, self.run_id, key)

    def recall(self, attempt: int, position: int) -> str:
        with self._database.reading() as connection:
            query = "SELECT reply FROM outcomes WHERE run_id = ? AND attempt = ? AND position = ?"
            [reply] = connection.execute(query, (self.run_id, attempt, position)).fetchone()
            return str(reply, "utf-8")

    @again_if_outdated
    def keep_base(self, base: bytes) -> None:
        digest = hashlib.sha256(base).hexdigest()
        with self._database.writing() as connection:
            self._fence(connection)
            self._database.lock_bases(connection)
            connection.execute("UPDATE runs SET base = ? WHERE id = ?", (digest, self.run_id))
            connection.execute(UNUSED_BASES)
            if not connection.execute("SELECT 1 FROM bases WHERE digest = ?", (digest,)).fetchone():
                for part, start in enumerate(range(0, len(base), _BASE_PART_BYTES)):
                    insert(connection, "bases", [(digest, part, base[start : start + _BASE_PART_BYTES])])

    def deny_crash(self) -> None:
        """The lease was lost, which looks like a death. But we live, so the run must not be given up as a killer."""
        with self._database.writing() as connection:
            connection.execute("UPDATE runs SET crashes = 0 WHERE id = ?", (self.run_id,))

    def release(self) -> None:
        self.hold.release()

    def _fence(self, connection: Connection, *, begun: bool = True) -> None:
        if self.lost is not None:
            raise self.lost
        self.hold.confirm(connection)
        query = f"SELECT epoch, status FROM runs WHERE id = ? {self._database.row_lock}"
        row = connection.execute(query, (self.run_id,)).fetchone()
        if row is None or row[0] != self._epoch or (begun and row[1] != "running"):
            raise taken_over(self.run_id)

    def _write_money(self, connection: Connection, entries: Entries) -> None:
        for position, usage in entries.usages.items():
            update = "UPDATE outcomes SET usage = ? WHERE run_id = ? AND attempt = ? AND position = ?"
            connection.execute(update, (usage, self.run_id, self.attempt, position))
        changed = ", ".join(f"{name} = excluded.{name}" for name in ("cost", "in_flight", "model", "usage"))
        again = f"ON CONFLICT (run_id, attempt, position) DO UPDATE SET {changed}"
        insert(connection, "spend", list(entries.charges.values()), again)
        if entries.cost_added and self.scope is not None:
            add_to_scope(connection, self.scope, entries.cost_added)


def _insert_with_long_texts(connection: Connection, table: str, rows: list[Row]) -> None:
    insert(connection, table, [(*row[:-1], b"") if _is_long(row[-1]) else row for row in rows])
    for row in rows:
        if _is_long(row[-1]):
            connection.write_long(
                table, _LONG_COLUMNS[table], "run_id = ? AND attempt = ? AND position = ?", row[:3], row[-1]
            )


def _is_long(text: bytes | None) -> bool:
    return text is not None and len(text) > _LONG_BYTES


def attempt_row(run_id: str, attempt: int, origin: bytes, plan: Plan, reuse: Reuse, meta: Meta) -> Row:
    choices, described = json.dumps(asdict(reuse)).encode(), meta.model_dump_json(exclude_defaults=True).encode()
    return run_id, attempt, time.time(), origin, choices, described, json.dumps(asdict(plan)).encode()


def charge_row(run_id: str, attempt: int, position: int, charge: Charge) -> Row:
    details = charge.cost, int(charge.in_flight), charge.model.encode(), charge_json(charge)
    return run_id, attempt, position, time.time(), *details


def add_to_scope(connection: Connection, scope: str | None, cost: float) -> None:
    insert(
        connection, "scopes", [(scope, cost)], "ON CONFLICT (scope) DO UPDATE SET cost = scopes.cost + excluded.cost"
    )


def read_turns(connection: Connection, run_id: str, key: str) -> list[Turn]:
    query = "SELECT attempt, time, data FROM turns WHERE run_id = ? AND key = ? ORDER BY attempt, position"
    return [read_turn(*row) for row in connection.execute(query, (run_id, key))]


def end_attempt(connection: Connection, run_id: str, attempt: int, ending: EndRecord) -> None:
    long = _is_long(ending.value)
    update = "UPDATE attempts SET ended_at = ?, summary = ?, value = ? WHERE run_id = ? AND attempt = ?"
    connection.execute(update, (time.time(), ending.summary, b"" if long else ending.value, run_id, attempt))
    if long:
        connection.write_long("attempts", "value", "run_id = ? AND attempt = ?", (run_id, attempt), ending.value)
    connection.execute("UPDATE runs SET status = ?, due_at = NULL, paused = 0 WHERE id = ?", (ending.status, run_id))
    connection.execute("DELETE FROM commands WHERE run_id = ?", (run_id,))
