"""A host for tests to kill or starve: `host.py STORE OPTIONS_JSON` starts the pipeline, or resumes it if it is stored.

It prints JSON lines: each prompt that reaches the model, and the result.
"""

import asyncio
import json
import os
import random
import signal
import sys
import zlib

from flowcage import AgentReply, Engine, ProcessSandbox

# 200 calls. The later prompts depend on the order of replies, the clock and random numbers; the value does not.
PIPELINE = """
let arrived = 0
return await pipeline(Array.from({length: 50}, (_, n) => n),
    n => agent(`read ${n} | ${Math.random()}`),
    text => agent(`check ${text} | ${++arrived} ${Date.now()}`),
    text => agent(`fix ${text} | ${Math.random()} ${++arrived}`),
    text => agent(`sum up ${text} | ${new Date().toISOString()}`))
"""


def say(**fields):
    print(json.dumps(fields), flush=True)


async def attempt(store, seed, kill_at=None, padding=0, fresh=False):
    chance, steps = random.Random(seed), 0

    def step():
        nonlocal steps
        steps += 1
        if steps == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    async def model(request):
        say(asked=request.prompt)
        await asyncio.sleep(chance.uniform(0, 0.01))
        # One step further, so that the kill may fall into the commit of this reply.
        asyncio.get_running_loop().call_later(chance.uniform(0, 0.001), step)
        digest = zlib.crc32(request.prompt.partition("|")[0].replace(" ", "").encode())
        return AgentReply(text=f"{digest}{' ' * padding}")

    async with Engine({"model": model}, sandbox=ProcessSandbox(warm=0), store=store) as engine:
        engine.subscribe(lambda event: event.type == "workflow/agent-queued" or step())
        stored = [] if fresh else engine.store.page(1)
        run = await (engine.resume(stored[0].id) if stored else engine.start(PIPELINE, filename="pipeline.js"))
        result = await run.result()
        say(result=result.model_dump(mode="json"), run=run.id)


if __name__ == "__main__":
    asyncio.run(attempt(sys.argv[1], **json.loads(sys.argv[2])))
