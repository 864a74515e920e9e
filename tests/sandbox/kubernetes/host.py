"""A host to be killed: `host.py SETTINGS_JSON SCRIPT`. It prints doctor's findings, then each prompt that it gets."""

import asyncio
import json
import sys

from flowcage import AgentReply, Engine, Limits
from flowcage.sandbox.kubernetes import KubernetesSandbox, checks


async def announce(request):
    print(request.prompt, flush=True)
    if request.prompt == "wait":
        await asyncio.Event().wait()
    return AgentReply(text="")


async def main(settings, script):
    sandbox = KubernetesSandbox(**json.loads(settings), warm=0)
    print(json.dumps({finding.name: finding.ok for finding in await checks(sandbox)}), flush=True)
    async with Engine({"announce": announce}, limits=Limits(cpu_seconds=5), sandbox=sandbox) as engine:
        print(await engine.run(script, meta={"name": "host", "description": "Waits to be killed"}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
