# /// script
# # An environment of its own, since the harness pins an older pydantic-ai than flowcage takes.
# dependencies = ["dbos==3.9.0", "pydantic-ai-harness[dynamic-workflow]==0.81.0"]
# ///
"""What a Python user would pick instead: pydantic's dynamic workflow, which runs in Monty; Monty alone; and DBOS.

DBOS uses the database whose URL is the argument, or else SQLite. For each line of stdin, `[rival, shape, calls]`,
this prints the milliseconds from start to result, and the value.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from dbos import DBOS
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai_harness import DynamicWorkflow
from pydantic_ai_harness.dynamic_workflow import _toolset
from pydantic_monty import AsyncMonty

SLOTS = 16
MONTY_SCRIPTS = {
    "fan-out": "import asyncio\nlen(await asyncio.gather(*[echo(task=f'call {n}') for n in range(CALLS)]))",
    "in a row": "len([await echo(task=f'call {n}') for n in range(CALLS)])",
}


async def instant(prompt: str) -> str:
    return "echo:" + prompt


async def instant_run(task: str, **_: object) -> SimpleNamespace:
    return SimpleNamespace(output=await instant(task))


async def time_pydantic(shape: str, calls: int) -> tuple[float, Any]:
    """From the model's call of `run_workflow` until it has the result."""
    times: list[float] = []

    async def orchestrate(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
        times.append(time.perf_counter())
        if len(messages) == 1:
            code = MONTY_SCRIPTS[shape].replace("CALLS", str(calls))
            return ModelResponse([ToolCallPart("run_workflow", {"code": code})])
        returned = messages[-1].parts[0]
        assert isinstance(returned, ToolReturnPart), returned
        return ModelResponse([TextPart(json.dumps(returned.content))])

    # flowcage's children have no agent loop here, so these get none either.
    child: Any = Agent("test", name="echo")
    child.run = instant_run
    # Monty stops a script after 1,000 suspensions, which is under 1,000 calls, and the harness has no setting for it.
    _toolset._DEFAULT_RESOURCE_LIMITS["max_suspensions"] = 4 * calls
    workflow = DynamicWorkflow(agents=[child], max_agent_calls=calls)
    result = await Agent(FunctionModel(orchestrate), capabilities=[workflow]).run("go")
    return (times[1] - times[0]) * 1000, json.loads(result.output)


async def time_monty(pool: AsyncMonty, shape: str, calls: int) -> tuple[float, Any]:
    """The interpreter alone, in a process that is already running."""

    async def echo(task: str) -> str:
        return await instant(task)

    started = time.perf_counter()
    async with pool.checkout(limits={"max_suspensions": 4 * calls}) as session:
        code = MONTY_SCRIPTS[shape].replace("CALLS", str(calls))
        value = await session.feed_run(code, external_lookup={"echo": echo})
    return (time.perf_counter() - started) * 1000, value


async def steps(shape: str, calls: int) -> int:
    prompts = [f"call {number}" for number in range(calls)]
    if shape == "in a row":
        return len([await durable_step(prompt) for prompt in prompts])
    # In waves, since DBOS needs its steps to start in a fixed order.
    waves = [prompts[start : start + SLOTS] for start in range(0, calls, SLOTS)]
    return sum([len(await asyncio.gather(*map(durable_step, wave))) for wave in waves])


durable_step = DBOS.step()(instant)
durable_steps = DBOS.workflow()(steps)


async def time_dbos(shape: str, calls: int) -> tuple[float, Any]:
    started = time.perf_counter()
    value = await durable_steps(shape, calls)
    return (time.perf_counter() - started) * 1000, value


async def serve() -> None:
    async with AsyncMonty() as pool:
        rivals: dict[str, Callable[[str, int], Awaitable[tuple[float, Any]]]]
        rivals = {"pydantic": time_pydantic, "monty": partial(time_monty, pool), "dbos": time_dbos}
        while line := await asyncio.to_thread(sys.stdin.readline):
            rival, shape, calls = json.loads(line)
            milliseconds, value = await rivals[rival](shape, calls)
            print(json.dumps({"ms": milliseconds, "value": value}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        url = sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/dbos.db"
        DBOS(config={"name": "rival", "system_database_url": url, "log_level": "ERROR"})
        DBOS.launch()
        try:
            asyncio.run(serve())
        finally:
            DBOS.destroy()
