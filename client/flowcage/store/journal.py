"""Recording one attempt at one run, from the event loop. No SQL."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import pydantic_core

from flowcage.seam.errors import WorkflowError
from flowcage.seam.events import Event
from flowcage.seam.limits import MIB
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, RunSummary
from flowcage.seam.spec import Plan, Reuse
from flowcage.seam.spending import Charge, Usage
from flowcage.seam.turns import Turn
from flowcage.store.base import CutOff
from flowcage.store.history import History, StoredOutcome
from flowcage.store.lease import EndRecord, Entries, Lease, SuspensionRecord, charge_row
from flowcage.store.records import Command, error_json, event_row, plain_json, to_json
from flowcage.store.store import Leased
from flowcage.store.writer import Batch, Writer

T = TypeVar("T")
_MOST_UNWRITTEN_BYTES = 8 * MIB
_MOST_UNWRITTEN_ROWS = 4096
# Children may run this far ahead of the store. It bounds what a crash or a stuck store loses beside the running ones.
_MOST_HELD_ANSWERS = 512
_LONGEST_HELD_SECONDS = 0.1
_LINGER_SECONDS = 0.005


class Journal:
    """Has a run's lease from `create` or `reopen` until `finish`, `suspend` or `withdraw`. One of those must follow."""

    lease: Lease

    def __init__(self, writer: Writer) -> None:
        self.failure: WorkflowError | None = None
        self.on_failure: Callable[[WorkflowError], None] = lambda _: None
        self.on_command: Callable[[Command], bool] = lambda _: False
        """Says whether it has acted. If not, it hears of the command again."""
        self.cancel_requested: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gives the reason, if another process asks."""
        self.cancel_reason: str | None = None
        """Set if the run was cancelled here. That must hold even if its ending cannot be stored."""
        self.store = writer.store
        self._writer = writer
        self._last_batch: Batch | None = None
        self._lingering: Batch | None = None
        self._position = self._snapshots = self._unwritten_bytes = 0
        self._obeyed: set[str] = set()
        self._for_children: dict[str, Command] = {}
        self._late: Entries | None = None
        self._held: deque[tuple[Batch | None, float, Callable[[], None]]] = deque()

    @property
    def run_id(self) -> str:
        return self.lease.run_id

    @property
    def attempt(self) -> int:
        return self.lease.attempt

    @property
    def history(self) -> History:
        return self.lease.history

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        """Run a blocking method of the lease or the store."""
        try:
            return await self._writer.call(partial(work, *arguments))
        except CutOff as error:
            self._fail(error)
            raise

    async def create(self) -> None:
        await self.call(lambda: self._keep(self.store.lease_new()))
        self._listen()

    async def reopen(self, take: Callable[[str], Leased | None], run: str) -> Leased | None:
        """`take` is the store's `lease` or `lease_if_due`."""

        def in_thread() -> Leased | None:
            if leased := take(run):
                self._keep(leased.lease)
            return leased

        if leased := await self.call(in_thread):
            self._listen()
            self._for_children = {command.data["key"]: command for command in leased.commands if "key" in command.data}
        return leased

    def _keep(self, lease: Lease) -> None:
        # In the thread, so that `withdraw` finds the lease even if our caller was cancelled meanwhile.
        self.lease = lease
        self._writer.leases[lease] = self._fail

    def _listen(self) -> None:
        self._snapshots, self._position = self.history.snapshots, self.history.progress.last_position
        self._writer.listening[self.run_id] = self._hear

    def _hear(self, command: Command) -> None:
        if command.kind == "cancel":
            if not self.cancel_requested.done():
                self.cancel_requested.set_result(command.data["reason"])
        elif command.id not in self._obeyed and self.on_command(command):
            self._mark_obeyed(command)

    def take_command_for(self, key: str) -> str | None:
        """The kind of what was asked of this call while nobody held the run. A new attempt is not bound by it."""
        if (command := self._for_children.pop(key, None)) is None or command.id in self._obeyed:
            return None
        self._mark_obeyed(command)
        return command.kind if self.lease.continuing else None

    def _mark_obeyed(self, command: Command) -> None:
        self._obeyed.add(command.id)
        self._entries().obeyed.append(command.id)

    async def begin(
        self, plan: Plan, reuse: Reuse, meta: Meta, share: int | None = None, *, own_origin: bool = True
    ) -> None:
        origin = self.store.origin if own_origin else {}
        await self.call(self.lease.begin, plan, reuse, meta, origin, self.store.scope, share)

    def withdraw(self, then: Callable[[Lease], None] | None = None) -> asyncio.Future[None]:
        """Give up before the script has run. The store is left as it was, but for what `then` does."""

        def undo() -> None:
            if hasattr(self, "lease"):
                try:
                    self.lease.withdraw()
                    if then is not None:
                        then(self.lease)
                finally:
                    self._release()

        self._stop_listening()
        return self._writer.send(undo)

    def abandon(self) -> None:
        """Let go with no ending, as a crash would."""
        self._stop_listening()
        self._writer.send(self._release)

    def add_event(self, event: Event, call_key: str | None) -> None:
        self._entries().rows["events"].append(event_row(event, call_key))

    def add_child_event(self, number: int, kind: str, call_key: str | None, fields: dict[str, Any]) -> None:
        """The same row, without the cost of an event. `fields` must be valid as they are."""
        data = pydantic_core.to_json(fields, exclude_none=True)
        row = self.lease.run_id, number, self.lease.attempt, time.time(), kind, call_key, fields["seq"], data
        self._entries().rows["events"].append(row)

    def start_call(self, key: str, options_json: bytes, prompt: bytes) -> int:
        """Returns the position under which its outcome goes."""
        self._add("calls", position := self.next_position(), key, options_json, prompt)
        self._unwritten_bytes += len(options_json) + len(prompt)
        return position

    def add_reply(self, position: int, key: str, seq: int, reply_json: str, usage: Usage | None) -> Batch:
        """Returns the batch that has it."""
        self._add("outcomes", position, key, seq, 1, usage and to_json(usage), None, None, reply_json.encode())
        self._unwritten_bytes += len(reply_json)
        return self._writer.batch

    def hurry(self, *, linger: bool) -> None:
        """Begin to commit what was added. With `linger`, wait a moment for more to share the commit."""
        if (batch := self._last_batch) is None:
            return
        if not linger:
            self._writer.hurry(batch)
        elif batch is not self._lingering:
            self._lingering = batch
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._writer.hurry, batch)

    def after_commit(self, batch: Batch | None, send: Callable[[], None]) -> None:
        """Call `send` once `batch` is committed, and after those that were given before. Never, if the store fails."""
        if self._held or (batch is not None and not batch.done.is_set()):
            if not self._held:
                self._sending = asyncio.create_task(self._send_held())
            self._held.append((batch, time.monotonic(), send))
        elif self.failure is None:
            send()

    async def _send_held(self) -> None:
        while self._held:
            batch, _, send = self._held[0]
            if batch is not None:
                await batch.done.wait()
            self._held.popleft()
            if self.failure is None:
                send()

    @property
    def holds_answers(self) -> bool:
        return bool(self._held)

    def add_loss(
        self,
        position: int,
        key: str,
        seq: int,
        usage: Usage | None,
        failure: ChildFailure | None = None,
        error: WorkflowError | None = None,
    ) -> None:
        details = usage and to_json(usage), failure and to_json(failure), error and error_json(error)
        self._add("outcomes", position, key, seq, 0, *details, None)

    def correct_usage(self, position: int, usage: Usage) -> None:
        self._entries().usages[position] = to_json(usage)

    def set_charge(self, position: int, charge: Charge, cost_added: float) -> None:
        entries = self._entries()
        entries.charges[position] = charge_row(self.run_id, self.attempt, position, charge)
        entries.cost_added += cost_added

    def set_reusable(self, outcomes: Iterable[tuple[int, int]], reusable: bool) -> None:
        """Each outcome is named by its attempt and its position. One that is not reusable stays on record."""
        self._entries().reusable += ((reusable, attempt, position) for attempt, position in outcomes)

    def add_turn(self, key: str, turn: Turn) -> None:
        self._add("turns", self.next_position(), key, time.time(), plain_json(turn, "attempt", "time"))
        # If a power cut took this back, a resume would repeat what the tool has done.
        self._entries().must_flush |= turn.kind in ("tool_call", "tool_result")

    def add_delivery(self, key: str, spent: float) -> None:
        if key not in self.history.progress.delivered:
            self._add("deliveries", self.next_position(), key, float(spent))

    def add_readings(self, key: str, numbers: list[float]) -> None:
        self._add("readings", self.next_position(), key, json.dumps(numbers).encode())

    def add_timer(self, key: str, due_at: float) -> None:
        self._add("timers", key, due_at)

    def add_refusal(self, request_id: int) -> None:
        self._add("refusals", request_id)

    def add_load(self, target: bytes, script_json: str) -> None:
        self._add("loads", target, script_json.encode())

    def add_question(self, question: Question) -> None:
        row = self.run_id, question.id, self.attempt, time.time(), question.expires_at, 0, plain_json(question), None
        self._entries().questions[question.id] = row

    def withdraw_question(self, question_id: str) -> None:
        self._entries().questions[question_id] = None
        self.history.questions.pop(question_id, None)

    def add_snapshot(self, data: bytes) -> None:
        self._snapshots += 1
        self._entries().rows["snapshots"].append((self.run_id, self._snapshots, data))

    def next_position(self) -> int:
        self._position += 1
        return self._position

    async def recall(self, outcomes: Sequence[StoredOutcome]) -> list[str | WorkflowError]:
        """What the script got for each: a value as JSON, or an error."""

        def answers() -> list[str | WorkflowError]:
            return [old.answer or self.lease.recall(old.attempt, old.position) for old in outcomes]

        return answers() if all(old.answer for old in outcomes) else await self.call(answers)

    @property
    def congested(self) -> bool:
        """No child waits for its rows to be written, so new ones wait once the store is too far behind."""
        if self._held and (
            len(self._held) >= _MOST_HELD_ANSWERS or time.monotonic() - self._held[0][1] > _LONGEST_HELD_SECONDS
        ):
            return True
        return self._unwritten_bytes > _MOST_UNWRITTEN_BYTES

    @property
    def flooded(self) -> bool:
        """So many rows wait that the script should not be heard until they are written."""
        batch = self._last_batch
        work = batch and not batch.done.is_set() and batch.work.get(self.lease)
        return bool(work and sum(map(len, work[0].rows.values())) > _MOST_UNWRITTEN_ROWS)

    @property
    def written(self) -> bool:
        return self._last_batch is None or self._last_batch.done.is_set()

    async def settle(self) -> None:
        """Wait until all that was added is committed, or has failed."""
        if batch := self._last_batch:
            self._writer.hurry(batch)
            await batch.done.wait()
            self._unwritten_bytes = 0

    async def flush(self) -> None:
        """Wait until all that was added is committed. Raises `STORE_FAILED` if some of it could not be."""
        await self.settle()
        if self.failure is not None:
            raise self.failure

    def finish(self, summary: RunSummary, value_json: bytes) -> asyncio.Task[None]:
        """Done once the run can be resumed."""
        return self._let_go(EndRecord(summary.stop_reason, to_json(summary), value_json))

    def suspend(self, due_at: float | None, *, queued: bool) -> asyncio.Task[None]:
        """Done once a worker can continue the run."""
        return self._let_go(SuspensionRecord("queued" if queued else "suspended", due_at))

    def amend(self, summary: RunSummary) -> asyncio.Future[None]:
        """After `finish`: store the usage that has been reported since."""
        return self._writer.send(partial(self.lease.amend, to_json(summary), self._entries()))

    def _let_go(self, ending: EndRecord | SuspensionRecord) -> asyncio.Task[None]:
        self._stop_listening()
        self._entries().ending = ending
        self._late = Entries()

        async def release_when_written() -> None:
            await self.settle()
            await self._writer.send(self._release)

        self._finishing = asyncio.create_task(release_when_written())
        return self._finishing

    def _stop_listening(self) -> None:
        if hasattr(self, "lease") and self._writer.listening.get(self.run_id) == self._hear:
            del self._writer.listening[self.run_id]

    def _release(self) -> None:
        self._writer.leases.pop(self.lease, None)
        self.lease.release()
        if self.lease.lost is not None:
            self._writer.owed.append(self.lease.deny_crash)
            if self.cancel_reason is not None:
                self._writer.owed.append(partial(self.store.request_cancel, self.run_id, self.cancel_reason))
        # A cancel may have come after our last look.
        self.store.obey_if_unowned(self.run_id)

    def _add(self, table: str, *row: object) -> None:
        self._entries().rows[table].append((self.lease.run_id, self.lease.attempt, *row))

    def _entries(self) -> Entries:
        if self._late is not None:
            return self._late
        self._last_batch = self._writer.batch
        return self._writer.entries(self.lease, self._fail)

    def _fail(self, error: WorkflowError) -> None:
        self.failure = self.failure or error
        if isinstance(error, CutOff) and hasattr(self, "lease"):
            self.lease.lost = self.lease.lost or error
        self.on_failure(error)
