"""Makes the fixture of the current format, once: `python -m tests.store.make_fixture`. Never remake an old one."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from flowcage import AgentFailed, AgentReply
from flowcage.store.database import VERSION
from tests.store.support import Bench, sql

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


def save_inner(project):
    (project / ".flowcage" / "workflows").mkdir(parents=True)
    (project / ".flowcage" / "workflows" / "inner.js").write_text(INNER)


async def resumed_run(folder):
    save_inner(folder)
    async with Bench(folder) as bench:
        bench.store.origin = {"scope": "fixture"}
        broken = {"broken": AgentFailed("it would not", kind="refusal", raw_text="No.")}
        replies = {"order": bench.reply, "late": bench.after("log"), "flaky": AgentFailed(), **broken}
        await bench.run(SCRIPT, replies, meta=None, filename="fixture.js", args={"n": 7}, budget=1000)
        result = await bench.resume({"flaky": AgentReply(text="\ud800", usage={"output_tokens": 1}), **broken})
    return bench.store, result.value


def main():
    target = FIXTURES / f"v{VERSION}.db"
    if target.exists():
        sys.exit(f"{target.name} exists, and releases must go on opening it as it is")
    with tempfile.TemporaryDirectory() as folder:
        store, value = asyncio.run(resumed_run(Path(folder)))
        killed = json.dumps({"seed": 1, "kill_at": 240, "fresh": True})
        subprocess.run([sys.executable, Path(__file__).with_name("host.py"), store.path, killed], capture_output=True)
        sql(store.path, "PRAGMA wal_checkpoint(TRUNCATE)")
        FIXTURES.mkdir(exist_ok=True)
        shutil.copyfile(store.path, target)
    target.with_suffix(".json").write_text(json.dumps(value) + "\n")


if __name__ == "__main__":
    main()
