"""The first release, as a baseline. `baselines.first_release` runs this file with that release's source on the path.

For each line of stdin, a script, this prints the milliseconds from start to result in a warm container, and the value.
"""

import asyncio
import json
import sys
import time

from flowcage import AgentReply, AgentRequest, DockerSandbox, Engine


async def instant(request: AgentRequest) -> AgentReply:
    return AgentReply(text="echo:" + request.prompt)


async def serve() -> None:
    async with Engine({"instant": instant}, sandbox=DockerSandbox(warm=1)) as engine:

        async def at_rest() -> None:
            assert engine._pool is not None
            while (engine._pool.ready, len(engine._pool._members)) != (1, 1):
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.1)

        while line := await asyncio.to_thread(sys.stdin.readline):
            await at_rest()
            started = time.perf_counter()
            async with await engine.start(json.loads(line), meta={"name": "a", "description": "a"}) as run:
                value = (await run.result()).value
                milliseconds = (time.perf_counter() - started) * 1000
            await at_rest()
            print(json.dumps({"ms": milliseconds, "value": value}), flush=True)


if __name__ == "__main__":
    asyncio.run(serve())
