"""The suspended runs for which a caller of this engine is waiting. One task looks after all of them."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import cast

import anyio

from flowcage.engine.run.handle import Run
from flowcage.engine.starter import Starter
from flowcage.runs.results import read_result
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.results import RunResult, cancelled_message
from flowcage.store.base import CutOff
from flowcage.store.queue import Queue
from flowcage.store.run_store import RunStore
from flowcage.store.writer import Writer

_POLL_SECONDS = 0.25


class Sleepers:
    def __init__(self, starter: Starter) -> None:
        self.handles: dict[str, Run] = {}
        self._starter = starter
        self._context = copy_context()
        self._watching: asyncio.Task[None] | None = None
        self._busy: dict[str, asyncio.Task[None]] = {}
        self._waking: dict[str, asyncio.Task[None]] = {}
        self._nudged = asyncio.Event()

    def add(self, handle: Run) -> None:
        """Also for a handle that is here already, and has been cancelled or left."""
        self.handles[handle.id] = handle
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(), context=self._context)
        if handle.leaving or handle.cancel_reason is not None:
            if waking := self._waking.get(handle.id):
                waking.cancel()
            self.nudge()

    def nudge(self) -> None:
        self._nudged.set()

    async def close(self) -> None:
        """Every handle has been cancelled."""
        if self._watching is not None:
            await self._watching

    async def _watch(self) -> None:
        writer = self._starter.writer
        assert writer is not None
        while self.handles:
            with anyio.move_on_after(_POLL_SECONDS):
                await self._nudged.wait()
            self._nudged.clear()
            stirring: dict[str, bool] = {}
            # A store that fails is reported to those who cancel, or once it works again.
            with suppress(WorkflowError):
                stirring = await writer.call(partial(Queue(writer.store).stirring, list(self.handles)))
            for handle in list(self.handles.values()):
                if handle.id in self._busy:
                    continue
                if handle.leaving and handle.cancel_reason is None:
                    del self.handles[handle.id]
                    handle.finish_as_left()
                elif stirring.get(handle.id) is False or handle.cancel_reason is not None:
                    self._spawn(handle, self._conclude(handle, writer))
                elif handle.id in stirring:
                    self._waking[handle.id] = self._spawn(handle, self._wake(handle, writer))

    def _spawn(self, handle: Run, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._busy[handle.id] = task = asyncio.create_task(work, context=handle.context.copy())
        task.add_done_callback(lambda _: (self._busy.pop(handle.id), self._waking.pop(handle.id, None)))
        return task

    async def _catch_up(self, handle: Run, writer: Writer) -> None:
        """Another engine may have had the run meanwhile. Our listeners hear what they have missed."""
        for stored in await writer.call(partial(writer.store.events, handle.id, handle.last_heard)):
            handle.last_heard = stored.id
            self._starter.listeners.emit(stored.event)

    async def _wake(self, handle: Run, writer: Writer) -> None:
        with suppress(WorkflowError):
            await self._catch_up(handle, writer)
        if live := await self._starter.take_up(handle.id, handle.parent, served=False):
            del self.handles[handle.id]
            handle.attach(live)
            live.announce_start()

    async def _conclude(self, handle: Run, writer: Writer) -> None:
        """It has ended elsewhere, or is to be cancelled."""
        store = writer.store
        try:
            if handle.cancel_reason is not None:
                await writer.call(partial(store.request_cancel, handle.id, handle.cancel_reason))
            await writer.call(partial(store.obey_if_unowned, handle.id))
            run = await writer.call(partial(store.get, handle.id))
            if run.summary is None:
                # Another engine has it, and will see the request.
                if self._starter.closed:
                    self.handles.pop(handle.id).finish_as_left()
                return
            result = await read_result(cast(RunStore, store), run)
            await self._catch_up(handle, writer)
        except CutOff as error:
            if handle.cancel_reason is None:
                return
            writer.owed.append(partial(store.request_cancel, handle.id, handle.cancel_reason))
            message, warning = cancelled_message(handle.cancel_reason), f"the cancel is not stored yet: {error}"
            result = RunResult(
                stop_reason="cancelled", error=message, error_code=ErrorCode.CANCELLED, warnings=(warning,)
            )
        except WorkflowError as error:
            logging.getLogger("flowcage").warning("%s", error, extra={"run_id": handle.id})
            result = RunResult(stop_reason="error", error=error.message, error_code=error.code)
        self.handles.pop(handle.id).finish(result)
