"""Makes the fixture of the current format, once: `python -m tests.store.make_fixture`. Never remake an old one."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from flowcage import AgentFailed, AgentReply, BubblewrapWorkspace, Engine, ModelProvider, ProcessSandbox, Scope
from flowcage.store.schema import VERSION
from flowcage.testing.model_server import Call, ModelServer
from tests.support.bench import Bench, sql
from tests.support.billing import PRICES
from tests.support.engines import until
from tests.support.repositories import make_repository

FIXTURES = Path(__file__).with_name("fixtures")
INNER = "return await agent(`inner ${args} ${Math.random()}`)"
# Everything that decides whether a stored reply is found again.
SCRIPT = """export const meta = {name: 'fixture', description: 'Every kind of record', phases: [{title: 'Ask'}]}
phase('Ask')
const chance = await agent(`chance ${Math.random()} ${Math.random()} ${Date.now()} ${new Date().toISOString()}`)
const order = []
await parallel(['late', 'early'].map(name => async () => { await agent(name); log(name); order.push(name) }))
await new Promise(done => setTimeout(done, 5))
const later = await agent(`order ${order} ${Math.random()} ${Date.now()}`)
const votes = await parallel([() => agent('vote'), () => agent('vote'), () => { throw new Error('dropped') }])
const options = {provider: 'p', model: 'm', effort: 'low', agentType: 't', isolation: 'worktree'}
const shaped = await agent('shaped é😀\\0', {...options, label: 'Shaped', schema: {type: 'object', title: 'é'}})
return [chance, later, votes, shaped, await workflow('inner', args.n), await agent('flaky'), await agent('broken')]
"""
# It is left while its child waits for an approval, after one tool call.
SERVED = """export const meta = {name: 'served', description: 'What a service stores'}
setTimeout(() => {}, 60_000)
const order = await ask('Which order?', {schema: {type: 'object', properties: {id: {type: 'integer'}}}})
await sh(`echo ${order.id} ${crypto.randomUUID()} >> a.txt`)
const said = await workflow('inner', order.id)
return [said, await agent('Refund it'), (await sh('cut -c1-3 a.txt')).stdout]
"""


def save_inner(project):
    (project / ".flowcage" / "workflows").mkdir(parents=True)
    (project / ".flowcage" / "workflows" / "inner.js").write_text(INNER)


async def resumed_run(folder):
    save_inner(folder)
    async with Bench(folder, scope="fixture") as bench:
        broken = {"broken": AgentFailed("it would not", kind="refusal", raw_text="No.")}
        replies = {"order": bench.reply, "late": bench.after("log"), "flaky": AgentFailed(), **broken}
        await bench.run(SCRIPT, replies, meta=None, filename="fixture.js", args={"n": 7}, budget=1000)
        result = await bench.resume({"flaky": AgentReply(text="\ud800", usage={"output_tokens": 1}), **broken})
    return bench.store, result.value


@asynccontextmanager
async def service(store, folder):
    """Gives the tenant's runs, the model server, and the tools that were called."""
    called = []

    def look_up() -> str:
        called.append("look_up")
        return "found"

    def refund(amount: int) -> str:
        called.append("refund")
        return f"refunded {amount}"

    def reply(request):
        if "Refund" not in request.prompt:
            return "said"
        return [Call("look_up", {}), Call("refund", {"amount": 5}), "done"][len(request.tool_results)]

    with ModelServer(reply) as server:
        model = ModelProvider("m", base_url=server.url, tools=[look_up, refund], approve=["refund"], prices=PRICES)

        async def scope(name):
            return Scope(providers={"m": model}, workspace=BubblewrapWorkspace(folder), project=folder, max_cost=50)

        async with Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=store, scopes=scope) as engine:
            yield engine, server, called


async def served_run(store, folder):
    save_inner(make_repository(folder, {"a.txt": "one\n"}))
    async with service(store, folder) as (engine, _, _), engine.work():
        runs = engine.runs("acme")
        run = await runs.submit(SERVED, key="order-17", max_cost=10)
        async for event in runs.events(run.id, follow=True):
            if event.type == "workflow/question" and event.question.tool:
                break
            if event.type == "workflow/question":
                await runs.answer(run.id, event.question.id, {"id": 17})
        await until(lambda: engine.store.get(run.id).status == "suspended")


def main():
    target = FIXTURES / f"v{VERSION}.db"
    if target.exists():
        sys.exit(f"{target.name} exists, and releases must go on opening it as it is")
    with tempfile.TemporaryDirectory() as folder:
        store, value = asyncio.run(resumed_run(Path(folder)))
        asyncio.run(served_run(store.path, Path(folder, "shop")))
        killed = json.dumps({"seed": 1, "kill_at": 240, "fresh": True})
        subprocess.run([sys.executable, Path(__file__).with_name("host.py"), store.path, killed], capture_output=True)
        sql(store.path, "PRAGMA wal_checkpoint(TRUNCATE)")
        FIXTURES.mkdir(exist_ok=True)
        shutil.copyfile(store.path, target)
    target.with_suffix(".json").write_text(json.dumps(value) + "\n")


if __name__ == "__main__":
    main()
