"""flowcage's end of the socket, in orders of events that the real dsh cannot be made to give."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest

from flowcage import Engine, Limits, RunStore, WorkflowError
from flowcage.dsh.run import serve_run
from flowcage.seam.spec import Launch, Plan
from flowcage.store.queue import Queue
from tests.support.engines import META, echo
from tests.support.memory_runner import MemorySandbox, script
from tests.support.served import Served
from tests.support.stores import begin

ONE = script(lambda js: js.all([js.agent("a")]))


class Plugin:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, **message):
        self.writer.write(json.dumps(message).encode() + b"\n")

    async def next(self, key):
        while key not in (message := json.loads(await self.reader.readuntil())):
            pass
        return message[key]


@asynccontextmanager
async def run(text, store=None, make_engine=None, **start):
    def make_plain(providers, origin):
        limits = Limits(dispose_grace_ms=100_000)
        return Engine(providers, sandbox=MemorySandbox(), limits=limits, store=store and RunStore(store, origin))

    ours, theirs = socket.socketpair()
    serving = asyncio.create_task(serve_run(theirs, make_engine or make_plain))
    plugin = Plugin(*await asyncio.open_connection(sock=ours))
    plugin.send(start={"script": text, "meta": META, **start}, origin={"session": "s1"})
    try:
        yield plugin
    finally:
        plugin.writer.close()
        await asyncio.wait_for(serving, 60)


async def test_a_subagents_ending_is_stored_and_the_result_waits_for_its_disposal(tmp_path):
    async with run(ONE, tmp_path) as plugin:
        assert (await plugin.next("open"))["prompt"] == "a"
        plugin.send(child=1, started="c1")
        plugin.send(child=1, ended={"text": "half \ud83d", "stopReason": "max-tokens"})
        await plugin.next("dispose")
        assert RunStore(tmp_path).page(1)[0].status == "running"
        plugin.send(child=1, disposed=True)
        assert await plugin.next("result") == {"value": [None], "stopReason": "completed", "agentsStarted": 1}
    [stored] = RunStore(tmp_path).page(1000)
    assert (stored.summary.failures[0].kind, stored.origin) == ("token_limit", {"dsh": {"session": "s1"}})


async def test_a_subagent_that_cannot_start_ends_the_script():
    async with run(ONE) as plugin:
        await plugin.next("open")
        plugin.send(child=1, fault="too deep")
        await plugin.next("dispose")
        plugin.send(child=1, disposed=True)
        error = (await plugin.next("result"))["error"]
    assert (error.startswith("AGENT_START"), "too deep" in error) == (True, True)


async def test_a_cancel_before_the_start_leaves_no_run(tmp_path):
    async with run(ONE, tmp_path) as plugin:
        plugin.send(cancel="never mind")
        result = await plugin.next("result")
    assert (result["stopReason"], "never mind" in result["error"]) == ("cancelled", True)
    assert RunStore(tmp_path).page(1000) == []


async def test_dsh_may_die_in_the_middle_of_a_line_while_a_subagent_starts(tmp_path):
    async with run(ONE, tmp_path) as plugin:
        await plugin.next("open")
        plugin.writer.write(b'{"child": 1, "sta')
    [stored] = RunStore(tmp_path).page(1000)
    assert "DeepSeek Harness has gone" in stored.summary.error
    async with Engine({"other": echo}, sandbox=MemorySandbox(), store=tmp_path) as engine:
        with pytest.raises(WorkflowError, match="began with the provider 'dsh'"):
            await engine.resume(stored.id)


async def test_no_worker_takes_a_run_whose_dsh_has_died_and_a_resume_must_name_its_provider(tmp_path):
    async with Served(tmp_path, works=False) as served:
        plan = Plan("return await agent('a')", meta=META, subagent_provider="dsh")
        lease = begin(RunStore(served.engine.store.path, launch=Launch("dsh")), plan=plan)
        lease.release()
        assert not Queue(served.engine.store).requeue_orphans()
        assert (await served.runs.get(lease.run_id)).status == "interrupted"
        refused = await served.api.post(f"/runs/{lease.run_id}/resume")
        assert (refused.is_success, "'dsh'" in refused.text) == (False, True)
        name = next(iter(served.engine.providers))
        assert (await (await served.engine.resume(lease.run_id, subagent_provider=name)).result()).value == "a"


async def test_what_stops_a_start_is_a_result():
    def misconfigured(*_):
        raise WorkflowError("CONFIG_INVALID", "mend it")

    for options, code in [
        ({"make_engine": misconfigured}, "CONFIG_INVALID"),
        ({"meta": {"name": ""}}, "META_INVALID"),
        ({"maxTotalAgents": 10**6}, "INVALID_ARGUMENT"),
    ]:
        async with run(ONE, **options) as plugin:
            assert (await plugin.next("result"))["error"].startswith(code)
