"""The right to write one attempt at one run. These calls block."""

import json
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.journal import Command, Disconnected, History
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Launch, Reuse, RunSpec
from flowcage.seam.spending import Charge
from flowcage.seam.spool import Spool
from flowcage.store.base import Connection, Database, Row, RunLock, insert, reads, taken_over, writes
from flowcage.store.commands import obey_cancel, read_commands
from flowcage.store.crashes import SUSPECT_CRASHES, count_crash, give_up_if_hopeless
from flowcage.store.events import end_attempt, write_events
from flowcage.store.history import read_history
from flowcage.store.log import write_entries
from flowcage.store.records import dataclass_json, read_dataclass, read_plan, to_json
from flowcage.store.schema import LATEST_ATTEMPT
from flowcage.store.spend import add_to_scope, charge_row, cost_of_run, write_charges

NEW_RUN = "runs (id, scope, created_at, seed, attempt, started_at, status, due_at, submit_key)"
_QUESTIONS = "questions (run_id, id, attempt, seq, asked_at, expires_at, data)"
_OR_ASK_AGAIN = """ON CONFLICT (run_id, id) DO UPDATE SET attempt = excluded.attempt, seq = excluded.seq,
    expires_at = excluded.expires_at, data = excluded.data,
    expired = 0, answered_at = NULL, answered_by = NULL, answer = NULL"""
_UNCOUNT_START = "UPDATE runs SET crashes = crashes - 1 WHERE id = ? AND crashes > 0"
_ROW_OVERHEAD_BYTES = 300
_log = logging.getLogger("flowcage")


class EndRecord(NamedTuple):
    summary: RunSummary
    value_json: bytes


class SuspensionRecord(NamedTuple):
    status: str
    due_at: float | None
    has_crashed: bool = False


@dataclass
class Commit:
    """What an attempt writes in one transaction."""

    entries: list[Row] = field(default_factory=list)
    events: list[Row] = field(default_factory=list)
    charges: dict[int, Row] = field(default_factory=dict)
    """New or changed rows of `spend`, by position."""
    cost_added: float = 0
    """What those add to the cost of the run's scope."""
    asked: dict[str, Row] = field(default_factory=dict)
    closed: dict[str, bytes | None] = field(default_factory=dict)
    """By the question's id: the answer that the run heard, or `None` for one that expired or was withdrawn."""
    obeyed: list[str] = field(default_factory=list)
    """The ids of commands."""
    ending: EndRecord | SuspensionRecord | None = None
    must_flush: bool = False
    """Whoever waits for this commit needs it on the disk."""

    def size(self) -> int:
        """Roughly, in memory."""
        rows = [*self.entries, *self.events, *self.charges.values(), *self.asked.values(), list(self.closed.values())]
        return sum(_ROW_OVERHEAD_BYTES + sum(len(value) for value in row if type(value) is bytes) for row in rows)


class RecentCommits:
    """The latest commits of a store's leases, so that those which its database has lost can be written again."""

    def __init__(self, most_bytes: int = 32 << 20) -> None:
        self.most_bytes = most_bytes
        self._lock = threading.Lock()
        self._bytes = 0
        self._kept: OrderedDict[tuple[Lease, int], tuple[Commit, int]] = OrderedDict()

    def add(self, lease: "Lease", number: int, commit: Commit) -> None:
        size = commit.size()
        if size > self.most_bytes:
            return
        with self._lock:
            self._kept[lease, number] = commit, size
            self._bytes += size
            while self._bytes > self.most_bytes:
                _, (_, freed) = self._kept.popitem(last=False)
                self._bytes -= freed

    def find(self, lease: "Lease", numbers: range) -> list[Commit] | None:
        """`None` unless all of them are still kept."""
        with self._lock:
            if all((lease, number) in self._kept for number in numbers):
                return [self._kept[lease, number][0] for number in numbers]
        return None

    def forget(self, lease: "Lease", last: int) -> None:
        with self._lock:
            for number in range(1, last + 1):
                _, freed = self._kept.pop((lease, number), (None, 0))
                self._bytes -= freed


class RunRow(NamedTuple):
    """A run's row as a lease found it."""

    attempt: int
    started_at: float
    status: str
    due_at: float | None
    paused: int
    epoch: int
    scope: str | None
    crashes: int


