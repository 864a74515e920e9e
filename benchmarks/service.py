"""Measure a worker and its store at scale, and print the service's table of docs/performance.md.

python benchmarks/service.py [--real N] [--rounds N]      (needs Linux, a local Docker daemon, and 1 GB in TMPDIR)

Only `--real` runs are really run to their suspension. The others, and those that are listed, are copies of rows.
"""

import argparse
import asyncio
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import docker
import workloads as work
from compare import compare, print_row, with_spread

from flowcage import AgentReply, AgentRequest, DockerSandbox, Engine, Limits, Runs
from flowcage.store.schema import PARTS_OF_A_RUN

SUSPENDED, QUEUED, FEW, MANY, SLOTS = 10_000, 1000, 1000, 1_000_000, 8
ASKS = "const draft = await agent('draft'); return [draft, await ask('Send it?')]"


def copy_run(store: Path, run_id: str, copies: int, tables: tuple[str, ...] = PARTS_OF_A_RUN) -> None:
    """Each copy has a random id, and was made a second before the last."""
    with closing(sqlite3.connect(store, timeout=60)) as connection, connection:
        connection.execute("PRAGMA cache_size = -500000")
        numbers = "WITH RECURSIVE each(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM each WHERE n < ?)"
        names = "SELECT n, lower(hex(randomblob(8))) AS name FROM each"
        connection.execute(f"CREATE TEMP TABLE copies AS {numbers} {names}", (copies,))
        for table in ("runs", *tables):
            key = "id" if table == "runs" else "run_id"
            changed = {key: "name", "created_at": "created_at - n"}
            columns = [changed.get(row[1], row[1]) for row in connection.execute(f"PRAGMA table_info({table})")]
            query = f"SELECT {', '.join(columns)} FROM {table}, copies WHERE {key} = ?"
            connection.execute(f"INSERT INTO {table} {query}", (run_id,))


async def elsewhere(job: Callable[[], None]) -> None:
    """So that its memory is not taken for the worker's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        await asyncio.wrap_future(pool.submit(job))


def count_suspended(store: Path) -> int:
    with closing(sqlite3.connect(store)) as connection:
        return int(connection.execute("SELECT count(*) FROM runs WHERE status = 'suspended'").fetchone()[0])


def worker_engine(store: Path, provider: Any = work.instant) -> Engine:
    return Engine({"m": provider}, limits=Limits(max_concurrent_runs=SLOTS), sandbox=DockerSandbox(warm=0), store=store)


async def suspended_runs(store: Path, real: int) -> None:
    async with worker_engine(store) as engine, engine.work():
        runs = engine.runs()

        async def at_rest_with(total: int) -> float:
            while count_suspended(store) < total:
                await asyncio.sleep(0.5)
            await work.at_rest(engine, 0)
            await asyncio.sleep(5)
            return work._own_status("VmRSS") / 1024

        async def run_up_to(total: int) -> float:
            for _ in range(total - count_suspended(store)):
                await runs.submit(ASKS, meta=work.META)
            return await at_rest_with(total)

        before, after_real = await run_up_to(SLOTS), await run_up_to(real)
        await elsewhere(partial(copy_run, store, (await runs.list(limit=1))[0].id, SUSPENDED - real))
        added = await at_rest_with(SUSPENDED) - before
        with docker.from_env().api as api:
            containers = len(work._own_containers(api))
        page = await runs.list(limit=1000)
        # The oldest on this page is a copy, which must be as good as the real ones.
        copy = (await runs.list(limit=1000, cursor=page.cursor))[-1]
        await runs.answer(copy.id, copy.questions[0].id, "yes")
        assert (await runs.wait(copy.id)).value == ["echo:draft", "yes"]
    print_row(f"Containers of {SUSPENDED:,} suspended runs", "", "", str(containers), "0", met=not containers)
    figure = f"{added:.1f} MiB, {after_real - before:.1f} of it by the {real} real ones"
    print_row(
        "Memory that they add", f"{before + added:.1f} MiB", f"{before:.1f} MiB", figure, "20 MiB", met=added < 20
    )


async def turns(store: Path, rounds: int) -> None:
    """With every slot held by the busy tenant, the other submits a run, and at once one slot is freed."""
    started: asyncio.Queue[tuple[str, asyncio.Event]] = asyncio.Queue()

    async def held(request: AgentRequest) -> AgentReply:
        started.put_nowait((request.prompt, release := asyncio.Event()))
        await release.wait()
        return AgentReply()

    busy, quiet = Runs(store, scope="busy"), Runs(store, scope="quiet")
    for _ in range(QUEUED + SLOTS + rounds):
        await busy.submit("return await agent('busy')", meta=work.META)
    passed_over, waits = 0, []
    async with worker_engine(store, held) as engine, engine.work(drain_seconds=0):
        holding = [(await started.get())[1] for _ in range(SLOTS)]
        for _ in range(rounds):
            await quiet.submit("return await agent('quiet')", meta=work.META)
            began = time.perf_counter()
            holding.pop(0).set()
            while (first := await started.get())[0] != "quiet":
                passed_over += 1
                first[1].set()
            waits.append((time.perf_counter() - began) * 1000)
            first[1].set()
            holding.append((await started.get())[1])
    name, figure = f"Slots that a tenant missed, behind {QUEUED:,} queued runs", f"{passed_over} in {rounds} rounds"
    print_row(name, f"{with_spread(waits, 0)} ms to its first child", "", figure, "0", met=not passed_over)


async def pages(folder: Path, rounds: int) -> None:
    stores = {size: Runs(folder / f"{size}.db", scope="acme") for size in (MANY, FEW)}
    middles = {}
    for size, runs in stores.items():
        run = await runs.submit(work.RETURN_ONE, meta=work.META)
        await runs.cancel(run.id)
        copy_run(folder / f"{size}.db", run.id, size - 1, ("attempts",))
        middles[size] = f"{run.created_at - size // 2!r}-{run.id}"

    async def time_page(size: int, *, filtered: bool) -> float:
        runs = stores[size] if filtered else Runs(folder / f"{size}.db")
        samples = []
        for _ in range(9):
            began = time.perf_counter()
            page = await (runs.list(status="cancelled", cursor=middles[size]) if filtered else runs.list())
            samples.append((time.perf_counter() - began) * 1000)
            assert len(page) == 50
        return statistics.median(samples)

    for which, filtered in {"The first page": False, "A middle page, by scope and status,": True}.items():
        many, few = (partial(time_page, size, filtered=filtered) for size in stores)
        await compare(f"{which} of {MANY:,} runs against {FEW:,}", many, few, "times", 2, rounds)


async def main(real: int, rounds: int) -> None:
    print("| Work | flowcage | Baseline | Figure | Target, at most | Met |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        await suspended_runs(Path(name, "suspended.db"), real)
        await turns(Path(name, "turns.db"), rounds)
        await pages(Path(name), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    asyncio.run(main(given.real, given.rounds))
