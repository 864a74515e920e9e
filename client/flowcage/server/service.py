"""The app's shared state, each request's view of it, and the limits on concurrent requests."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import Depends, HTTPException, Request

from flowcage.engine.engine import Engine
from flowcage.report.contents import Contents
from flowcage.runs.client import RunPage, Runs
from flowcage.seam.errors import WorkflowError
from flowcage.seam.spending import Usage
from flowcage.seam.stored import StoredRun
from flowcage.seam.turns import Turn
from flowcage.server import redaction
from flowcage.server.feeds import Feed
from flowcage.server.guard import SCOPE_KEY, Bounds
from flowcage.server.views import Views

# A worker in this process uses the same pool of 40 threads, and must always find a free one.
_CONCURRENT_REQUESTS = 8


@dataclass
class Service:
    """The state that all requests share. With `redacts`, replies hide host details."""

    runs: Runs
    engine: Engine | None
    max_cost: float | None
    may_submit: bool
    redacts: bool
    bounds: Bounds = field(default_factory=Bounds)
    closing: bool = False
    """Set when the server stops, which ends the streams."""
    request_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CONCURRENT_REQUESTS))
    streams: Counter[str | None] = field(default_factory=Counter)
    feeds: WeakValueDictionary[str, Feed] = field(default_factory=WeakValueDictionary)
    """By run, while it has an open stream."""
    answer_locks: WeakValueDictionary[str | None, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def __post_init__(self) -> None:
        self.views = Views(self.bounds, redacts=self.redacts)


class RequestContext:
    """A request that has passed the guard. It reads only through its own `runs`, which is confined to its scope."""

    def __init__(self, request: Request) -> None:
        self.service: Service = request.app.state.service
        self.scope: str | None = request.scope[SCOPE_KEY]
        engine = self.service.engine
        self.runs: Runs = engine.runs(self.scope) if engine else self.service.runs.within(self.scope)

    @property
    def may_resume(self) -> bool:
        return self.service.may_submit and self.service.engine is not None

    async def get(self, run_id: str) -> StoredRun:
        return self.shown(await self.runs.get(run_id))

    def shown(self, run: StoredRun) -> StoredRun:
        """Give the run as this request may see it."""
        if self.service.redacts and run.summary:
            return replace(run, summary=redaction.redact_summary(run.summary))
        return run

    async def costs(self, page: RunPage) -> list[tuple[StoredRun, Usage]]:
        """Pair each run of a page with what it has used."""
        return [(self.shown(run), await self.runs.total_usage(run)) for run in page]

    async def transcript(self, run_id: str, seq: int) -> tuple[Turn, ...]:
        turns = await self.runs.transcript(run_id, seq)
        return tuple(map(redaction.redact_turn, turns)) if self.service.redacts else turns

    @asynccontextmanager
    async def contents(self, run_id: str, *, in_steps: bool = False) -> AsyncIterator[Contents]:
        """Open the run's cached view, as `Views.open` does."""
        run = await self.get(run_id)
        async with self.service.views.open(self.runs, run, in_steps=in_steps) as contents:
            yield contents

    async def read_ahead(self, run_id: str) -> None:
        """Read the next step of a long run while the browser draws the last. Its next request reports any error."""
        with suppress(WorkflowError):
            async with self.service.request_slots, self.contents(run_id, in_steps=True):
                pass


async def _context(request: Request) -> RequestContext:
    return RequestContext(request)


Context = Annotated[RequestContext, Depends(_context)]


async def _hold_a_slot(context: Context) -> AsyncIterator[None]:
    async with context.service.request_slots:
        yield


async def _hold_the_answer_lock(context: Context) -> AsyncIterator[None]:
    """Take one answer at a time for each scope, so that a slow check against a schema delays no other scope."""
    async with context.service.answer_locks.setdefault(context.scope, asyncio.Lock()):
        yield


async def _hold_a_stream(context: Context) -> AsyncIterator[None]:
    streams, bounds = context.service.streams, context.service.bounds
    if streams[context.scope] >= bounds.streams_per_scope or streams.total() >= bounds.streams:
        raise HTTPException(429, "too many streams and waits are open; close one", {"retry-after": "1"})
    streams += Counter([context.scope])
    try:
        yield
    finally:
        streams -= Counter([context.scope])


# With `scope="function"` a slot is freed before the reply is sent, so a client that reads slowly holds none.
SHORT_REQUEST = Depends(_hold_a_slot, scope="function")
ANSWER_REQUEST = Depends(_hold_the_answer_lock, scope="function")
LONG_REQUEST = Depends(_hold_a_stream)
