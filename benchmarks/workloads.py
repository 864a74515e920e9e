"""The flowcage side of each measurement. Times are in milliseconds, and every result is checked."""

import asyncio
import json
import os
import select
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import docker

from flowcage import AgentReply, AgentRequest, DockerSandbox, Engine, Event, Limits, ModelProvider, Run, RunResult
from flowcage.sandbox.ownership import PID_LABEL
from flowcage.schemas.replies import violations
from flowcage.testing.model_server import ModelServer

MIB = 1 << 20
META = {"name": "benchmark", "description": "benchmark"}
LIMITS = Limits(max_total_agents=100_000, max_items_per_call=100_000, max_concurrent_runs=256)
RETURN_ONE = "return 1"
IN_A_ROW = "let n = 0; for (; n < 1000; n++) await agent('call ' + n); return n"
SPIN = "await agent('go'); for (;;) {}"
SWALLOW = "for (;;) try { await agent('x') } catch {}"
FINDING = {
    "type": "object",
    "required": ["id", "place", "severity", "detail"],
    "additionalProperties": False,
    "properties": {
        "id": {"type": "string", "pattern": "^[A-Z]+-[0-9]{4}$"},
        "place": {"type": "string", "pattern": r"^[\w./-]+:\d+$"},
        "severity": {"enum": ["low", "medium", "high"]},
        "detail": {"type": "string", "pattern": r"^\S.*\.$"},
    },
}
_REST_SECONDS = 0.1


def fan_out(calls: int) -> str:
    return f"return (await parallel(Array.from({{ length: {calls} }}, (_, n) => () => agent('call ' + n)))).length"


def large_reply(size: int) -> str:
    return f"return (await agent('bytes {size}')).length"


async def instant(request: AgentRequest) -> AgentReply:
    kind, _, number = request.prompt.partition(" ")
    return AgentReply(text="x" * int(number) if kind == "bytes" else "echo:" + request.prompt)


async def at_rest(engine: Engine, warm: int) -> None:
    """Wait until the pool is full and the last container is gone, so that no sample pays for the one before."""
    assert engine._pool is not None
    while (engine._pool.ready, len(engine._pool._members)) != (warm, warm):
        await asyncio.sleep(0.02)
    await asyncio.sleep(_REST_SECONDS)


async def _measure(
    engine: Engine, start: Callable[[], Awaitable[Run]], clock: Callable[[], float], *, warm: int
) -> tuple[float, RunResult]:
    await at_rest(engine, warm)
    started = clock()
    async with await start() as run:
        result = await run.result()
        elapsed = (clock() - started) * 1000
    await at_rest(engine, warm)
    return elapsed, result


async def time_run(engine: Engine, script: str, expected: Any, *, warm: int) -> float:
    elapsed, result = await _measure(engine, partial(engine.start, script, meta=META), time.perf_counter, warm=warm)
    assert result.value == expected, result
    return elapsed


async def time_with_listener(engine: Engine, script: str, expected: Any) -> float:
    unsubscribe = engine.subscribe(lambda _: None)
    try:
        return await time_run(engine, script, expected, warm=1)
    finally:
        unsubscribe()


async def time_replay(engine: Engine, calls: int) -> float:
    """Of the engine's latest run."""
    [latest] = await engine.runs().list(limit=1)
    elapsed, result = await _measure(engine, partial(engine.resume, latest.id), time.perf_counter, warm=1)
    assert result.value == result.agents_reused == calls, result
    return elapsed


