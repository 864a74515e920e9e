"""Run a seeded mix of good, hostile and cancelled workflows on one journalled engine, and fail if anything leaks.

    python benchmarks/soak.py [--runs 1000] [--at-once 32] [--seed 1] [--sandbox docker|process]

Linux only: it reads the process's own figures from /proc.
"""

import argparse
import asyncio
import gc
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import docker

from flowcage import AgentFailed, AgentReply, AgentRequest, DockerSandbox, Engine, Event, Limits, ProcessSandbox
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.ownership import owner_labels
from flowcage.seam.errors import WorkflowError

LIMITS = Limits(memory_mb=64, cpu_seconds=2, max_total_agents=100, max_log_bytes=100_000)
MEMORY_SLACK_MIB = 16
SETTLE_SECONDS = 600
# anyio keeps an idle thread for 10 s, also after its loop has closed.
IDLE_THREAD_SECONDS = 15
SCHEMA = "{type: 'object', properties: {n: {type: 'integer'}}, required: ['n']}"


@dataclass(frozen=True)
class Kind:
    script: str
    ending: str
    weight: int


KINDS = {
    "text": Kind("return await parallel(Array(40).fill(() => agent('hello')))", "completed", 6),
    "schema": Kind(
        f"phase('p'); return await pipeline([1, 2], () => agent('n', {{schema: {SCHEMA}}}))", "completed", 4
    ),
    "long": Kind("return (await agent('😀'.repeat(300_000))).length", "completed", 2),
    "failed child": Kind("log('x'); return await agent('fail')", "completed", 2),
    "abandoned child": Kind("agent('hang'); return await agent('hello')", "completed", 2),
    "broken provider": Kind("await agent('raise')", "AGENT_RESULT", 1),
    "throws": Kind("throw new Error('oops')", "error", 1),
    "unparsable": Kind("return (", "SCRIPT_PARSE", 1),
    "memory": Kind("await 0; const kept = []; for (;;) kept.push(new Array(1e5).fill(0.5))", "MEMORY_LIMIT", 1),
    "spin": Kind("await agent('hello'); for (;;);", "CPU_LIMIT", 1),
    "calls": Kind("for (;;) await agent('hello')", "AGENT_CAP", 1),
    "logs": Kind("for (;;) log('x'.repeat(100))", "SIZE_LIMIT", 1),
    "parked": Kind("await agent('hang')", "CANCELLED", 2),
}


@dataclass(frozen=True)
class Job:
    kind: str
    cancel_after: float | None
    cancel_the_task: bool
    """Else the run's handle is cancelled. Cancelling the task may also hit the start."""


def plan_jobs(count: int, seed: int) -> list[Job]:
    chance = random.Random(seed)
    names = chance.choices(list(KINDS), [kind.weight for kind in KINDS.values()], k=count)
    return [
        Job(
            name,
            5 * chance.random() ** 3 if name == "parked" or chance.random() < 0.25 else None,
            chance.random() < 0.5,
        )
        for name in names
    ]


async def provider(request: AgentRequest) -> AgentReply:
    await asyncio.sleep(SETTLE_SECONDS if request.prompt == "hang" else 0.001)
    if request.prompt == "fail":
        raise AgentFailed("asked to")
    if request.prompt == "raise":
        raise RuntimeError("asked to")
    return AgentReply(text=request.prompt, structured={"n": request.seq})


