"""What the app has, and what one request may see and take of it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated
from weakref import WeakValueDictionary

from fastapi import Depends, HTTPException, Request

from flowcage.engine.engine import Engine
from flowcage.report.contents import Contents
from flowcage.runs.client import RunPage, Runs
from flowcage.seam.spending import Usage
from flowcage.seam.stored import StoredRun
from flowcage.seam.turns import Turn
from flowcage.server import redaction
from flowcage.server.guard import SCOPE_KEY
from flowcage.server.views import Views

# A worker in this process draws on the same 40 threads, and must always find one.
_TURNS = 8
MOST_STREAMS_OF_A_SCOPE = 32
_MOST_STREAMS = 256


@dataclass
class Service:
    runs: Runs
    engine: Engine | None
    max_cost: float | None
    may_submit: bool
    redacts: bool
    closing: bool = False
    """Set it, and the streams end."""
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_TURNS))
    streams: Counter[str | None] = field(default_factory=Counter)
    answering: WeakValueDictionary[str | None, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def __post_init__(self) -> None:
        self.views = Views(redacts=self.redacts)


class RequestContext:
    """A request that has passed the guard. All that it reads comes through its own `runs`."""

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


async def _context(request: Request) -> RequestContext:
    return RequestContext(request)


Context = Annotated[RequestContext, Depends(_context)]


async def _take_a_turn(context: Context) -> AsyncIterator[None]:
    async with context.service.turns:
        yield


async def _answer_in_turn(context: Context) -> AsyncIterator[None]:
    """The check against a schema may take long, so an answer keeps only its own scope's waiting."""
    async with context.service.answering.setdefault(context.scope, asyncio.Lock()):
        yield


async def _hold_a_stream(context: Context) -> AsyncIterator[None]:
    streams = context.service.streams
    if streams[context.scope] >= MOST_STREAMS_OF_A_SCOPE or streams.total() >= _MOST_STREAMS:
        raise HTTPException(429, "too many streams and waits are open; close one", {"retry-after": "1"})
    streams += Counter([context.scope])
    try:
        yield
    finally:
        streams -= Counter([context.scope])


# A turn ends before the reply is sent, so that a client which reads slowly holds none.
BRIEF = Depends(_take_a_turn, scope="function")
ANSWERING = Depends(_answer_in_turn, scope="function")
LASTING = Depends(_hold_a_stream)