async def cpu_of_resumes(engine: Engine, calls: int) -> tuple[float, float, float]:
    """The CPU time of all this process's threads: for a fan-out, its resume, and a resume with every other call new."""
    script = fan_out(calls).replace("'call ' + n", "(n % 2 ? args : 'call ') + n")
    start = partial(engine.start, script, meta=META, args="call ")
    first, _ = await _measure(engine, start, time.process_time, warm=1)
    [run] = await engine.runs().list(limit=1)
    same, whole = await _measure(engine, partial(engine.resume, run.id), time.process_time, warm=1)
    edited, half = await _measure(engine, partial(engine.resume, run.id, args="new "), time.process_time, warm=1)
    assert (whole.agents_reused, half.agents_reused, half.value) == (calls, calls // 2, calls), (whole, half)
    return first, same, edited


async def time_validation() -> float:
    finding = {
        "id": "BUG-0001",
        "place": "src/app/main.py:120",
        "severity": "low",
        "detail": "It is so. " * 42 + "End.",
    }
    reply = {"findings": [finding] * 60}
    assert len(json.dumps(reply)) > 30_000
    schema = {"type": "object", "properties": {"findings": {"type": "array", "items": FINDING}}}
    started = time.perf_counter()
    assert await violations(schema, reply) == []
    return (time.perf_counter() - started) * 1000


async def count_connections(children: int) -> int:
    """To a model server on loopback, which streams its replies and has a thread for each connection."""
    threads: set[threading.Thread] = set()

    def answer(_: object) -> str:
        threads.add(threading.current_thread())
        return "Hi"

    with ModelServer(answer) as server:
        model = ModelProvider("openai-chat:instant", base_url=server.url, api_key="none")
        async with Engine({"model": model}, limits=LIMITS, sandbox=DockerSandbox(warm=0)) as engine:
            result = await engine.run(fan_out(children), meta=META)
    assert (len(server.requests), result.failures) == (children, ()), result
    return len(threads)


def _own_containers(api: docker.APIClient) -> list[str]:
    return [entry["Id"] for entry in api.containers(filters={"label": f"{PID_LABEL}={os.getpid()}"})]


async def _start_until_first_reply(engine: Engine, script: str) -> Run:
    replied = asyncio.Event()

    def listen(event: Event) -> None:
        if event.type == "workflow/agent-end":
            replied.set()

    unsubscribe = engine.subscribe(listen)
    run = await engine.start(script, meta=META)
    await replied.wait()
    unsubscribe()
    return run


async def time_cancel(script: str) -> tuple[float, float]:
    """From `cancel()` until the result is there, and until the container's process has ended."""
    async with Engine({"instant": instant}, limits=LIMITS, sandbox=DockerSandbox(warm=0)) as engine:
        run = await _start_until_first_reply(engine, script)
        with docker.from_env().api as api:
            (container,) = _own_containers(api)
            process = os.pidfd_open(api.inspect_container(container)["State"]["Pid"])
        await asyncio.sleep(0.1)
        started = time.perf_counter()
        run.cancel()
        assert (await run.result()).stop_reason == "cancelled"
        settled = time.perf_counter()
        await asyncio.to_thread(select.select, [process], [], [])
        stopped = time.perf_counter()
        os.close(process)
    return (settled - started) * 1000, (stopped - started) * 1000


def _own_status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def _working_set(memory: dict[str, Any]) -> int:
    """What `docker stats` shows: the charge, less file pages that the kernel would drop first."""
    return int(memory["usage"] - memory["stats"]["inactive_file"])


async def measure_crowd(size: int) -> dict[str, float]:
    """Hold `size` runs in the middle of an `agent()` call, then let them all finish."""
    waiting, release = asyncio.Semaphore(0), asyncio.Event()

    async def held(request: AgentRequest) -> AgentReply:
        waiting.release()
        await release.wait()
        return await instant(request)

    few = size // 10
    async with Engine({"held": held}, limits=LIMITS, sandbox=DockerSandbox(warm=few)) as engine:
        runs: list[asyncio.Task[Any]] = []

        async def grow_to(count: int) -> tuple[int, int]:
            for _ in range(added := count - len(runs)):
                runs.append(asyncio.create_task(engine.run("return await agent('hold')", meta=META)))
            for _ in range(added):
                await waiting.acquire()
            return _own_status("Threads"), _own_status("VmRSS")

        await at_rest(engine, few)
        with docker.from_env().api as api:
            # The pool's members are the ones to weigh: they have rehearsed, which takes memory.
            pooled = _own_containers(api)
            (threads_few, kib_few), (threads_all, kib_all) = await grow_to(few), await grow_to(size)
            samples: list[Any] = [api.stats(name, stream=False, one_shot=True) for name in pooled]
        release.set()
        results = await asyncio.gather(*runs)
    return {
        "finished": sum(result.value == "echo:hold" for result in results),
        "threads_few": threads_few,
        "threads_all": threads_all,
        "host_mib": (kib_all - kib_few) / 1024 / (size - few),
        "container_mib": max(_working_set(sample["memory_stats"]) for sample in samples) / MIB,
        "with_cache_mib": max(sample["memory_stats"]["usage"] for sample in samples) / MIB,
    }
