"""A host with 16 children that use a tool: `python -m tests.support.paying_host URL FOLDER [STEP DELAY]`.

It kills itself `DELAY` seconds after the `STEP`th time that its tool has begun or ended.
"""

import asyncio
import os
import signal
import sys
from pathlib import Path

from flowcage import Engine, Limits, ModelProvider, ProcessSandbox, current_request
from flowcage.testing.model_server import Call
from tests.support.billing import PRICES

CHILDREN, STEPS, CEILING = 16, 3, 0.75
SCRIPT = f"return await pipeline([...Array({CHILDREN}).keys()], (n) => agent(`child ${{n}}`))"


def worker(request):
    """The model. It makes a call again whose outcome it has not seen."""
    done = request.tool_results.count("ok")
    return Call("work", {"name": f"{request.prompt} step {done}"}) if done < STEPS else f"{request.prompt} is done"


def engine_at(url, folder, on_step=lambda: None):
    async def work(name: str) -> str:
        with (folder / "work.log").open("a") as log:
            print(name, current_request().tool_call_key, sep="\t", file=log)
        on_step()
        await asyncio.sleep(0.005)
        on_step()
        return "ok"

    model = ModelProvider("m", base_url=url, tools=[work], prices=PRICES, max_tokens=1000)
    limits = Limits(max_concurrent_agents=CHILDREN)
    return Engine({"m": model}, sandbox=ProcessSandbox(warm=0), store=folder / "runs.db", limits=limits)


async def main(url, folder, step="0", delay="0"):
    steps = iter(range(1, 10**6))

    def on_step():
        if next(steps) == int(step):
            if float(delay) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            asyncio.get_running_loop().call_later(float(delay), os.kill, os.getpid(), signal.SIGKILL)

    async with engine_at(url, Path(folder), on_step) as engine:
        await engine.run(SCRIPT, filename="work.js", max_cost=CEILING)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
