"""The journal that records an attempt in a store, from the event loop. It has no SQL."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.events import Event
from flowcage.seam.journal import Command, Disconnected, EarlierRun, Journal, StoredOutcome
from flowcage.seam.limits import MIB
from flowcage.seam.log import BaseCaptured, CallEnded, CallStarted, DiskCreated, Entry, TraceEntry
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import RunSpec
from flowcage.seam.spending import Charge, Usage
from flowcage.seam.spool import Spool
from flowcage.seam.tally import Fields, Tally
from flowcage.seam.turns import Turn
from flowcage.store import events, log
from flowcage.store.base import Connection, RunLock
from flowcage.store.earlier_runs import find_earlier_runs
from flowcage.store.lease import Commit, EndRecord, Lease, StoredAttempt, SuspensionRecord
from flowcage.store.records import plain_json
from flowcage.store.spend import charge_row
from flowcage.store.writer import Batch, Writer

T = TypeVar("T")

_MOST_UNWRITTEN_BYTES = 8 * MIB
_MOST_UNWRITTEN_ROWS = 4096
# Children may run this far ahead of the store. It bounds what a crash or a stuck store loses beside the running ones.
_MOST_UNWRITTEN_REPLIES = 512
_LINGER_SECONDS = 0.005


class StoredJournal(Journal):
    """`Journal` describes its methods. It has a lease from `create`, `reopen` or `reopen_if_due` on."""

    can_suspend = True

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self._writer = writer
        self._store = writer.store
        self._clock = writer.store.clock
        self._lease: Lease | None = None
        self._origin = writer.store.origin
        self._position = 0
        self._unwritten_bytes = 0
        self._last_batch: Batch | None = None
        self._replies: deque[tuple[Batch, float]] = deque()
        """For each reply that may not be committed yet, its batch and when it was added."""
        self._obeyed: set[str] = set()
        self._commands_for_calls: dict[str, Command] = {}
        self._cancel_reason: str | None = None
        self._has_crashed = False
        self._late: Commit | None = None

    @property
    def lease(self) -> Lease:
        assert self._lease is not None
        return self._lease

    # The start of the attempt.

    async def create(self) -> None:
        def lease_new_run() -> None:
            self._store.database.prepare()
            self._keep_lease(self.run_id, self._store.database.lock(self.run_id))

        await self._call(lease_new_run)
        self._listen([])

    async def reopen(self, run: str) -> StoredAttempt:
        """Take the lease of a stored run, for its next attempt."""

        def lease_run() -> StoredAttempt:
            run_id = self._store.get(run).id
            self._store.database.prepare()
            last = self._keep_lease(run_id, self._store.database.lock(run_id)).load(only_if_due=False)
            if last is None:
                raise WorkflowError(ErrorCode.RUN_NOT_FOUND, f"run {run_id} has just been removed")
            return last

        last = await self._call(lease_run)
        self._listen(last.commands)
        return last

    async def reopen_if_due(self, run_id: str) -> StoredAttempt | None:
        """Take the lease of a run that is queued, has woken or has lost its owner."""

        def lease_run() -> StoredAttempt | None:
            lock = self._store.database.try_lock(run_id)
            last = self._keep_lease(run_id, lock).load(only_if_due=True) if lock else None
            if lock is not None and last is None:
                self._release()
                # Loading it carries out a cancel that was waiting.
                self._writer.maybe_ended.append(run_id)
            return last

        last = await self._call(lease_run)
        if last is not None:
            # The run's notes are those of whoever submitted it, and not the worker's.
            self._origin = {}
            self._listen(last.commands)
        return last

    def _keep_lease(self, run_id: str, lock: RunLock) -> Lease:
        # In the thread, so that `withdraw` finds the lease even if our caller was cancelled meanwhile.
        self._lease = Lease(self._store.database, lock, run_id, self._clock, self._writer.recent_commits)
        self._writer.leases[self._lease] = self._fail
        self.disk_owner = f"{self._store.database.identity}-{run_id}"
        return self._lease

    def _listen(self, waiting: list[Command]) -> None:
        self.run_id, self.attempt, self.history = self.lease.run_id, self.lease.attempt, self.lease.history
        self._position = self.history.last_position
        self._commands_for_calls = {command.data["key"]: command for command in waiting if "key" in command.data}
        self._writer.listening[self.run_id] = self._hear

    async def begin(self, spec: RunSpec, meta: Meta, share: int | None) -> None:
        await self._call(self.lease.begin, spec, meta, self._origin, share)

    def withdraw(self, then: Callable[[Lease], None] | None = None) -> asyncio.Future[None]:
        """`then` may still write something under the lease."""

        def undo() -> None:
            if self._lease in self._writer.leases:
                try:
                    self.lease.withdraw()
                    if then is not None:
                        then(self.lease)
                finally:
                    self._release()

        self._stop_listening()
        return self._writer.send(undo)

    # Commands from other processes.

    def _hear(self, command: Command) -> None:
        if command.kind == "cancel":
            if not self.cancel_requested.done():
                self.cancel_requested.set_result(command.data["reason"])
        elif command.id not in self._obeyed and self.on_command(command):
            self._mark_obeyed(command)

    def take_command_for(self, key: str) -> str | None:
        command = self._commands_for_calls.pop(key, None)
        if command is None or command.id in self._obeyed:
            return None
        self._mark_obeyed(command)
        # A new attempt is not bound by what was asked of the last one.
        return command.kind if self.lease.continuing else None

    def _mark_obeyed(self, command: Command) -> None:
        self._obeyed.add(command.id)
        self._next_commit().obeyed.append(command.id)

    def note_cancel(self, reason: str) -> None:
        self._cancel_reason = reason

    def note_crash(self) -> None:
        self._has_crashed = True

    # Writing.

    def append(self, entry: Entry, key: str = "", body: bytes | str | Spool | None = None) -> int:
        if isinstance(body, str):
            body = body.encode()
        self._position += 1
        row = log.entry_row(self.run_id, self._position, self.attempt, self._clock.now(), entry, key, body)
        commit = self._next_commit()
        commit.entries.append(row)
        if isinstance(body, bytes):
            self._unwritten_bytes += len(body) + (len(entry.options) if type(entry) is CallStarted else 0)
        if type(entry) is CallEnded:
            self.has_got_further = True
        elif type(entry) is Turn:
            self.has_got_further = True
            # If a power cut took this back, a resume would repeat what the tool has done.
            commit.must_flush |= entry.kind in ("tool_call", "tool_result")
        elif type(entry) is BaseCaptured:
            self.history.has_base = True
        elif type(entry) is DiskCreated:
            self.history.disk = entry.address
        return self._position

    @property
    def position(self) -> int:
        return self._position

    def add_event(self, event_type: type[Event], number: int, time: float, key: str | None, fields: Fields) -> None:
        row = events.event_row(self.run_id, number, self.attempt, time, event_type, key, fields)
        self._next_commit().events.append(row)

    def set_charge(self, position: int, charge: Charge, cost_added: float) -> None:
        commit = self._next_commit()
        commit.charges[position] = charge_row(self.run_id, self.attempt, position, self._clock.now(), charge)
        commit.cost_added += cost_added

    def open_question(self, question: Question) -> None:
        commit = self._next_commit()
        details = question.seq, self._clock.now(), question.expires_at, plain_json(question)
        commit.asked[question.id] = self.run_id, question.id, self.attempt, *details
        # A restarted child may ask again before its withdrawal is committed.
        commit.closed.pop(question.id, None)

    def close_question(self, question_id: str, answer_json: str | None) -> None:
        self._next_commit().closed[question_id] = None if answer_json is None else answer_json.encode()

    def _next_commit(self) -> Commit:
        """Where to add what is written. After the end of the attempt, that is what `amend` will write."""
        if self._last_batch is not self._writer.batch and self._late is None:
            self._last_batch = self._writer.batch
            self._writer.add_commit(self.lease, self._fail)
        return self._late or self._writer.batch.commits[self.lease]

    # Committing.

    def commit_reply(self, *, linger: bool) -> None:
        batch = self._last_batch
        assert batch is not None
        if not linger:
            self._writer.hurry(batch)
        elif not self._replies or self._replies[-1][0] is not batch:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._writer.hurry, batch)
        self._replies.append((batch, time.monotonic()))

    @property
    def has_unwritten_replies(self) -> bool:
        while self._replies and self._replies[0][0].done.is_set():
            self._replies.popleft()
        return bool(self._replies)

    async def wait_for_replies(self) -> None:
        if self.has_unwritten_replies:
            batch, _ = self._replies[-1]
            self._writer.hurry(batch)
            await batch.done.wait()

    @property
    def is_congested(self) -> bool:
        if self.has_unwritten_replies:
            _, since = self._replies[0]
            if len(self._replies) >= _MOST_UNWRITTEN_REPLIES or time.monotonic() - since > self._clock.commit_lag:
                return True
        return self._unwritten_bytes > _MOST_UNWRITTEN_BYTES

    @property
    def is_flooded(self) -> bool:
        if self._last_batch is None or self.lease not in self._last_batch.commits:
            return False
        commit = self._last_batch.commits[self.lease]
        return len(commit.entries) + len(commit.events) > _MOST_UNWRITTEN_ROWS

    async def wait_until_written(self) -> None:
        if batch := self._last_batch:
            self._writer.hurry(batch)
            await batch.done.wait()
            self._unwritten_bytes = 0

    async def flush(self) -> None:
        await self.wait_until_written()
        if self.failure is not None:
            raise self.failure

    # Reading, and what only the store can decide.

    async def read_answers(self, outcomes: Sequence[StoredOutcome]) -> list[str | WorkflowError]:
        answers = [old.answer for old in outcomes if old.answer is not None]
        if len(answers) == len(outcomes):
            return answers
        await self.wait_for_replies()
        return await self._read(
            lambda connection: [
                old.answer or log.read_body(connection, self.run_id, old.position).decode() for old in outcomes
            ]
        )

    async def read_body(self, position: int, run_id: str | None = None) -> bytes:
        return await self._read(lambda connection: log.read_body(connection, run_id or self.run_id, position))

    async def read_turns(self, key: str, after: int = 0, run_id: str | None = None) -> list[Turn]:
        return await self._read(lambda connection: log.read_turns(connection, run_id or self.run_id, key, after))

    async def read_traces(self) -> list[tuple[int, str, TraceEntry, bytes | None]]:
        if not self.history.has_base:
            return []
        return await self._read(lambda connection: log.read_traces(connection, self.run_id))

    async def find_earlier_runs(self, run: str, spec: RunSpec, name: str) -> list[EarlierRun]:
        return await self._call(find_earlier_runs, self._store.within(spec.scope), self.run_id, run, spec, name)

    async def key_of(self, seq: int) -> str:
        """Of a call of the last attempt."""
        return await self._call(self._store.call_key, self.run_id, seq)

    async def read_base(self) -> Spool | None:
        if not self.history.has_base:
            return None
        try:
            # It may be large, and the writer's thread serves all runs.
            return await asyncio.to_thread(self._store.database.read, partial(log.read_base, run_id=self.run_id))
        except Disconnected as error:
            self._fail(error)
            raise

    async def read_snapshots(self, until: int = 2**62) -> list[bytes]:
        if not self.history.has_base:
            return []
        return await self._read(lambda connection: log.read_snapshots(connection, self.run_id, until))

    async def read_snapshots_after(self, position: int) -> dict[int, bytes]:
        return await self._read(lambda connection: log.read_snapshots_after(connection, self.run_id, position))

    async def read_tally(self) -> Tally:
        return await self._read(lambda connection: events.read_tally(connection, self.run_id, self.attempt))

    async def expire(self, question_id: str) -> str | None:
        answer = await self._call(self.lease.expire, question_id)
        return None if answer is None else answer.decode()

    async def take_from_scope(self, ceiling: float, position: int, charge: Charge, least: float) -> float | None:
        await self.wait_until_written()
        taking = asyncio.ensure_future(self._call(self.lease.take_from_scope, ceiling, position, charge, least))
        try:
            return await asyncio.shield(taking)
        except asyncio.CancelledError:
            # The store goes on with it, for a request that will never be sent.
            await asyncio.wait([taking])
            taken = None if taking.exception() else taking.result()
            if taken:
                self.set_charge(position, Charge(charge.model, 0, Usage()), -taken)
            raise

    async def settled_in_scope(self) -> float:
        await self.wait_until_written()
        return await self._call(self.lease.settled_in_scope)

    async def _read(self, work: Callable[[Connection], T]) -> T:
        return await self._call(self._store.database.read, work)

    async def _call(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await self._writer.call(work, *arguments)
        except Disconnected as error:
            self._fail(error)
            raise

    # The end of the attempt.

    async def finish(self, summary: RunSummary, value_json: bytes, seconds: float) -> bool:
        await asyncio.wait([self._end_with(EndRecord(summary, value_json))], timeout=seconds)
        return self._last_batch is None or self._last_batch.done.is_set()

    async def amend(self, summary: RunSummary, seconds: float) -> None:
        amending = self._writer.send(partial(self.lease.amend, summary, self._next_commit()))
        await asyncio.wait([amending], timeout=seconds)

    async def suspend(self, due_at: float | None, *, queued: bool) -> None:
        if self.lease.lost is None:
            await self._end_with(SuspensionRecord("queued" if queued else "suspended", due_at, self._has_crashed))
            return
        if self.lease.has_gap:
            # So that the lease has all the charges that it is to restore.
            await self.wait_until_written()
        self.abandon()

    def abandon(self) -> None:
        self._stop_listening()
        self._writer.send(self._release)

    @property
    def disconnection(self) -> Disconnected | None:
        return self.lease.lost

    @property
    def last_stored_event(self) -> int:
        return self.lease.last_stored_event

    def _end_with(self, ending: EndRecord | SuspensionRecord) -> asyncio.Task[None]:
        async def release_when_written() -> None:
            await self.wait_until_written()
            await self._writer.send(self._release)

        self._stop_listening()
        self._next_commit().ending = ending
        self._late = Commit()
        self._finishing = asyncio.create_task(release_when_written())
        return self._finishing

    def _stop_listening(self) -> None:
        if self._writer.listening.get(self.run_id) == self._hear:
            del self._writer.listening[self.run_id]

    def _release(self) -> None:
        """In the writer's thread."""
        lease = self.lease
        self._writer.leases.pop(lease, None)
        try:
            if lease.has_gap:
                lease.restore_charges()
        finally:
            lease.release()
        if lease.lost is not None:
            self._writer.pending_writes.append(lease.reset_crash_count)
            if self._cancel_reason is not None:
                self._writer.cancel_when_possible(lease.run_id, self._cancel_reason)
        self._store.watcher.notify(lease.run_id)
        # A cancel may have come after our last look.
        if self._store.obey_if_unowned(lease.run_id):
            self._writer.maybe_ended.append(lease.run_id)

    def _fail(self, error: WorkflowError) -> None:
        self.failure = self.failure or error
        if isinstance(error, Disconnected) and self._lease is not None:
            self._lease.lost = self._lease.lost or error
        self.on_failure(error)