async def perform(engine: Engine, job: Job) -> str:
    """How the job ended."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(job.cancel_after if job.cancel_the_task else None):
            async with await engine.start(KINDS[job.kind].script, filename=job.kind) as run:
                if job.cancel_after is not None and not job.cancel_the_task:
                    loop.call_later(job.cancel_after, run.cancel)
                result = await run.result()
    except TimeoutError:
        return "CANCELLED"
    except WorkflowError as error:
        return error.code.value
    return result.error_code.value if result.error_code else result.stop_reason


class Soak:
    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._unpaired: Counter[tuple[str, int]] = Counter()
        self.endings: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory_mib: list[float] = []

    async def run(self, sandbox: Sandbox, store: str, jobs: list[Job]) -> None:
        waiting = iter(jobs)

        async def work(engine: Engine) -> None:
            for job in waiting:
                self._judge(job, await asyncio.wait_for(perform(engine, job), SETTLE_SECONDS))

        async with Engine({"soak": provider}, limits=LIMITS, sandbox=sandbox, store=store) as engine:
            engine.subscribe(self._pair)
            await asyncio.gather(*(work(engine) for _ in range(self._at_once)))
        self.faults += [f"run {run_id} has an unpaired event (seq {seq})" for run_id, seq in self._unpaired]

    def _pair(self, event: Event) -> None:
        key = event.run.id, getattr(event, "seq", 0)
        self._unpaired[key] += event.type.endswith("start") - event.type.endswith("end")
        if event.type.endswith("end") and not self._unpaired[key]:
            del self._unpaired[key]

    def _judge(self, job: Job, ending: str) -> None:
        self.endings[ending] += 1
        if ending != KINDS[job.kind].ending and not (ending == "CANCELLED" and job.cancel_after is not None):
            self.faults.append(f"a '{job.kind}' run ended with {ending}, not {KINDS[job.kind].ending}")
        self.memory_mib.append(resident_mib())


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def boxes_left(sandbox: Sandbox) -> int:
    if isinstance(sandbox, ProcessSandbox):
        return sum(len(path.read_text().split()) for path in Path("/proc/self/task").glob("*/children"))
    with docker.from_env().api as api:
        labels = [f"{name}={value}" for name, value in owner_labels().items()]
        return len(api.containers(all=True, filters={"label": labels}))


def holdings(sandbox: Sandbox) -> dict[str, int]:
    gc.collect()
    return {
        "sandboxes": boxes_left(sandbox),
        "threads": threading.active_count(),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
    }


def soak_once(kind: type[Sandbox], jobs: list[Job], at_once: int) -> tuple[Soak, dict[str, int]]:
    """Soak on a loop of its own, and count what the process holds afterwards."""

    async def work() -> tuple[Soak, int]:
        soak = Soak(at_once)
        with tempfile.TemporaryDirectory() as store:
            await soak.run(kind(), store, jobs)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        return soak, len((await asyncio.wait(others, timeout=5))[1]) if others else 0

    soak, tasks = asyncio.run(work())
    gc.collect()
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.join(IDLE_THREAD_SECONDS)
    return soak, holdings(kind()) | {"tasks": tasks}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=32)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sandbox", choices=["docker", "process"], default="docker")
    options = parser.parse_args()
    if options.runs < 4 or options.at_once < 1:
        parser.error("--runs must be 4 or more, and --at-once 1 or more")
    # Abandoned children are part of the mix, and each would print a warning.
    logging.getLogger("flowcage").addFilter(lambda record: "is an await missing?" not in record.getMessage())
    kind = DockerSandbox if options.sandbox == "docker" else ProcessSandbox

    # One run first, so that what is set up once for the process does not count as a leak.
    _, before = soak_once(kind, [Job("schema", None, False)], 1)
    began = time.monotonic()
    soak, after = soak_once(kind, plan_jobs(options.runs, options.seed), options.at_once)
    allowed = before | {"sandboxes": 0, "tasks": 0}
    faults = soak.faults + [
        f"{after[name] - most} {name} leaked" for name, most in allowed.items() if after[name] > most
    ]
    # The first quarter warms the allocator up.
    quarter = options.runs // 4
    early, late = (
        statistics.median(soak.memory_mib[quarter : 2 * quarter]),
        statistics.median(soak.memory_mib[-quarter:]),
    )
    if late - early > MEMORY_SLACK_MIB:
        faults.append(f"memory grew by {late - early:.0f} MiB")

    print(f"{options.runs} runs, {options.at_once} at once, seed {options.seed}: {time.monotonic() - began:.0f} s")
    print("endings:", ", ".join(f"{ending} {count}" for ending, count in soak.endings.most_common()))
    for name in before:
        print(f"{name}: {before[name]} before, {after[name]} after")
    print(f"memory: {early:.0f} MiB in the second quarter, {late:.0f} MiB in the last")
    print("\n".join(f"FAULT: {fault}" for fault in faults) or "no fault and no leak")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
