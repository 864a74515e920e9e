"""Measure flowcage and its baselines in turn, and print the table of docs/performance.md.

python benchmarks/compare.py [--rounds N]      (needs Linux, a local Docker daemon, and `node` and `docker` on PATH)
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import workloads as work
from baselines import WorkerEngine, time_bare_cli_imports, time_command, time_docker_run, worker_engine

from flowcage import DockerSandbox, Engine, ProcessSandbox
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.docker import build_image

Timing = Callable[[], Awaitable[float]]
CROWD = 200


def print_row(name: str, ours: str, baseline: str, figure: str, target: str, *, met: bool) -> None:
    print(f"| {name} | {ours} | {baseline} | {figure} | {target} | {'yes' if met else '**no**'} |", flush=True)


def with_spread(samples: list[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(samples, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


async def compare(name: str, ours: Timing, baseline: Timing, unit: str, target: float, rounds: int) -> None:
    """Each ratio is of two neighbouring samples, so that the machine's drift cancels. The first pair is dropped."""
    pairs = [(await ours(), await baseline()) for _ in range(rounds + 1)][1:]
    ratios = [mine / theirs for mine, theirs in pairs]
    mine, theirs = (f"{statistics.median(side):.1f} ms" for side in zip(*pairs, strict=True))
    met = statistics.median(ratios) <= target
    print_row(name, mine, theirs, f"{with_spread(ratios, 2)} {unit}", f"{target:g} {unit}", met=met)


def engine_on(sandbox: Sandbox, store: Path | None = None) -> Engine:
    return Engine({"instant": work.instant}, limits=work.LIMITS, sandbox=sandbox, store=store)


async def against_worker(worker: WorkerEngine, folder: Path, rounds: int) -> None:
    fan_out = work.fan_out(1000)
    for name, engine, script, value, target in (
        ("`return 1`, warm", engine_on(DockerSandbox(warm=1)), work.RETURN_ONE, 1, 0.2),
        ("1,000 calls through `parallel`", engine_on(DockerSandbox(warm=1)), fan_out, 1000, 1.25),
        ("The same, with the journal", engine_on(DockerSandbox(warm=1), folder), fan_out, 1000, 2),
        ("1,000 calls in a row", engine_on(DockerSandbox(warm=1)), work.IN_A_ROW, 1000, 2.5),
        ("The same, process sandbox", engine_on(ProcessSandbox(warm=1)), work.IN_A_ROW, 1000, 1.5),
    ):
        async with engine:
            ours = partial(work.time_run, engine, script, value, warm=1)
            await compare(name, ours, partial(worker.time, script, value), "W", target, rounds)


async def against_docker(image: str, rounds: int) -> None:
    async with engine_on(DockerSandbox(warm=0)) as engine:
        ours = partial(work.time_run, engine, work.RETURN_ONE, 1, warm=0)
        await compare("`return 1`, cold", ours, partial(time_docker_run, image), "D", 0.8, rounds)


async def against_itself(rounds: int) -> None:
    async with engine_on(DockerSandbox(warm=1)) as engine:
        for name, script, small in (
            ("10,000 calls against 1,000", work.fan_out, 1000),
            ("A 10 MiB reply against 1 MiB", work.large_reply, work.MIB),
        ):
            more, fewer = (partial(work.time_run, engine, script(size), size, warm=1) for size in (10 * small, small))
            await compare(name, more, fewer, "times", 11, rounds)


async def cancels(rounds: int) -> None:
    for name, script in (("a spinning script", work.SPIN), ("a script that swallows errors", work.SWALLOW)):
        samples = [await work.time_cancel(script) for _ in range(rounds)]
        for until, times in zip(("settled", "its process gone"), zip(*samples, strict=True), strict=True):
            figure = f"{with_spread(list(times), 1)} ms"
            print_row(f"Cancel {name}, to {until}", "", "", figure, "100 ms", met=statistics.median(times) <= 100)


async def crowd() -> None:
    seen = await work.measure_crowd(CROWD)
    for name, mib, target in (
        ("of a live container, as `docker stats` shows it", "container_mib", 20),
        ("charged to it, with its file cache", "with_cache_mib", 20),
        ("on the host, per run", "host_mib", 1),
    ):
        print_row(f"Memory {name}", "", "", f"{seen[mib]:.2f} MiB", f"{target} MiB", met=seen[mib] <= target)
    figure = (
        f"{seen['finished']} finished; {seen['threads_few']} threads at {CROWD // 10}, {seen['threads_all']} at {CROWD}"
    )
    met = seen["finished"] == CROWD and seen["threads_all"] <= seen["threads_few"]
    print_row(f"{CROWD} live runs in one engine", "", "", figure, "all finish, no more threads", met=met)


async def main(rounds: int) -> None:
    image = build_image()
    print("| Work | flowcage | Baseline | Median (quartiles) | Target, at most | Met |\n|---|---|---|---|---|---|")
    async with worker_engine() as worker:
        with tempfile.TemporaryDirectory() as folder:
            await against_worker(worker, Path(folder), rounds)
    await against_docker(image, rounds)
    await against_itself(rounds)
    await cancels(rounds)
    await crowd()
    show_help = partial(time_command, str(Path(sys.executable).with_name("flowcage")), "--help")
    await compare("`flowcage --help`", show_help, time_bare_cli_imports, "times", 1.5, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure flowcage against its baselines.")
    parser.add_argument("--rounds", type=int, default=15)
    asyncio.run(main(parser.parse_args().rounds))
