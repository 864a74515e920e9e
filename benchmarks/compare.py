"""Measure flowcage and its baselines in turn, and print the main table of docs/performance.md, with the targets.

python benchmarks/compare.py [--slow] [--rounds N] [--only GROUP ...]

It needs Linux, a local Docker daemon, and `node` and `docker` on PATH. uv fetches the packages of rivals.py.
"""

import argparse
import asyncio
import logging
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import baselines
import workloads as work

from flowcage import DockerSandbox, Engine, Limits, ProcessSandbox
from flowcage.sandbox.base import Sandbox
from flowcage.sandbox.docker import build_image

Timing = Callable[[], Awaitable[float]]
CALLS, CROWD = 1000, 200


@dataclass
class Bench:
    rounds: int
    slow: bool
    node: baselines.Peer
    rivals: baselines.Peer

    @property
    def few_rounds(self) -> int:
        """For work that takes seconds."""
        return max(2, self.rounds // 2)


def print_row(name: str, ours: str, baseline: str, figure: str, target: str = "", *, met: bool = True) -> None:
    verdict = "" if not target else "yes" if met else "**no**"
    print(f"| {name} | {ours} | {baseline} | {figure} | {target} | {verdict} |", flush=True)


def with_spread(samples: list[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_ratio(name: str, ours: list[float], theirs: list[float], unit: str, target: float | None = None) -> None:
    """Each ratio is of two samples from one round, so that the machine's drift cancels."""
    ratios = [mine / others for mine, others in zip(ours, theirs, strict=True)]
    times = (f"{statistics.median(side):,.1f} ms" for side in (ours, theirs))
    middle = statistics.median(ratios)
    figure = f"{with_spread(ratios, 3 if middle < 0.2 else 2)} {unit}"
    print_row(name, next(times), next(times), figure, f"{target:g}" if target else "", met=middle <= (target or 0))


async def take_turns(rounds: int, *timings: Timing) -> list[list[float]]:
    """The samples of each. A first round is dropped."""
    samples = [[await timing() for timing in timings] for _ in range(rounds + 1)][1:]
    return [list(column) for column in zip(*samples, strict=True)]


async def compare(name: str, ours: Timing, baseline: Timing, unit: str, target: float, rounds: int) -> None:
    mine, theirs = await take_turns(rounds, ours, baseline)
    print_ratio(name, mine, theirs, unit, target)


@asynccontextmanager
async def engine_on(sandbox: Sandbox, *, journal: bool = False, limits: Limits = work.LIMITS) -> AsyncIterator[Engine]:
    with tempfile.TemporaryDirectory() as folder:
        store = folder if journal else None
        async with Engine({"instant": work.instant}, limits=limits, sandbox=sandbox, store=store) as engine:
            yield engine


async def starts(bench: Bench) -> None:
    async with engine_on(DockerSandbox(warm=1)) as engine:
        ours = partial(work.time_run, engine, work.RETURN_ONE, 1, warm=1)
        await compare("`return 1`, warm", ours, partial(bench.node.time, work.RETURN_ONE, 1), "W", 0.2, bench.rounds)
    async with engine_on(DockerSandbox(warm=0)) as engine:
        ours = partial(work.time_run, engine, work.RETURN_ONE, 1, warm=0)
        docker_run = partial(baselines.time_docker_run, build_image())
        await compare("`return 1`, cold", ours, docker_run, "D", 0.8, bench.rounds)
    show_help = partial(baselines.time_command, str(Path(sys.executable).with_name("flowcage")), "--help")
    await compare("`flowcage --help`", show_help, baselines.time_bare_cli_imports, "I", 1.5, bench.rounds)


async def fan_out(bench: Bench) -> None:
    script = work.fan_out(CALLS)
    async with engine_on(DockerSandbox(warm=1)) as bare, engine_on(DockerSandbox(warm=1), journal=True) as stored:
        plain, node, journalled, pydantic, monty, heard = await take_turns(
            bench.rounds,
            partial(work.time_run, bare, script, CALLS, warm=1),
            partial(bench.node.time, script, CALLS),
            partial(work.time_run, stored, script, CALLS, warm=1),
            partial(bench.rivals.time, ["pydantic", "fan-out", CALLS], CALLS),
            partial(bench.rivals.time, ["monty", "fan-out", CALLS], CALLS),
            partial(work.time_with_listener, stored, script, CALLS),
        )
    print_ratio("A fan-out of 1,000", plain, node, "W", 1.25)
    print_ratio("A fan-out with the journal, against W", journalled, node, "W", 2)
    print_ratio("A fan-out with the journal, against none", journalled, plain, "times", 1.4)
    print_ratio("A fan-out with the journal and a listener, against neither", heard, plain, "times")
    print_ratio("A fan-out with the journal, against pydantic's workflow", journalled, pydantic, "P", 0.3)
    print_ratio("A fan-out with the journal, against Monty", journalled, monty, "Monty", 0.8)


async def in_a_row(bench: Bench) -> None:
    async with (
        engine_on(DockerSandbox(warm=1)) as docker,
        engine_on(DockerSandbox(warm=1), journal=True) as stored,
        engine_on(ProcessSandbox(warm=1)) as process,
        baselines.first_release() as first_release,
    ):
        first, in_docker, journalled, node, in_process = await take_turns(
            bench.rounds,
            partial(first_release.time, work.IN_A_ROW, CALLS),
            partial(work.time_run, docker, work.IN_A_ROW, CALLS, warm=1),
            partial(work.time_run, stored, work.IN_A_ROW, CALLS, warm=1),
            partial(bench.node.time, work.IN_A_ROW, CALLS),
            partial(work.time_run, process, work.IN_A_ROW, CALLS, warm=1),
        )
    print_ratio("In a row with the journal, against none", journalled, in_docker, "times", 1.15)
    print_ratio("In a row, against the first release", in_docker, first, "times", 1)
    # These targets are only that a lone call does not get slower.
    print_ratio("1,000 calls in a row", in_docker, node, "W", 8.6)
    print_ratio("In a row, in the process sandbox", in_process, node, "W", 6.3)


async def durable(bench: Bench) -> None:
    async with engine_on(DockerSandbox(warm=1), journal=True) as engine:
        first, replay, pydantic, dbos, fanned, dbos_fanned = await take_turns(
            bench.few_rounds,
            partial(work.time_run, engine, work.IN_A_ROW, CALLS, warm=1),
            partial(work.time_replay, engine, CALLS),
            partial(bench.rivals.time, ["pydantic", "in a row", CALLS], CALLS),
            partial(bench.rivals.time, ["dbos", "in a row", CALLS], CALLS),
            partial(work.time_run, engine, work.fan_out(CALLS), CALLS, warm=1),
            partial(bench.rivals.time, ["dbos", "fan-out", CALLS], CALLS),
        )
    print_ratio("A fan-out with the journal, against DBOS", fanned, dbos_fanned, "DBOS")
    print_ratio("In a row with the journal, against pydantic's workflow", first, pydantic, "P")
    print_ratio("In a row with the journal, against DBOS", first, dbos, "DBOS")
    print_ratio("Replaying 1,000 calls in a row, against the first run", replay, first, "times", 0.1)


async def resumes(bench: Bench) -> None:
    # A script with 100,000 open calls needs more than the default.
    limits = work.LIMITS.model_copy(update={"memory_mb": 1024})
    async with engine_on(DockerSandbox(warm=1), journal=True, limits=limits) as engine:
        smaller: list[float] = []
        for calls in (1000, 10_000, 100_000) if bench.slow else (1000, 10_000):
            samples = [await work.cpu_of_resumes(engine, calls) for _ in range(bench.few_rounds)]
            first, same, edited = map(list, zip(*samples, strict=True))
            if smaller:
                print_ratio(f"Host CPU to resume {calls:,} calls, against the first run", same, first, "times", 1)
                name = f"Host CPU to resume {calls:,} calls with half changed, against {calls // 10:,}"
                print_ratio(name, edited, smaller, "times", 11)
            smaller = edited


async def sizes(bench: Bench) -> None:
    async with engine_on(DockerSandbox(warm=1)) as engine:
        for name, script, small in (
            ("A fan-out of 10,000, against 1,000", work.fan_out, CALLS),
            ("A 10 MiB reply, against 1 MiB", work.large_reply, work.MIB),
        ):
            more, fewer = (partial(work.time_run, engine, script(size), size, warm=1) for size in (10 * small, small))
            await compare(name, more, fewer, "times", 11, bench.few_rounds)


async def replies(bench: Bench) -> None:
    [times] = await take_turns(10 * bench.rounds, work.time_validation)
    figure, met = f"{with_spread(times, 2)} ms", statistics.median(times) <= 5
    print_row("Validating a 30 KB reply with patterns", "", "", figure, "5 ms", met=met)
    opened, slots = await work.count_connections(CALLS), work.LIMITS.max_concurrent_agents
    print_row("Connections for 1,000 model children", "", "", f"{opened}", f"{slots}", met=opened <= slots)


async def cancels(bench: Bench) -> None:
    for name, script in (("a spinning script", work.SPIN), ("a script that swallows errors", work.SWALLOW)):
        samples = [await work.time_cancel(script) for _ in range(bench.rounds)]
        for until, times in zip(("settled", "its process gone"), zip(*samples, strict=True), strict=True):
            figure = f"{with_spread(list(times), 1)} ms"
            print_row(f"Cancel {name}, to {until}", "", "", figure, "100 ms", met=statistics.median(times) <= 100)


async def crowd(_: Bench) -> None:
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


GROUPS = {
    group.__name__: group for group in (starts, fan_out, in_a_row, durable, resumes, sizes, replies, cancels, crowd)
}


async def main(names: list[str], rounds: int, *, slow: bool) -> None:
    # An edited resume warns of the replies that it did not use.
    logging.getLogger("flowcage").setLevel(logging.ERROR)
    build_image()
    print("| Work | flowcage | Baseline | Median (quartiles) | Target, at most | Met |\n|---|---|---|---|---|---|")
    async with baselines.worker_engine() as node, baselines.rivals() as rivals:
        for name in names:
            await GROUPS[name](Bench(rounds, slow, node, rivals))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure flowcage against its baselines.")
    parser.add_argument("--rounds", type=int, default=7, help="half as many for work that takes seconds")
    parser.add_argument("--slow", action="store_true", help="also resume 100,000 calls, and hold 200 live runs")
    parser.add_argument("--only", nargs="+", choices=GROUPS, metavar="GROUP", help=f"of: {', '.join(GROUPS)}")
    given = parser.parse_args()
    chosen = given.only or [name for name in GROUPS if given.slow or name != "crowd"]
    asyncio.run(main(chosen, given.rounds, slow=given.slow))
