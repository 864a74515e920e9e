"""Measure a store in PostgreSQL, beside DBOS on the same server, and print the sizing table of docs/deploy.md.

python benchmarks/postgres.py postgresql://USER@HOST/DATABASE [--rounds N]      (needs a local Docker daemon)

Use a database that nothing else uses. It makes the schemas flowcage_benchmark and dbos there, and drops them.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import baselines
import psycopg
import workloads as work
from compare import CALLS, print_ratio, print_row, take_turns

from flowcage import DockerSandbox, Engine, RunStore
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunSummary
from flowcage.seam.spec import Plan
from flowcage.store.lease import Commit, EndRecord, Lease, RecentCommits, commit_all

SCHEMA, HOSTS, STARTS = "flowcage_benchmark", 3, 300


def ask(url: str, query: str) -> float:
    with psycopg.connect(url) as connection:
        return float((connection.execute(query.encode()).fetchone() or [0])[0] or 0)


def engine_at(store: str) -> Engine:
    return Engine({"instant": work.instant}, limits=work.LIMITS, sandbox=DockerSandbox(warm=1), store=store)


async def against_dbos(url: str, store: str, rounds: int) -> None:
    async with engine_at(store) as engine, baselines.rivals(url) as rivals:
        fanned, theirs, in_a_row = await take_turns(
            rounds,
            partial(work.time_run, engine, work.fan_out(CALLS), CALLS, warm=1),
            partial(rivals.time, ["dbos", "fan-out", CALLS], CALLS),
            partial(work.time_run, engine, work.IN_A_ROW, CALLS, warm=1),
        )
    print_ratio("A fan-out of 1,000 on PostgreSQL, against DBOS", fanned, theirs, "DBOS", 0.2)
    for name, times in {"through `parallel`": fanned, "in a row": in_a_row}.items():
        print_row(f"Calls a second in one run, {name}", "", "", f"{CALLS * 1000 / statistics.median(times):,.0f}")


async def run_once(store: str, script: str) -> None:
    async with engine_at(store) as engine:
        await work.time_run(engine, script, CALLS, warm=1)


def start_and_end_runs(store_url: str) -> tuple[float, float]:
    """All that the store does for a submitted run with no calls, without its sandbox."""
    store, meta = RunStore(store_url), Meta.model_validate(work.META)
    ending = EndRecord(RunSummary(stop_reason="completed"), b"1")
    database, recent = store.database, RecentCommits()
    began = time.time()
    for _ in range(STARTS):
        run_id = store.submit(Plan(script=work.RETURN_ONE), meta).id
        lease = Lease(database, database.lock(run_id), run_id, store.clock, recent)
        last = lease.load(only_if_due=True)
        assert last is not None
        lease.begin(last.spec, meta, {}, None)
        assert not commit_all(database, {lease: Commit(ending=ending)})
        lease.release()
        store.obey_if_unowned(run_id)
    store.database.close()
    return began, time.time()


async def starts(store: str) -> None:
    with ProcessPoolExecutor(HOSTS, get_context("spawn")) as pool:
        begins, ends = zip(*pool.map(start_and_end_runs, [store] * HOSTS), strict=True)
    rate = HOSTS * STARTS / (max(ends) - min(begins))
    print_row(f"Runs a second that {HOSTS} processes submit, start and end in the store", "", "", f"{rate:,.0f}")


async def costs(url: str, name: str, count: int, job: Callable[[], Awaitable[None]]) -> None:
    """The server counts a connection's time when that closes."""
    busy = "SELECT active_time FROM pg_stat_database WHERE datname = current_database()"
    size = f"""SELECT sum(pg_total_relation_size(oid)) FROM pg_class
        WHERE relkind = 'r' AND relnamespace = '{SCHEMA}'::regnamespace"""
    before = ask(url, busy), ask(url, size)
    await job()
    await asyncio.sleep(1)
    milliseconds, grown = (ask(url, busy) - before[0]) / count, (ask(url, size) - before[1]) / count
    print_row(f"The server's time and space for {name}", "", "", f"{milliseconds:.2f} ms, {grown / 1024:.1f} KiB")


async def main(url: str, rounds: int) -> None:
    store = f"{url}{'&' if '?' in url else '?'}schema={SCHEMA}"
    if ask(url, f"SELECT count(*) FROM pg_namespace WHERE nspname IN ('{SCHEMA}', 'dbos')"):
        raise SystemExit(f"the database has a schema {SCHEMA} or dbos already; use another")
    print("| Work | flowcage | Baseline | Figure | Target, at most | Met |\n|---|---|---|---|---|---|")
    try:
        await against_dbos(url, store, rounds)
        await asyncio.sleep(1)
        await costs(url, "a call through `parallel`", CALLS, partial(run_once, store, work.fan_out(CALLS)))
        await costs(url, "a lone call", CALLS, partial(run_once, store, work.IN_A_ROW))
        await costs(url, "a run", HOSTS * STARTS, partial(starts, store))
    finally:
        with psycopg.connect(url) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {SCHEMA}, dbos CASCADE".encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    asyncio.run(main(given.url, given.rounds))
