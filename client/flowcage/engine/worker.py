"""Serves the runs of a store that are queued, have woken or have lost their process."""

import asyncio
import logging
import math
from collections import Counter, deque
from collections.abc import Container
from contextlib import suppress
from contextvars import copy_context
from typing import Self

import anyio
from anyio.to_thread import run_sync

from flowcage.engine.provider_choice import NotOurs
from flowcage.engine.run.live import LiveRun
from flowcage.engine.starter import Starter
from flowcage.seam.errors import WorkflowError, describe
from flowcage.store.queue import Due, Queue

_POLL_SECONDS = 0.25
_ORPHAN_SECONDS = 1.0
_TIDY_SECONDS = 600.0
_REMOVED_AT_ONCE = 100
# A scope's settings may change, so a run that needed others is looked at again after this long.
_FOREIGN_SECONDS = 60.0
# Reading a long queue may take at most this share of the time.
_READING_SHARE = 0.1
# From this many crashes on a run may be the cause. Such runs go one at a time, so that the innocent get through.
_SUSPECT_CRASHES = 2
_log = logging.getLogger("flowcage")


class Worker:
    """Use it in `async with`. Leaving drains it."""

    def __init__(
        self,
        starter: Starter,
        queue: Queue,
        skip: Container[str],
        capacity: int,
        drain_seconds: float,
        keep_days: float | None,
    ) -> None:
        self.chooses = True
        """False where another scheduler names the runs, through `serve_one`."""
        self._starter = starter
        self._queue = queue
        self._skip = skip
        self._capacity = capacity
        self._drain_seconds = drain_seconds
        self._keep_days = keep_days
        self._starting: dict[Due, asyncio.Task[None]] = {}
        self._serving: dict[LiveRun, Due] = {}
        self._waiting: dict[str | None, deque[Due]] = {}
        self._foreign: dict[str, float] = {}
        """The runs that need another engine's settings, each with the time until which it is passed over."""
        self._fresh_until = 0.0
        self._shares: dict[str | None, float] = {}
        self._nudged = asyncio.Event()
        self._chores: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        # So that a store that cannot be used is an error now, and not a line in the log.
        await run_sync(self._queue.prepare)
        self._context = copy_context()
        self._chores = [asyncio.create_task(chore) for chore in (self._serve(), self._look_after_the_store())]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.drain()

    @property
    def working(self) -> bool:
        return not all(chore.done() for chore in self._chores)

    def nudge(self) -> None:
        self._nudged.set()

    async def drain(self) -> None:
        """No child starts, those in flight may commit, and the runs are left for the next worker."""
        if stopping := [*self._chores, *self._starting.values()]:
            for task in stopping:
                task.cancel()
            # Before we yield, so that no child starts meanwhile.
            self._drain_runs()
            await asyncio.wait(stopping)
        self._drain_runs()
        if self._serving:
            await asyncio.wait([run.task for run in self._serving])

    async def serve_one(self, run_id: str) -> None:
        """Until it has ended or is suspended, if it is due and may start now. Cancelling the call drains that run."""
        running = await run_sync(self._queue.running)
        due = await run_sync(self._queue.find, run_id)
        if due is None or self._first_free(deque([due])) is None or all(chore.cancelling() for chore in self._chores):
            return
        others = running[due.scope] + sum(one.scope == due.scope for one in self._starting)
        self._starting[due] = starting = asyncio.create_task(self._take_up(due, others), context=self._context.copy())
        try:
            await asyncio.wait([starting])
            if runs := [run.task for run, one in self._serving.items() if one is due]:
                await asyncio.wait(runs)
        except asyncio.CancelledError:
            starting.cancel()
            for run in [run for run, one in self._serving.items() if one is due]:
                run.drain(self._drain_seconds)
                await asyncio.wait([run.task])
            raise

    def _drain_runs(self) -> None:
        for run in self._serving:
            run.drain(self._drain_seconds)

    async def _serve(self) -> None:
        while True:
            self._nudged.clear()
            try:
                await self._fill()
            except Exception as error:
                _log.warning("the worker cannot read its queue: %s", describe(error))
                await asyncio.sleep(_ORPHAN_SECONDS)
            with anyio.move_on_after(_POLL_SECONDS):
                await self._nudged.wait()

    @property
    def _free(self) -> int:
        return self._capacity - len(self._starter.runs) - len(self._starting)

    async def _fill(self) -> None:
        if self._free <= 0 or not self.chooses:
            return
        await self._read_queue()
        if not self._waiting:
            return
        starting = Counter(due.scope for due in self._starting)
        running = await run_sync(self._queue.running) + starting
        scopes = set(self._waiting)
        while scopes and self._free > 0:
            scope = self._starter.scheduler.next_scope(scopes, running)
            # Until its share is known, a scope starts one run at a time. So a slow look-up holds up nobody else.
            has_room = running[scope] < self._shares[scope] if scope in self._shares else not starting[scope]
            if not has_room or (due := self._first_free(self._waiting[scope])) is None:
                scopes.remove(scope)
                continue
            self._starting[due] = asyncio.create_task(self._take_up(due, running[scope]), context=self._context.copy())
            running[scope] += 1
            starting[scope] += 1

    async def _read_queue(self) -> None:
        began = anyio.current_time()
        if began < self._fresh_until and all(self._waiting.values()):
            return
        due = await run_sync(self._queue.due, 2 * self._capacity + len(self._foreign))
        self._foreign = {run_id: until for run_id, until in self._foreign.items() if until + _FOREIGN_SECONDS > began}
        self._fresh_until = began + min(_POLL_SECONDS, (anyio.current_time() - began) / _READING_SHARE) * (
            len(due) > self._capacity
        )
        self._waiting = {}
        for one in due:
            if self._foreign.get(one.run_id, 0) <= began:
                self._waiting.setdefault(one.scope, deque()).append(one)
        self._shares = {name: share for name, share in self._shares.items() if name in self._waiting}
        self._starter.scheduler.forget_all_but(self._waiting)

    def _first_free(self, line: deque[Due]) -> Due | None:
        ours = [*self._starting, *self._serving.values()]
        taken, has_suspect = {due.run_id for due in ours}, any(due.crashes >= _SUSPECT_CRASHES for due in ours)
        while line:
            due = line.popleft()
            if not (
                due.run_id in taken or due.run_id in self._skip or (has_suspect and due.crashes >= _SUSPECT_CRASHES)
            ):
                return due
        return None

    async def _take_up(self, due: Due, others: int) -> None:
        share, run = math.inf, None
        try:
            # A scope that cannot be found is dealt with in `take_up`.
            with suppress(WorkflowError):
                share = (await self._starter.tenants.find(due.scope)).max_concurrent_runs or math.inf
                if self._shares.get(due.scope) != share:
                    self._shares[due.scope] = share
                    self.nudge()
            if others < share:
                run = await self._starter.take_up(due.run_id, served=True)
        except NotOurs as error:
            if due.run_id not in self._foreign:
                _log.warning("run %s is left for another process: %s", due.run_id, error, extra={"run_id": due.run_id})
            self._foreign[due.run_id] = anyio.current_time() + _FOREIGN_SECONDS
            self.nudge()
        finally:
            del self._starting[due]
        if run is not None:
            self._serving[run] = due
            run.task.add_done_callback(lambda _: self._free_place(run))
            run.announce_start()

    def _free_place(self, run: LiveRun) -> None:
        del self._serving[run]
        self.nudge()

    async def _look_after_the_store(self) -> None:
        next_tidy = 0.0
        while True:
            try:
                if await run_sync(self._queue.requeue_orphans):
                    self.nudge()
                if self._keep_days is not None and anyio.current_time() >= next_tidy:
                    found = await run_sync(self._queue.remove_older_than, self._keep_days * 86400, _REMOVED_AT_ONCE)
                    next_tidy = anyio.current_time() + _TIDY_SECONDS * (found < _REMOVED_AT_ONCE)
            except WorkflowError as error:
                _log.warning("the worker cannot look after its store: %s", error)
            await asyncio.sleep(min(_ORPHAN_SECONDS, self._queue.lease_seconds / 20))
