"""The `Run` that a caller holds. It outlasts the suspensions of its attempt."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, Self

import anyio

from flowcage.engine.run.live import LiveRun
from flowcage.seam.errors import invalid
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunResult


class Run:
    """A run that has begun. Leaving `async with` disposes it."""

    def __init__(self, run_id: str, meta: Meta, parent: Any, on_asleep: Callable[["Run"], None]) -> None:
        self.id, self.meta, self.parent = run_id, meta, parent
        self.context = copy_context()
        self.live: LiveRun | None = None
        self.last_heard = 0
        """The number of the last event that this engine's listeners have had."""
        self.cancel_reason: str | None = None
        self.leaving = False
        self._on_asleep = on_asleep
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._result: RunResult | None = None
        self._done = asyncio.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def attach(self, live: LiveRun) -> None:
        self.live, live.on_settled = live, self._on_settled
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
            self.live, self.last_heard = None, live.last_stored_event
            self._on_asleep(self)

    async def result(self) -> RunResult:
        await self._done.wait()
        assert self._result is not None
        return self._result

    def cancel(self, reason: str | None = None) -> None:
        if self.done:
            return
        if threading.get_ident() != self._thread:
            self._loop.call_soon_threadsafe(self.cancel, reason)
        elif self.cancel_reason is None:
            self.cancel_reason = f"{reason or ''}"
            self.live.cancel(reason) if self.live else self._on_asleep(self)

    async def leave(self, drain_seconds: float = 25) -> None:
        if self.live is not None and not self.live.is_stored:
            raise invalid("only a stored run can be left to a worker: Engine(..., store=PATH)")
        self.leaving = True
        if not self.done:
            self.live.drain(drain_seconds) if self.live else self._on_asleep(self)
        await self._cleaned_up()

    async def dispose(self) -> None:
        self.cancel("it was disposed before it ended")
        await self._cleaned_up()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.dispose()

    def finish_as_left(self) -> None:
        self.finish(RunResult(stop_reason="left"))

    async def _cleaned_up(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._done.wait()
            if self.live is not None:
                await asyncio.wait([self.live.task])
