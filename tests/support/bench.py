"""An engine with a store, and ways to meddle with that store."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from flowcage import AgentReply, Engine, ProcessSandbox, Usage, WorkflowError
from flowcage.store.run_store import RunStore
from flowcage.testing import EventRecorder, ScriptedProvider

META = {"name": "test", "description": "A test"}


class Bench:
    """An engine with a store. Unless told otherwise, the nth reply of all is `PROMPT#n`, so no two are alike."""

    def __init__(self, folder, sandbox=None, scope=None, clock=None, store=None, provider=None, **settings):
        self.store = store or RunStore(folder / "state" / "runs.db", scope=scope, clock=clock)
        self.model = ScriptedProvider()
        self.heard = EventRecorder()
        self.engine = Engine(
            {"model": provider or self.model},
            sandbox=sandbox or ProcessSandbox(warm=0),
            store=self.store,
            project=folder,
            **settings,
        )
        self.engine.subscribe(self.heard)
        self.id = None
        self._replies = 0

    async def __aenter__(self):
        await self.engine.__aenter__()
        return self

    async def __aexit__(self, *exc_info):
        await self.engine.__aexit__(*exc_info)

    @property
    def asked(self):
        """The prompts that reached the model in the latest attempt."""
        return [request.prompt for request in self.model.requests]

    def reply(self, request):
        self._replies += 1
        usage = Usage(input_tokens=1, output_tokens=10)
        return AgentReply(text=f"{request.prompt}#{self._replies}", structured={"n": self._replies}, usage=usage)

    def after(self, type, **fields):
        """A reply that waits for an event of the same attempt."""

        async def reply(request):
            await self.attempt.wait_for(type, **fields)
            return self.reply(request)

        return reply

    async def start(self, script, replies=None, **options):
        self._prepare(replies)
        run = await self.engine.start(script, **{"meta": META, "dialect": "claude-code", **options})
        self.id = run.id
        return run

    async def restart(self, replies=None, **options):
        self._prepare(replies)
        return await self.engine.resume(self.id, **options)

    async def run(self, script, replies=None, **options):
        async with await self.start(script, replies, **options) as run:
            await run.result()
        return await run.result()

    async def resume(self, replies=None, **options):
        async with await self.restart(replies, **options) as run:
            await run.result()
        return await run.result()

    def _prepare(self, replies):
        self.model.replies = {**(replies or {}), "": self.reply}
        self.model.requests.clear()
        self.attempt = EventRecorder()
        self.engine.subscribe(self.attempt)


@contextmanager
def refused(code, match):
    with pytest.raises(WorkflowError, match=match) as caught:
        yield
    assert caught.value.code == code


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def meddle(store, statement, *values):
    """As `sql`, on any backend."""
    return store.database.write(lambda connection: list(connection.execute(statement, values)))


@contextmanager
def locked(path):
    """Hold the store's write lock, as another program might."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield
