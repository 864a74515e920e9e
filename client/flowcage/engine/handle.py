"""The `Run` that a caller holds. It outlasts the suspensions of its attempt."""

import asyncio
import threading
from contextvars import copy_context
from typing import Any, Protocol, Self

import anyio

from flowcage.engine.run.live import LiveRun
from flowcage.seam.errors import invalid
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunResult
from flowcage.seam.stored import StoredRun


class RunWatcher(Protocol):
    """What a handle needs of its engine's worker."""

    def watch(self, handle: "Run") -> None: ...

    async def read_record(self, run_id: str) -> StoredRun: ...


class Run:
    """A run that has begun. Leaving `async with` disposes it.

    `id`, `meta`, `result`, `cancel`, `dispose` and `leave` are public. The rest is for the engine.
    """

    def __init__(self, run_id: str, meta: Meta, parent: Any, worker: RunWatcher | None) -> None:
        self.id = run_id
        self.meta = meta
        self.parent = parent
        self.context = copy_context()
        self.last_heard = 0
        """The number of the last event that this engine's listeners have had."""
        self.cancel_reason: str | None = None
        self.leaving = False
        self._live: LiveRun | None = None
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._result: RunResult | None = None
        self._done = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.dispose()

    async def result(self) -> RunResult:
        """Wait until the run has settled. A failed or cancelled run is a result, never an exception.

        After `dispose`, it also has the usage, warnings and worktrees that children reported as they were stopped.
        """
        await self._done.wait()
        assert self._result is not None
        return self._result

    def cancel(self, reason: str | None = None) -> None:
        """End the run as cancelled, and stop its script and children. Does nothing to a run that has ended."""
        if self.done:
            return
        if threading.get_ident() != self._thread:
            self._loop.call_soon_threadsafe(self.cancel, reason)
        elif self.cancel_reason is None:
            self.cancel_reason = f"{reason or ''}"
            if self._live is None:
                self._hand_to_worker()
            else:
                self._live.cancel(reason)

    async def dispose(self) -> None:
        """Cancel if need be, then wait at most `dispose_grace_ms` for the clean-up. Safe to repeat."""
        self.cancel("it was disposed before it ended")
        await self._wait_for_clean_up()

    async def leave(self, drain_seconds: float = 25) -> StoredRun:
        """Let go of a stored run without cancelling it, so that a worker or `Engine.adopt` can go on with it.

        Returns its record. Unless it ended first, the `stop_reason` of this handle's result is `left`.
        """
        if self._worker is None:
            raise invalid("only a stored run can be left to a worker: Engine(..., store=PATH)")
        self.leaving = True
        if self._live is not None:
            self._live.drain(drain_seconds)
        elif not self.done:
            self._hand_to_worker()
        await self._wait_for_clean_up()
        return await self._worker.read_record(self.id)

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def attach(self, live: LiveRun) -> None:
        self._live, live.on_settled = live, self._on_settled
        if self.cancel_reason is not None:
            live.cancel(self.cancel_reason)
        elif self.leaving:
            live.drain(0)

    def finish(self, result: RunResult) -> None:
        self._result = result
        self._done.set()

    def _on_settled(self, live: LiveRun) -> None:
        if live.result is not None:
            self.finish(live.result)
        else:
            self._live, self.last_heard = None, live.journal.last_stored_event
            self._hand_to_worker()

    def _hand_to_worker(self) -> None:
        assert self._worker is not None, "only a stored run is ever without a LiveRun"
        self._worker.watch(self)

    async def _wait_for_clean_up(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._done.wait()
            if self._live is not None:
                await asyncio.wait([self._live.task])
