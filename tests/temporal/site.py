"""A store and a task queue of a test's own."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import anyio
import pytest
from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowFailureError

from flowcage import AgentReply, Engine, Limits, ProcessSandbox, Runs
from flowcage.temporal import as_worker, start_run
from flowcage.testing import ScriptedProvider
from tests.support.engines import META, echo, until


class Gate:
    """A child that answers once it is let through."""

    def __init__(self):
        self.reached, self.opened, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def __call__(self, request):
        self.reached.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.stopped.set()
            raise
        return AgentReply(text=request.prompt)


class Site:
    def __init__(self, client, store):
        self.client, self.store, self.queue = client, store, secrets.token_hex(4)
        self.runs = Runs(store)
        self.model = ScriptedProvider({"": echo})

    @property
    def asked(self):
        return [request.prompt for request in self.model.requests]

    def gate(self, prompt):
        gate = Gate()
        self.model.replies = {prompt: gate, **self.model.replies}
        return gate

    def engine(self, slots=8, sandbox=None, **settings):
        limits = Limits(suspend_after_ms=10, max_concurrent_runs=slots)
        sandbox = sandbox or ProcessSandbox(warm=0)
        return Engine({"m": self.model}, store=self.store, sandbox=sandbox, limits=limits, **settings)

    @asynccontextmanager
    async def worker(self, *, slots=8, scopes=None, sandbox=None, client=None, clock=None, **options):
        async with (
            self.engine(slots, sandbox, scopes=scopes, clock=clock) as engine,
            as_worker(client or self.client, engine, **{"task_queue": self.queue, **options}) as worker,
        ):
            yield worker

    async def submit(self, script, scope=None, **options):
        return await Runs(self.store, scope=scope).submit(script, meta=META, dialect="claude-code", **options)

    async def start(self, run, **options):
        return await start_run(self.client, run, task_queue=self.queue, **options)

    async def begin(self, script, scope=None, **options):
        run = await self.submit(script, scope)
        return run, await self.start(run, **options)

    async def value(self, run, handle):
        await handle.result()
        assert (await self.runs.get(run.id)).status == "completed"
        return (await self.runs.wait(run.id)).value

    async def when(self, run, status):
        await until(lambda: self.runs.store.get(run.id).status == status)
        return await self.runs.get(run.id)


async def eventually(condition):
    with anyio.fail_after(90):
        while not (found := await condition()):
            await anyio.sleep(0.1)
    return found


async def kinds(handle):
    return [
        EventType.Name(event.event_type).removeprefix("EVENT_TYPE_") async for event in handle.fetch_history_events()
    ]


async def activities(handle):
    return (await handle.describe()).raw_description.pending_activities


async def asleep(handle):
    """Waits until all that the workflow has is a timer."""

    async def has_only_a_timer():
        return (await kinds(handle))[-1] == "TIMER_STARTED"

    await eventually(has_only_a_timer)
    assert not await activities(handle)


async def retried_for(handle):
    async def last_failure():
        return next((one.last_failure for one in await activities(handle) if one.last_failure.message), None)

    return await eventually(last_failure)


async def failure(handle):
    with pytest.raises(WorkflowFailureError) as failed:
        await handle.result()
    return failed.value.cause
