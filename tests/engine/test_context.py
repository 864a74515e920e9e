"""A run's work has the `contextvars` of whoever started it, with the pool on."""

import asyncio
import logging
from contextvars import ContextVar

import pytest

from flowcage import AgentReply, Engine, ProcessSandbox
from flowcage.testing import EventRecorder

tenant = ContextVar("tenant", default="nobody")
NAMES = ["north", "south", "east", "west", "inland"]
SCRIPT = """log(args)
await new Promise(done => setTimeout(done, 1))
return [await agent('[object Object]'), ...await parallel([1, 2, 3].map(n => () => agent('call ' + n)))]"""


async def who(request):
    seen = tenant.get()
    tenant.set("a sibling")
    return AgentReply(text=seen)


class Watched(ProcessSandbox):
    def __init__(self):
        super().__init__(warm=2)
        self.launched_for = set()

    async def launch(self, limits):
        self.launched_for.add(tenant.get())
        return await super().launch(limits)


async def as_tenant(name, work):
    async def scoped():
        tenant.set(name)
        return await work()

    return await asyncio.create_task(scoped())


def start(engine, name, script=SCRIPT):
    return engine.start(script, meta={"name": name, "description": name}, args=name, dialect="claude-code")


@pytest.mark.parametrize("stored", [False, True])
async def test_providers_listeners_and_log_records_see_the_starter(stored, tmp_path):
    sandbox, heard, logged = Watched(), set(), []

    def listen(event):
        heard.add((event.run.meta.name, tenant.get().replace("a sibling", event.run.meta.name)))

    async def listen_slowly(event):
        await asyncio.sleep(0.001)
        listen(event)

    def note(record):
        logged.append(tenant.get())

    async def handle(name):
        async with await as_tenant(name, lambda: start(engine, name)) as run:
            return (await run.result()).value

    tenant.set("the engine")
    logging.getLogger("flowcage").addFilter(note)
    try:
        async with Engine({"who": who}, sandbox=sandbox, store=tmp_path if stored else None) as engine:
            engine.subscribe(listen)
            engine.subscribe(listen_slowly)
            values = [await handle(name) for name in NAMES[:2]] + await asyncio.gather(*map(handle, NAMES[2:]))
    finally:
        logging.getLogger("flowcage").removeFilter(note)
    assert values == [[name] * 4 for name in NAMES]
    assert heard == {(name, name) for name in NAMES}
    assert sorted(logged) == sorted(NAMES)
    assert sandbox.launched_for == {"the engine"}


async def test_a_cancel_from_elsewhere_and_a_resume(tmp_path):
    events, heard = EventRecorder(), []

    async def hang_for_north(request):
        if tenant.get() == "north":
            await asyncio.Event().wait()
        return AgentReply(text=tenant.get())

    async with Engine({"p": hang_for_north}, sandbox=ProcessSandbox(warm=1), store=tmp_path) as engine:
        engine.subscribe(events)
        engine.subscribe(lambda event: heard.append(tenant.get()))
        run = await as_tenant("north", lambda: start(engine, "north", "return await agent('x')"))
        await events.wait_for("agent-start")
        await as_tenant("an operator", run.dispose)
        assert set(heard) == {"north"}
        async with await as_tenant("south", lambda: engine.resume(run.id)) as run:
            assert (await run.result()).value == "south"
    assert set(heard) == {"north", "south"}
