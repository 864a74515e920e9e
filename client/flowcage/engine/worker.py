"""Goes on with stored runs when they are due: those for which a caller holds a `Run`, and in `async with`, all."""

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any, Literal, Self

import anyio
from anyio.to_thread import run_sync

from flowcage.engine.handle import Run
from flowcage.engine.memory.budget import Claim
from flowcage.engine.provider_choice import NotOurs
from flowcage.engine.run.live import LiveRun
from flowcage.engine.start import Starter
from flowcage.runs.disks import free_idle, free_if_ended, remove_run
from flowcage.runs.results import read_result
from flowcage.seam.clock import Clock
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.journal import Disconnected
from flowcage.seam.results import RunResult, cancelled_message
from flowcage.seam.stored import StoredRun
from flowcage.seam.text import one_line
from flowcage.store.crashes import SUSPECT_CRASHES
from flowcage.store.journal import StoredJournal
from flowcage.store.lease import Lease
from flowcage.store.queue import Due, Queue
from flowcage.store.run_store import RunStore
from flowcage.store.writer import Writer

_ORPHAN_SECONDS = 1.0
_TIDY_SECONDS = 600.0
_REMOVED_AT_ONCE = 100
_DAY_SECONDS = 86400
# A scope's settings may change, so a run that needed others is looked at again after this long.
_NOT_OURS_SECONDS = 60.0
# Reading a long queue may take at most this share of the time.
_READING_SHARE = 0.1
# These say nothing about the run itself, so it is tried again.
_TRANSIENT = (ErrorCode.SANDBOX_UNAVAILABLE, ErrorCode.SANDBOX_DIED, ErrorCode.STORE_FAILED)
_log = logging.getLogger("flowcage")


class Worker:
    """An engine with a store has one. In `async with` it also serves the store's queue, and leaving drains it."""

    def __init__(self, starter: Starter, store: RunStore, capacity: int, clock: Clock) -> None:
        self.takes_from_queue = True
        """False where another scheduler names the runs, through `serve_one`."""
        self.drain_seconds: float = 25
        self.keep_days: float | None = None
        self.handles: dict[str, Run] = {}
        """The runs that are not live here, and for which a caller is waiting."""
        self._starter = starter
        self._writer = Writer(store)
        self._store = store
        self._queue = Queue(store)
        self._capacity = capacity
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._nudged = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        self._maintenance: asyncio.Task[None] | None = None
        self._takes_runs = False
        self._freeing: asyncio.Task[None] | None = None
        self._freed_idle: set[tuple[str, int]] = set()

        self._waking: dict[str, asyncio.Task[None]] = {}
        self._concluding: dict[str, asyncio.Task[None]] = {}
        """These two are the work under way for `handles`, by id."""
        self._starting: dict[Due, asyncio.Task[None]] = {}
        self._serving: dict[LiveRun, Due] = {}
        self._waiting: dict[str | None, deque[Due]] = {}
        """The queue as it was last read, by scope."""
        self._fresh_until = 0.0
        self._not_ours: dict[str, float] = {}
        """The runs that need another engine's settings, each with the time until which it is passed over."""
        self._shares: dict[str | None, float] = {}
        self._turns = count(1)
        self._last_turn: dict[str | None, int] = {}

    async def __aenter__(self) -> Self:
        # So that a store that cannot be used is an error now, and not a line in the log.
        await run_sync(self._store.database.prepare)
        for lowered in self._starter.sizes.lowered(self._starter.tenants.own):
            _log.warning("%s", lowered)
        self._context, self._takes_runs = copy_context(), True
        self._maintenance = asyncio.create_task(self._maintain_store())
        self._nudge()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.drain()

    @property
    def working(self) -> bool:
        return self._maintenance is not None and not self._maintenance.done()

    async def drain(self) -> None:
        """No child starts, those in flight may commit, and the queue's runs are left for the next worker."""
        self._takes_runs = False
        stopping = [task for task in (self._maintenance, *self._starting.values()) if task]
        for task in stopping:
            task.cancel()
        # Before we yield, so that no child starts meanwhile.
        self._drain_runs()
        if stopping:
            await asyncio.wait(stopping)
        self._drain_runs()
        if self._serving:
            await asyncio.wait([run.task for run in self._serving])

    async def wait_for_handles(self) -> None:
        """Call it once the worker is drained, and every handle has been cancelled."""
        if self._watching is not None:
            self._nudged.set()
            await self._watching

    async def close(self) -> None:
        await self._writer.close()
        if freeing := self._free_disks():
            await freeing
            await run_sync(self._store.database.close)

    async def commit_now(self) -> None:
        if asyncio.get_running_loop() is self._loop:
            await self._writer.commit_now()

    def new_journal(self) -> StoredJournal:
        return StoredJournal(self._writer)

    async def serve_one(self, run_id: str) -> Literal["served", "scope_full", "not_started"]:
        """Serve a run until it ends or is suspended, if it is due and may start now. Cancelling the call drains it."""
        running = await run_sync(self._queue.running)
        due = await run_sync(self._queue.find, run_id)
        if due is None or self._pop_startable(deque([due])) is None or not self._takes_runs:
            return "not_started"
        others = running[due.scope] + sum(one.scope == due.scope for one in self._starting)
        starting = self._start(due, others)
        try:
            await asyncio.wait([starting])
            if runs := [run.task for run, one in self._serving.items() if one is due]:
                await asyncio.wait(runs)
                return "served"
            return "scope_full" if others >= self._shares.get(due.scope, math.inf) else "not_started"
        except asyncio.CancelledError:
            starting.cancel()
            for run in [run for run, one in self._serving.items() if one is due]:
                run.drain(self.drain_seconds)
                await asyncio.wait([run.task])
            raise

    def watch(self, handle: Run) -> None:
        """Go on with this run whenever it is due. Call it again when the handle is cancelled or left."""
        self.handles[handle.id] = handle
        if handle.id in self._waking and (handle.leaving or handle.cancel_reason is not None):
            self._waking[handle.id].cancel()
        self._nudge()

    async def read_record(self, run_id: str) -> StoredRun:
        return await run_sync(self._store.get, run_id)

    def _nudge(self) -> None:
        self._nudged.set()
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch_store(), context=self._context.copy())

    async def _watch_store(self) -> None:
        async for _ in self._store.watch(wake=self._nudged):
            self._free_disks()
            await self._serve_handles()
            try:
                await self._serve_queue()
            except Exception as error:
                _log.warning("the worker cannot read its queue: %s", describe(error))
                self._waiting, self._fresh_until = {}, anyio.current_time() + _ORPHAN_SECONDS
            if not (self.handles or self._takes_runs):
                return

    def _free_disks(self) -> asyncio.Task[None] | None:
        """Free the disks of the runs that ended while they were not live. Returns the task, if one is at work."""

        async def free() -> None:
            while self._writer.maybe_ended:
                await free_if_ended(self._store, self._writer.maybe_ended.popleft())
            self._freeing = None

        if self._writer.maybe_ended and self._freeing is None:
            self._freeing = asyncio.create_task(free())
        return self._freeing

    # The runs that callers hold.

    async def _serve_handles(self) -> None:
        if not self.handles:
            return
        due: set[str] = set()
        ended: set[str] = set()
        # A store that fails is reported to those who cancel, or once it works again.
        with suppress(WorkflowError):
            due, ended = await self._writer.call(self._queue.due_or_ended, list(self.handles))
        for run_id, handle in self.handles.items():
            if run_id in self._waking or run_id in self._concluding:
                continue
            if run_id in ended or handle.leaving or handle.cancel_reason is not None:
                self._spawn(self._concluding, handle, self._conclude(handle))
            elif run_id in due:
                self._spawn(self._waking, handle, self._wake(handle))

    def _spawn(self, tasks: dict[str, asyncio.Task[None]], handle: Run, work: Coroutine[None, None, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            del tasks[handle.id]
            if task.cancelled() or not self.handles:
                self._nudged.set()

        tasks[handle.id] = asyncio.create_task(work, context=handle.context.copy())
        tasks[handle.id].add_done_callback(on_done)

    async def _wake(self, handle: Run) -> None:
        with suppress(WorkflowError):
            await self._catch_up(handle)
        if live := await self._take_up(handle.id, handle.parent, for_a_caller=True):
            del self.handles[handle.id]
            handle.attach(live)
            live.announce_start()

    async def _catch_up(self, handle: Run) -> None:
        """Another engine may have had the run meanwhile. Our listeners hear what they have missed."""
        for stored in await self._writer.call(self._store.events, handle.id, handle.last_heard):
            handle.last_heard = stored.id
            self._starter.listeners.emit(stored.event)

    async def _conclude(self, handle: Run) -> None:
        """Gives a result to the handle of a run that has ended elsewhere, or is cancelled or left."""
        try:
            result = await self._result_of(handle)
        except Disconnected as error:
            if handle.cancel_reason is not None:
                self._writer.cancel_when_possible(handle.id, handle.cancel_reason)
                result = RunResult(
                    stop_reason="cancelled",
                    error=cancelled_message(handle.cancel_reason),
                    error_code=ErrorCode.CANCELLED,
                    warnings=(f"the cancel is not stored yet: {error}",),
                )
            else:
                result = RunResult(stop_reason="left") if handle.leaving else None
        except WorkflowError as error:
            _log.warning("%s", error, extra={"run_id": handle.id})
            result = RunResult(stop_reason="error", error=error.message, error_code=error.code)
        if result is not None:
            self.handles.pop(handle.id).finish(result)

    async def _result_of(self, handle: Run) -> RunResult | None:
        """`None` if another engine has the run, and has yet to obey a cancel."""
        call, store, reason = self._writer.call, self._store, handle.cancel_reason
        is_cancelled_here = reason is not None and await call(store.request_cancel, handle.id, reason) is not None
        if is_cancelled_here or await call(store.obey_if_unowned, handle.id):
            await free_if_ended(store, handle.id)
        run = await call(store.get, handle.id)
        if run.summary is not None:
            result = await read_result(store, run)
            await self._catch_up(handle)
            return result
        if reason == handle.cancel_reason and (self._starter.closed or (handle.leaving and reason is None)):
            return RunResult(**dict(await call(store.summary_so_far, handle.id)))
        return None

    # The queue.

    @property
    def _free(self) -> int:
        """While one run waits for memory no other is chosen, so that the next choice is made as late as can be."""
        if not (self._takes_runs and self.takes_from_queue) or self._starter.sizes.budget.has_waiting_runs:
            return 0
        return self._capacity - len(self._starter.runs) - len(self._starting)

    async def _serve_queue(self) -> None:
        if self._free <= 0:
            return
        await self._read_queue()
        if not self._waiting:
            return
        starting = Counter(due.scope for due in self._starting)
        running = await run_sync(self._queue.running) + starting
        scopes = set(self._waiting)
        while scopes and self._free > 0:
            # The scope with the fewest running, and of those the one that has waited longest.
            scope = min(scopes, key=lambda name: (running[name], self._last_turn.get(name, 0)))
            self._last_turn[scope] = next(self._turns)
            # Until its share is known, a scope starts one run at a time. So a slow look-up holds up nobody else.
            has_room = running[scope] < self._shares[scope] if scope in self._shares else not starting[scope]
            due = self._pop_startable(self._waiting[scope]) if has_room else None
            if due is None:
                scopes.remove(scope)
                continue
            self._start(due, running[scope])
            running[scope] += 1
            starting[scope] += 1

    async def _read_queue(self) -> None:
        began = anyio.current_time()
        if began < self._fresh_until and all(self._waiting.values()):
            return
        due = await run_sync(self._queue.due, 2 * self._capacity + len(self._not_ours))
        if len(due) > self._capacity:
            self._fresh_until = began + min(self._store.poll_seconds, (anyio.current_time() - began) / _READING_SHARE)
        self._not_ours = {
            run_id: until for run_id, until in self._not_ours.items() if until + _NOT_OURS_SECONDS > began
        }
        self._waiting = {}
        for one in due:
            if self._not_ours.get(one.run_id, 0) <= began:
                self._waiting.setdefault(one.scope, deque()).append(one)
        self._shares = {name: share for name, share in self._shares.items() if name in self._waiting}
        self._last_turn = {name: turn for name, turn in self._last_turn.items() if name in self._waiting}

    def _pop_startable(self, queue: deque[Due]) -> Due | None:
        """Runs that may have caused a crash go one at a time until they get further, so that the others get through."""
        taken = {due.run_id for due in (*self._starting, *self._serving.values())}
        unproven = [*self._starting, *(due for run, due in self._serving.items() if not run.journal.has_got_further)]
        has_suspect = any(due.crashes >= SUSPECT_CRASHES for due in unproven)
        while queue:
            due = queue.popleft()
            must_wait = has_suspect and due.crashes >= SUSPECT_CRASHES
            if not (due.run_id in taken or due.run_id in self.handles or must_wait):
                return due
        return None

    def _start(self, due: Due, others: int) -> asyncio.Task[None]:
        """`others` is how many runs of its scope are running."""
        task = self._starting[due] = asyncio.create_task(self._serve(due, others), context=self._context.copy())
        task.add_done_callback(lambda _: self._starting.pop(due, None) if task.cancelled() else None)
        return task

    async def _serve(self, due: Due, others: int) -> None:
        share, run, claim, sizes = math.inf, None, None, self._starter.sizes
        try:
            # A scope that cannot be found is dealt with when the run is taken up.
            with suppress(WorkflowError):
                scope = await self._starter.tenants.find(due.scope)
                share = scope.max_concurrent_runs or math.inf
                claim = sizes.run(scope, is_queued=True)
                if self._shares.get(due.scope) != share:
                    self._shares[due.scope] = share
                    self._nudged.set()
                if due.crashes >= SUSPECT_CRASHES:
                    # `Starter` says until when, once the run has a journal.
                    sizes.reserve_more(claim, scope, until=lambda: False)
            if others < share:
                if claim is not None and not sizes.budget.try_acquire(claim):
                    # Before the lease, so that a worker which has room can take the run meanwhile.
                    await sizes.budget.acquire(claim)
                    self._nudged.set()
                run = await self._take_up(due.run_id, None, for_a_caller=False, memory=claim)
        except NotOurs as error:
            if due.run_id not in self._not_ours:
                _log.warning("run %s is left for another process: %s", due.run_id, error, extra={"run_id": due.run_id})
            self._not_ours[due.run_id] = anyio.current_time() + _NOT_OURS_SECONDS
            self._nudged.set()
        finally:
            del self._starting[due]
            if run is None and claim is not None:
                sizes.budget.release(claim)
        if run is not None:
            self._serving[run] = due
            run.task.add_done_callback(lambda _: self._on_run_done(run))
            run.announce_start()

    def _on_run_done(self, run: LiveRun) -> None:
        del self._serving[run]
        self._nudged.set()

    def _drain_runs(self) -> None:
        for run in self._serving:
            run.drain(self.drain_seconds)

    async def _maintain_store(self) -> None:
        """Puts the runs of dead processes back into the queue, and removes old runs."""
        next_look = next_tidy = 0.0
        async for _ in self._store.watch():
            if anyio.current_time() < next_look:
                continue
            next_look = anyio.current_time() + min(_ORPHAN_SECONDS, self._store.database.lease_seconds / 20)
            try:
                if orphans := await run_sync(self._queue.requeue_orphans):
                    _log.warning("a process died with %d runs, which go back into the queue", len(orphans))
                    self._writer.maybe_ended.extend(orphans)
                    self._nudged.set()
                if self.keep_days is not None and anyio.current_time() >= next_tidy:
                    is_done = await self._remove_old(self.keep_days * _DAY_SECONDS)
                    next_tidy = anyio.current_time() + _TIDY_SECONDS * is_done
            except WorkflowError as error:
                _log.warning("the worker cannot look after its store: %s", error)

    async def _remove_old(self, seconds: float) -> bool:
        """Returns false if there may be more runs to remove."""
        old = await run_sync(self._queue.ended_long_ago, seconds, _REMOVED_AT_ONCE)
        for run_id in old:
            # Somebody may have resumed or removed it meanwhile.
            with suppress(WorkflowError):
                await remove_run(self._store, run_id)
        if len(old) == _REMOVED_AT_ONCE:
            return False
        # Whoever keeps no ended runs does not mean that a short wait should lose its builds.
        await free_idle(self._store, max(seconds, _DAY_SECONDS), self._freed_idle)
        return True

    # Taking a run up, for either.

    async def _take_up(
        self, run_id: str, parent: Any, *, for_a_caller: bool, memory: Claim | None = None
    ) -> LiveRun | None:
        """`None` if the run is not to be had now, or can never go on. For the queue, it may raise `NotOurs`."""
        journal, last = self.new_journal(), None
        try:
            last = await journal.reopen_if_due(run_id)
            return await self._starter.take_up(journal, last, parent, memory) if last else None
        except WorkflowError as error:
            if isinstance(error, NotOurs) and not for_a_caller:
                # It stays due, so that the process which has its settings takes it at once.
                await journal.withdraw()
                raise
            # The queue may end only a submitted run in an error. The engine that started any other may still serve it.
            may_fail = for_a_caller or (last is not None and last.was_submitted)
            await journal.withdraw(self._after_failed_start(run_id, error, for_a_caller, may_fail))
        except Exception as error:
            _log.exception("run %s could not be taken up", run_id, extra={"run_id": run_id})
            await journal.withdraw(partial(self._queue.postpone, self._clock.retry, describe(error)))
        except BaseException:
            journal.withdraw()
            raise
        if journal.history.disk is not None:
            self._writer.maybe_ended.append(run_id)
        return None

    def _after_failed_start(
        self, run_id: str, error: WorkflowError, for_a_caller: bool, may_fail: bool
    ) -> Callable[[Lease], None] | None:
        """What to store about a run that could not be taken up, before its lease is released."""
        if error.limit == "max_concurrent_runs" and for_a_caller:
            # The queue counts a scope's runs before it tries. A waiting caller does not, and each try costs a sandbox.
            return partial(self._queue.postpone, self._clock.retry, None)
        if error.code in (ErrorCode.CANCELLED, ErrorCode.RUN_ACTIVE):
            return None
        if may_fail and error.code not in _TRANSIENT:
            # No listener hears of a run that never began.
            _log.warning("run %s could not start: %s", run_id, one_line(error.message, 300), extra={"run_id": run_id})
            return partial(self._queue.fail, error)
        _log.warning("run %s cannot start, and will be tried again: %s", run_id, error, extra={"run_id": run_id})
        # A script can kill its sandbox while it is parsed, so that counts against the run.
        crash = error.message if error.code == ErrorCode.SANDBOX_DIED else None
        return partial(self._queue.postpone, self._clock.retry, crash)
