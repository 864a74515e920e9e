"""The Kubernetes figures in docs/deploy.md: `python -m tests.sandbox.kubernetes.measure`, on the test cluster."""

import asyncio
import os
import statistics
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from flowcage import AgentReply, Engine
from flowcage.sandbox.docker import build_image
from tests.support.cluster.control import running_cluster
from tests.support.pods import META, echo

RUNS = 60
IDLE_SECONDS = 30


async def timed(engine, script):
    start = time.perf_counter()
    async with await engine.start(script, meta=META) as run:
        result = await run.result()
        assert result.stop_reason == "completed", result.error
        return time.perf_counter() - start


async def measure_one_at_a_time(cluster):
    in_a_row = "for (let i = 0; i < 1000; i++) await agent('x')"
    async with Engine({"echo": echo}, sandbox=cluster.sandbox()) as engine:
        cold = [await timed(engine, "return 1") for _ in range(9)]
    async with Engine({"echo": echo}, sandbox=cluster.sandbox(warm=1)) as engine:

        async def from_the_pool(script):
            await asyncio.sleep(4)
            return await timed(engine, script)

        warm = [await from_the_pool("return 1") for _ in range(5)]
        calls = [await from_the_pool(in_a_row) for _ in range(3)]
    for name, seconds in {"return 1, new pod": cold, "return 1, pool": warm, "1,000 calls in a row": calls}.items():
        print(f"{name}: median {statistics.median(seconds) * 1000:.0f} ms, most {max(seconds) * 1000:.0f} ms")


def usage(cluster):
    """Private memory in MiB and CPU seconds, by program, of this process and of the cluster's."""
    memory, cpu = Counter(), Counter()
    for name, process in [("host", Path("/proc/self")), *((None, process) for process in cluster.processes())]:
        with suppress(OSError):
            name = name or (process / "comm").read_text().strip()
            status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
            memory[name] += int(status.get("RssAnon", "0").split()[0]) / 1024
            ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
            cpu[name] += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return memory, cpu


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def report(title, after, before, scale):
    changes = {name: (after[name] - before[name]) * scale for name in after}
    shown = ", ".join(f"{name} {change:.2f}" for name, change in changes.items() if abs(change) >= 0.005)
    print(f"{title}: {sum(changes.values()):.2f} ({shown})")


async def measure_many_at_once(cluster):
    arrived, release = asyncio.Barrier(RUNS + 1), asyncio.Event()

    async def hold(request):
        await arrived.wait()
        await release.wait()
        return AgentReply(text="")

    async with Engine({"hold": hold}, sandbox=cluster.sandbox()) as engine:
        (memory_before, cpu_before), files_before, start = usage(cluster), open_files(), time.perf_counter()
        runs = asyncio.gather(*(timed(engine, "await agent('x')") for _ in range(RUNS)))
        await asyncio.wait_for(arrived.wait(), 300)
        print(f"{RUNS} runs at once: all waiting after {time.perf_counter() - start:.1f} s")
        report("CPU ms to start a run", usage(cluster)[1], cpu_before, 1000 / RUNS)
        await asyncio.sleep(10)
        cpu_settled = usage(cluster)[1]
        await asyncio.sleep(IDLE_SECONDS)
        memory, cpu = usage(cluster)
        report("millicores for a waiting run", cpu, cpu_settled, 1000 / RUNS / IDLE_SECONDS)
        report("MiB for a waiting run", memory, memory_before, 1 / RUNS)
        print(f"open files in the host for a waiting run: {(open_files() - files_before) / RUNS:.1f}")
        release.set()
        await runs


if __name__ == "__main__":
    with running_cluster(build_image()) as cluster:
        asyncio.run(measure_one_at_a_time(cluster))
        asyncio.run(measure_many_at_once(cluster))
