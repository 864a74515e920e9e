"""What model children cost the host, in memory and CPU: `python benchmarks/model_children.py`.

The model is scripted, and has a process of its own. Each run is stored, and has a ceiling.
"""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event, Semaphore
from pathlib import Path

from flowcage import Engine, Limits, ModelProvider, ProcessSandbox, Run, Runs
from flowcage.testing.model_server import Answer, Call, ModelServer, Request

MODELS = {
    "Chat": "openai:gpt-5.5",
    "Responses": "openai-responses:gpt-5.5",
    "Messages": "anthropic:claude-sonnet-5-6",
}
AT_ONCE = 16
# A prompt begins with the number of turns that it takes, and with "hold" if the last reply is to be held back.
SCRIPT = """export const meta = {name: 'job', description: 'A job'}
const text = 'A line of a document that is to be read, 50 bytes\\n'.repeat(args.bytes / 50)
return await pipeline([...Array(args.children).keys()], (n) => agent(`${args.task} ${n} ${text}`))
"""
Row = dict[str, str]


def look_up(word: str) -> str:
    """Look a word up."""
    return f"A line about {word}.\n" * 50


def serve(pipe: Connection, arrivals: Semaphore, released: Event) -> None:
    def answer(request: Request) -> Answer:
        server.requests.clear()
        (turns, then), turn = request.prompt.split(maxsplit=2)[:2], len(request.tool_results) + 1
        if turn < int(turns):
            return Call("look_up", {"word": f"word {turn}"})
        if then == "hold" and not released.is_set():
            arrivals.release()
            released.wait()
        return "done"

    with ModelServer(answer) as server:
        pipe.send(server.url)
        threading.Event().wait()


@dataclass
class Server:
    url: str
    arrivals: Semaphore
    released: Event

    async def wait_until_holding(self, requests: int) -> None:
        for _ in range(requests):
            assert await asyncio.to_thread(self.arrivals.acquire, timeout=60), "a request did not arrive"


@contextmanager
def model_server() -> Iterator[Server]:
    (ours, theirs), arrivals, released = multiprocessing.Pipe(), multiprocessing.Semaphore(0), multiprocessing.Event()
    process = multiprocessing.Process(target=serve, args=[theirs, arrivals, released], daemon=True)
    process.start()
    try:
        yield Server(ours.recv(), arrivals, released)
    finally:
        process.kill()


async def worker_memory(server: Server, model: str) -> Row:
    def memory() -> str:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines())
        resident, anonymous = (int(status[name].split()[0]) / 1024 for name in ("VmRSS", "RssAnon"))
        return f"{resident:.0f} ({anonymous:.0f}) MiB"

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        words = ["worker", "--sandbox", "process", "--store", str(store), "--model", model, "--base-url", server.url]
        program, environment = Path(sys.executable).with_name("flowcage"), {"PATH": os.environ["PATH"], "HOME": folder}
        worker = await asyncio.create_subprocess_exec(
            program, *words, cwd=folder, env=environment, stderr=subprocess.PIPE
        )
        try:
            assert worker.stderr is not None
            await worker.stderr.readuntil(b"serving the runs")
            await asyncio.sleep(1)
            idle, runs = memory(), Runs(store)
            run = await runs.submit(SCRIPT, args={"task": "1", "children": 100, "bytes": 0}, max_cost=10_000)
            assert (await runs.wait(run.id)).value == ["done"] * 100
            return {"An idle worker: resident (not backed by files)": idle, "The same, after 100 children": memory()}
        finally:
            worker.terminate()
            await worker.wait()


@asynccontextmanager
async def warm_engine(server: Server, model: str) -> AsyncIterator[Engine]:
    provider = ModelProvider(model, base_url=server.url, tools=[look_up], max_turns=1000)
    with tempfile.TemporaryDirectory() as folder:
        limits, store = Limits(max_concurrent_agents=AT_ONCE), Path(folder, "runs.db")
        async with Engine({"model": provider}, sandbox=ProcessSandbox(warm=0), store=store, limits=limits) as engine:
            await finish(await start(engine, "2"))
            yield engine


async def start(engine: Engine, task: str, children: int = 1, size: int = 0) -> Run:
    return await engine.start(SCRIPT, args={"task": task, "children": children, "bytes": size}, max_cost=10_000)


async def finish(run: Run, children: int = 1) -> None:
    async with run:
        result = await run.result()
    assert result.value == ["done"] * children, result


def start_clock() -> float:
    # A full collection takes longer than a short measurement, and would fall into one by chance.
    gc.collect()
    return time.process_time()


async def cpu(server: Server, engine: Engine) -> Row:
    began = start_clock()
    await finish(await start(engine, "1", 1000), 1000)
    row = {"CPU for each of 1,000 children": f"{time.process_time() - began:.1f} ms"}
    for turns in (20, 200):
        server.released.clear()
        began = start_clock()
        async with await start(engine, f"{turns} hold") as run:
            await server.wait_until_holding(1)
            row[f"CPU for each turn of a child of {turns}"] = f"{1000 * (time.process_time() - began) / turns:.1f} ms"
            run.cancel()
            assert (await run.result()).stop_reason == "cancelled"
        server.released.set()
        began = start_clock()
        await finish(await engine.resume(run.id))
        row[f"CPU to resume it at turn {turns}"] = f"{1000 * (time.process_time() - began):.0f} ms"
    return row


async def memory_in_flight(server: Server, engine: Engine) -> Row:
    """Python's allocations, in the engine and the provider together, while the model has not yet answered."""
    row = {}
    for size, title in ((0, "a short prompt"), (200_000, "200 KB"), (2_000_000, "2 MB")):
        server.released.clear()
        gc.collect()
        tracemalloc.start()
        run = await start(engine, "1 hold", AT_ONCE, size)
        await server.wait_until_holding(AT_ONCE)
        row[f"A child in flight, with {title}"] = f"{tracemalloc.get_traced_memory()[0] / AT_ONCE / 1000:,.0f} KB"
        tracemalloc.stop()
        server.released.set()
        await finish(run, AT_ONCE)
    return row


async def measure(server: Server, model: str) -> Row:
    async with warm_engine(server, model) as engine:
        return await worker_memory(server, model) | await memory_in_flight(server, engine) | await cpu(server, engine)


def main() -> None:
    with model_server() as server:
        columns = [asyncio.run(measure(server, model)) for model in MODELS.values()]
    print(f"| | {' | '.join(MODELS)} |\n|{'---|' * (len(MODELS) + 1)}")
    for title in columns[0]:
        print(f"| {title} | {' | '.join(column[title] for column in columns)} |")


if __name__ == "__main__":
    main()