@dataclass(frozen=True)
class StoredAttempt:
    """The latest attempt of a run that has just been leased."""

    spec: RunSpec
    unknown_settings: list[str]
    """Those in its plan that a later release has stored."""
    was_submitted: bool
    commands: list[Command]
    """Those that came while the run had no owner."""
    is_suspect: bool
    """Whether it may be the cause of the deaths that it was at."""


def is_due(status: str, due_at: float | None, paused: int, now: float) -> bool:
    """Whether an unlocked run may be taken up. A running one has no `due_at` if only a caller may do that."""
    return not paused and (status == "running" if due_at is None else due_at <= now)


def add_attempt(
    connection: Connection, run_id: str, attempt: int, spec: RunSpec, meta: Meta, origin: bytes, now: float
) -> None:
    described = meta.model_dump_json(exclude_defaults=True).encode()
    launch, reuse, plan = map(dataclass_json, (spec.launch, spec.reuse, spec.plan))
    into = "attempts (run_id, attempt, started_at, origin, launch, reuse, meta, plan)"
    insert(connection, into, [(run_id, attempt, now, origin, launch, reuse, described, plan)])


class Lease:
    """Only one lease on a run exists at a time. Should a stale one linger, its epoch fences it off.

    It is made for a new run, of which nothing is stored until `begin`. For a stored run, `load` must follow.
    """

    def __init__(self, database: Database, lock: RunLock, run_id: str, clock: Clock, recent: RecentCommits) -> None:
        self.database = database
        self.lock = lock
        self.run_id = run_id
        self.attempt = 1
        self.history = History(seed=secrets.token_hex(16))
        self.scope: str | None = None
        self.lost: Disconnected | None = None
        """Why it may write no more: what it wrote next would follow a gap."""
        self.has_gap = False
        """Whether the database has lost commits that could not be written again."""
        self.last_stored_event = 0
        self._now = clock.now
        self._recent = recent
        self._found: RunRow | None = None
        self._epoch = 0
        self._commits = 0
        self._has_begun = False
        self._is_start_counted = False
        self._charges: dict[int, Row] = {}
        """All of its charges, if the database may lose them."""

    @property
    def continuing(self) -> bool:
        return self._found is not None and self._found.attempt == self.attempt

    def load(self, *, only_if_due: bool) -> StoredAttempt | None:
        """Read the run for its next attempt, or with `only_if_due`, to go on with it. `None` if it cannot be had."""
        obey_cancel(self.database, self.run_id, self.lock, self._now())
        found = self._claim_row(only_if_due)
        if found is None:
            return None
        self.attempt = found.attempt if only_if_due and found.attempt else found.attempt + 1
        self._found, self._epoch, self.scope = found, found.epoch, found.scope
        self._is_start_counted = only_if_due
        self.history, last = self._read_run()
        self.last_stored_event = self.history.last_event
        return last

    @writes
    def _claim_row(self, connection: Connection, only_if_due: bool) -> RunRow | None:
        self.lock.confirm(connection)
        query = f"SELECT {', '.join(RunRow._fields)} FROM runs WHERE id = ? {self.database.row_lock}"
        row = connection.execute(query, (self.run_id,)).fetchone()
        if row is None:
            return None
        found = RunRow(*row)
        if only_if_due:
            if not is_due(found.status, found.due_at, found.paused, self._now()):
                return None
            if give_up_if_hopeless(connection, self.run_id, self._now()):
                return None
            # Counted ahead, since a run that is only starting leaves no other trace of a death. `begin` takes it back.
            connection.execute("UPDATE runs SET crashes = crashes + 1 WHERE id = ?", (self.run_id,))
        # The lease reads answers from the run's questions, and a pause from its row, and not from these.
        connection.execute("DELETE FROM commands WHERE run_id = ? AND kind IN ('answer', 'pause')", (self.run_id,))
        return found

    @reads
    def _read_run(self, connection: Connection) -> tuple[History, StoredAttempt]:
        run_id = self.run_id
        query = f"SELECT plan, reuse, launch {LATEST_ATTEMPT} WHERE id = ?"
        plan_json, reuse, launch = connection.execute(query, (run_id,)).fetchone()
        plan, unknown = read_plan(plan_json)
        spec = RunSpec(plan, read_dataclass(Reuse, reuse), read_dataclass(Launch, launch), self.scope)
        [first] = connection.execute("SELECT min(attempt) FROM attempts WHERE run_id = ?", (run_id,)).fetchone()
        is_suspect = self._found is not None and self._found.crashes >= SUSPECT_CRASHES
        last = StoredAttempt(spec, unknown, first == 0, read_commands(connection, [run_id]), is_suspect)
        return read_history(connection, run_id, self.attempt), last

    def begin(self, spec: RunSpec, meta: Meta, origin: dict[str, Any], share: int | None) -> None:
        """Store the attempt, or that it goes on. An empty `origin` keeps the last attempt's.

        Raises `RUN_ACTIVE` if the run's scope already has `share` others running.
        """
        self.scope = spec.scope
        self._store_attempt(spec, meta, origin, share)
        self._epoch += 1
        self._has_begun, self._is_start_counted = True, False

    @writes
    def _store_attempt(
        self, connection: Connection, spec: RunSpec, meta: Meta, origin: dict[str, Any], share: int | None
    ) -> None:
        now, run_id, notes = self._now(), self.run_id, json.dumps(origin).encode()
        if self._found is None:
            insert(connection, NEW_RUN, [(run_id, self.scope, now, self.history.seed, 0, now, "queued", None, None)])
        self._read_fence(connection)
        if self._found is not None and not origin:
            [notes] = connection.execute(f"SELECT origin {LATEST_ATTEMPT} WHERE id = ?", (run_id,)).fetchone()
        if share is not None and self.scope is not None:
            # The scope's row is the lock under which its runs are counted.
            add_to_scope(connection, self.scope, 0)
            others = "SELECT count(*) FROM runs WHERE scope = ? AND status = 'running' AND due_at > 0 AND id != ?"
            if connection.execute(others, (self.scope, run_id)).fetchone()[0] >= share:
                message = f"the scope has its max_concurrent_runs ({share}) running; try later, or submit the run"
                raise WorkflowError(ErrorCode.RUN_ACTIVE, message, limit="max_concurrent_runs")
        update = "UPDATE runs SET epoch = epoch + 1, commits = 0, status = 'running', due_at = ? WHERE id = ?"
        connection.execute(update, (None if spec.launch.launcher == "dsh" else now, run_id))
        # Requests that were in flight when the last owner went will never be settled.
        connection.execute("UPDATE spend SET in_flight = 0 WHERE run_id = ? AND in_flight = 1", (run_id,))
        if self._is_start_counted:
            connection.execute(_UNCOUNT_START, (run_id,))
        else:
            connection.execute("UPDATE runs SET crashes = 0 WHERE id = ?", (run_id,))
        if not self.continuing:
            update = "UPDATE runs SET attempt = ?, started_at = ?, paused = 0 WHERE id = ?"
            connection.execute(update, (self.attempt, now, run_id))
            add_attempt(connection, run_id, self.attempt, spec, meta, notes, now)

    def withdraw(self) -> None:
        """Take back a `load`, and a `begin` after which the script never ran."""
        if self._is_start_counted:
            self._uncount_start()
            self._is_start_counted = False
        if self._has_begun and not self._commits:
            self._restore_row()
            self._has_begun = False

    @writes
    def _uncount_start(self, connection: Connection) -> None:
        self.lock.confirm(connection)
        connection.execute(_UNCOUNT_START, (self.run_id,))

    @writes
    def _restore_row(self, connection: Connection) -> None:
        self._read_fence(connection)
        if not self.continuing:
            connection.execute("DELETE FROM attempts WHERE run_id = ? AND attempt = ?", (self.run_id, self.attempt))
        if self._found is None:
            connection.execute("DELETE FROM runs WHERE id = ?", (self.run_id,))
        else:
            update = "UPDATE runs SET attempt = ?, started_at = ?, status = ?, due_at = ?, paused = ? WHERE id = ?"
            connection.execute(update, (*self._found[:5], self.run_id))

    def write(self, connection: Connection, commit: Commit) -> Disconnected | None:
        """Write the next commit. `note_committed` must follow once the transaction is over.

        If the lease has gone stale, it returns why, and `commit` is not written.
        """
        try:
            self._advance(connection)
        except Disconnected as error:
            if error.code != ErrorCode.RUN_ACTIVE:
                raise
            return error
        self._apply(connection, commit)
        return None

    def note_charges(self, commit: Commit) -> None:
        """Keeps them for `restore_charges`, whether or not they get written."""
        if self.database.may_lose_commits:
            self._charges |= commit.charges

    def note_committed(self, commit: Commit) -> None:
        self._commits += 1
        if commit.events:
            self.last_stored_event = commit.events[-1][1]
        if self.database.may_lose_commits:
            self._recent.add(self, self._commits, commit)

    def _advance(self, connection: Connection) -> None:
        """Every commit follows the last one. Any that the database has lost, as in a failover, are written again."""
        if self.lost is not None:
            raise self.lost
        self.lock.confirm(connection)
        update = "UPDATE runs SET commits = ? WHERE id = ? AND epoch = ? AND status = 'running' AND commits = ?"
        if connection.execute(update, (self._commits + 1, self.run_id, self._epoch, self._commits)).rowcount:
            return
        stored = self._read_fence(connection)
        missing = self._recent.find(self, range(stored + 1, self._commits + 1))
        if missing is None:
            message = f"the store lost commits of run {self.run_id}, too many to write again, so their calls run again"
            self.has_gap = True
            raise Disconnected(ErrorCode.RUN_ACTIVE, message)
        if missing:
            message = "the store lost the last %d commits of run %s, as in a failover, so they are written again"
            _log.warning(message, len(missing), self.run_id, extra={"run_id": self.run_id})
        for commit in missing:
            self._apply(connection, commit)
        connection.execute(update, (self._commits + 1, self.run_id, self._epoch, stored))

    def _read_fence(self, connection: Connection) -> int:
        """Raises if the run has passed to another lease. Returns how many of this lease's commits are stored."""
        if self.lost is not None:
            raise self.lost
        self.lock.confirm(connection)
        query = f"SELECT epoch, status, commits FROM runs WHERE id = ? {self.database.row_lock}"
        row = connection.execute(query, (self.run_id,)).fetchone()
        if row is None or row[0] != self._epoch or (self._has_begun and row[1] != "running"):
            raise taken_over(self.run_id)
        return int(row[2])

    def _apply(self, connection: Connection, commit: Commit) -> None:
        run_id = self.run_id
        write_entries(self.database, connection, commit.entries)
        write_events(connection, commit.events)
        self._write_money(connection, commit)
        insert(connection, _QUESTIONS, list(commit.asked.values()), _OR_ASK_AGAIN)
        for name, answer in commit.closed.items():
            # An answer is there already, unless the database has lost it.
            update = "UPDATE questions SET answer = ?, expired = ? WHERE run_id = ? AND id = ? AND answer IS NULL"
            connection.execute(update, (answer, int(answer is None), run_id, name))
        for command in commit.obeyed:
            connection.execute("DELETE FROM commands WHERE run_id = ? AND id = ?", (run_id, command))
        if isinstance(commit.ending, EndRecord):
            end_attempt(connection, run_id, self.attempt, *commit.ending, self._now())
        elif commit.ending is not None:
            # An answer may have come that we have not seen.
            unseen = connection.execute("SELECT 1 FROM commands WHERE run_id = ?", (run_id,)).fetchone()
            update = "UPDATE runs SET status = ?, due_at = ? WHERE id = ?"
            connection.execute(update, (commit.ending.status, self._now() if unseen else commit.ending.due_at, run_id))
            if commit.ending.has_crashed:
                count_crash(connection, run_id, least=SUSPECT_CRASHES)
            else:
                connection.execute("UPDATE runs SET crashes = 0 WHERE id = ?", (run_id,))

    def _write_money(self, connection: Connection, commit: Commit) -> None:
        write_charges(connection, commit.charges.values())
        if commit.cost_added:
            add_to_scope(connection, self.scope, commit.cost_added)

    @writes
    def amend(self, connection: Connection, summary: RunSummary, late: Commit) -> None:
        """Add what children reported after the end. It changes only this attempt's own rows, so it needs no fence."""
        update = "UPDATE attempts SET summary = ? WHERE run_id = ? AND attempt = ? AND summary IS NOT NULL"
        if self.lost is None and connection.execute(update, (to_json(summary), self.run_id, self.attempt)).rowcount:
            self._write_money(connection, late)

    def take_from_scope(self, ceiling: float, position: int, charge: Charge, least: float) -> float | None:
        """See `Journal.take_from_scope`."""
        taken, commit = self._take_from_scope(ceiling, position, charge, least)
        self.note_charges(commit)
        self.note_committed(commit)
        return taken

    @writes
    def _take_from_scope(
        self, connection: Connection, ceiling: float, position: int, charge: Charge, least: float
    ) -> tuple[float | None, Commit]:
        # First, so that the scope's cost includes any of our commits that had to be written again.
        self._advance(connection)
        add_to_scope(connection, self.scope, 0)
        room = ceiling - connection.execute("SELECT cost FROM scopes WHERE scope = ?", (self.scope,)).fetchone()[0]
        if room < charge.cost:
            busy = """SELECT 1 FROM runs JOIN spend ON run_id = id
                WHERE scope = ? AND status = 'running' AND in_flight = 1 LIMIT 1"""
            if connection.execute(busy, (self.scope,)).fetchone():
                return None, Commit()
            if room < least:
                return 0, Commit()
        charge = replace(charge, cost=min(charge.cost, room))
        row = charge_row(self.run_id, self.attempt, position, self._now(), charge)
        commit = Commit(charges={position: row}, cost_added=charge.cost)
        self._apply(connection, commit)
        return charge.cost, commit

    @reads
    def settled_in_scope(self, connection: Connection) -> float:
        query = """SELECT coalesce((SELECT cost FROM scopes WHERE scope = ?), 0) - coalesce(sum(spend.cost), 0)
            FROM runs JOIN spend ON run_id = id WHERE scope = ? AND status = 'running' AND in_flight = 1"""
        return float(connection.execute(query, (self.scope, self.scope)).fetchone()[0])

    def expire(self, question_id: str) -> bytes | None:
        """Close a question whose time is up. Returns the answer, if one came first."""
        commit = Commit(closed={question_id: None})
        answer = self._expire(question_id, commit)
        self.note_committed(commit)
        return answer

    @writes
    def _expire(self, connection: Connection, question_id: str, commit: Commit) -> bytes | None:
        self._advance(connection)
        self._apply(connection, commit)
        query = "SELECT answer FROM questions WHERE run_id = ? AND id = ?"
        [answer] = connection.execute(query, (self.run_id, question_id)).fetchone()
        return None if answer is None else bytes(answer)

    @writes
    def restore_charges(self, connection: Connection) -> None:
        """After a gap that could not be filled, the run goes on from the store. The lost work was still paid for."""
        query = f"SELECT 1 FROM runs WHERE id = ? AND epoch = ? {self.database.row_lock}"
        if self._charges and connection.execute(query, (self.run_id, self._epoch)).fetchone():
            before = cost_of_run(connection, self.run_id)
            write_charges(connection, self._charges.values())
            add_to_scope(connection, self.scope, cost_of_run(connection, self.run_id) - before)

    @writes
    def reset_crash_count(self, connection: Connection) -> None:
        """A lost lease looks like the death of its process, and must not count towards giving the run up."""
        connection.execute("UPDATE runs SET crashes = 0 WHERE id = ?", (self.run_id,))

    def release(self) -> None:
        self._recent.forget(self, self._commits if self.database.may_lose_commits else 0)
        self.lock.release()


def commit_all(database: Database, work: Mapping[Lease, Commit]) -> dict[Lease, WorkflowError]:
    """Write for many runs in one transaction. Returns the leases that have gone stale, whose commits are left out."""
    # Every host locks the rows of scopes in the same order.
    leases = sorted(work, key=lambda lease: lease.scope or "")
    for lease in leases:
        lease.note_charges(work[lease])
        for row in work[lease].entries:
            if type(row[-1]) is Spool:
                # Before the transaction, which other processes wait for.
                row[-1].digest()
    outcomes = database.write(
        lambda connection: {lease: lease.lost or lease.write(connection, work[lease]) for lease in leases}
    )
    for lease in leases:
        if outcomes[lease] is None:
            lease.note_committed(work[lease])
    if any(commit.must_flush for commit in work.values()):
        database.flush()
    return {lease: stale for lease, stale in outcomes.items() if stale is not None}
