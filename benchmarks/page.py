"""Measure how fast the live page opens, and what browsers cost a run. It prints the table of docs/server.md.

python benchmarks/page.py [--rounds N]      (needs `chromium` on PATH)
"""

import argparse
import asyncio
import os
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from compare import compare, print_row, with_spread
from playwright.async_api import Browser, async_playwright
from service import copy_run
from workloads import LIMITS, META

from flowcage import AgentReply, AgentRequest, Engine, ProcessSandbox, Usage
from flowcage.listening import Address
from flowcage.server import create_app
from flowcage.server.hosting import hosted

FEW, MANY, STALLED, TOKEN = 1000, 10_000, 30, "a-token-for-the-benchmark"
PHASES = """for (const title of ['Read', 'Check', 'Fix', 'Test']) {
    phase(title); await parallel(Array.from({ length: args / 4 }, (_, n) => () => agent(`${title} ${n}`))) }
    return args"""
# The times, from the start of the navigation, at which the frames with the heading and with the children were drawn.
STOPWATCH = """window.drawn = Promise.all(['main h1', '.calls .row'].map(selector => new Promise(resolve => {
    const frame = () => document.querySelector(selector)
        ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(frame)
    frame() })))"""


async def priced(request: AgentRequest) -> AgentReply:
    return AgentReply(text=request.prompt, usage=Usage(input_tokens=900, output_tokens=80, cost=0.001))


@asynccontextmanager
async def serving(store: Path) -> AsyncIterator[str]:
    command = Path(sys.executable).with_name("flowcage"), "serve", "--http", "0", "--no-worker", "--store", store
    settings = {"FLOWCAGE_TOKEN": TOKEN, "HOME": str(store.parent), "PATH": os.defpath}
    process = await asyncio.create_subprocess_exec(*command, env=settings, stdout=asyncio.subprocess.PIPE)
    try:
        assert process.stdout is not None
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.terminate()
        await process.wait()


async def openings(browser: Browser, store: Path, runs: dict[int, list[str]]) -> None:
    """Each round has runs of its own, which the server has never seen."""
    times: dict[str, list[tuple[float, ...]]] = {}
    async with serving(store) as url:
        page = await browser.new_page()
        await page.goto(f"{url}#token={TOKEN}")
        await page.locator(".row").first.wait_for()
        await page.add_init_script(STOPWATCH)

        async def opened(size: int, run_id: str) -> list[float]:
            await page.goto("about:blank")
            await page.goto(f"{url}#/runs/{run_id}")
            drawn: list[float] = await page.evaluate("drawn")
            assert f"{size:,} ran" in await page.locator(".figures").inner_text()
            return drawn

        for pair in zip(runs[MANY], runs[FEW], strict=True):
            first, again = [[await opened(*each) for each in zip((MANY, FEW), pair, strict=True)] for _ in range(2)]
            for name, look, part in (
                ("First look, to the heading, questions and controls", first, 0),
                ("First look, to the timeline and the children", first, 1),
                ("Any later look, to all of it", again, 1),
            ):
                times.setdefault(name, []).append(tuple(drawn[part] for drawn in look))
    for name, (_, *pairs) in times.items():
        ratios = [many / few for many, few in pairs]
        many, few = (f"{statistics.median(side):.0f} ms" for side in zip(*pairs, strict=True))
        print_row(name, many, few, with_spread(ratios, 2), "2", met=statistics.median(ratios) <= 2)


async def time_watched_run(engine: Engine, port: int, clients: int) -> float:
    """Each client asks for the stream and reads none of it. Half of them then vanish."""
    async with await engine.start(f"await ask('Go?'); {PHASES}", meta=META, args=FEW) as run:
        while not (questions := (await engine.runs().get(run.id)).questions):
            await asyncio.sleep(0.02)
        with ExitStack() as stack:
            request = (
                f"GET /api/runs/{run.id}/stream HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
            )
            for number in range(clients):
                client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                client.sendall(request.encode())
                if number % 2:
                    client.close()
            await asyncio.sleep(0.5)
            began = time.perf_counter()
            await engine.runs().answer(run.id, questions[0].id, "yes")
            assert (await run.result()).value == FEW
            return 1000 * (time.perf_counter() - began)


async def main(rounds: int) -> None:
    print("| Work | 10,000 | 1,000 | Ratio: median (quartiles) | Target, at most | Met |\n|---|---|---|---|---|---|")
    limits = LIMITS.model_copy(update={"suspend_after_ms": 60_000})
    with tempfile.TemporaryDirectory() as folder, Address("0").listen() as listener:
        store, runs = Path(folder, "runs.db"), {}
        async with Engine({"m": priced}, sandbox=ProcessSandbox(warm=0), limits=limits, store=store) as engine:
            async with hosted(create_app(engine, token=TOKEN), listener):
                watched = partial(time_watched_run, engine, listener.getsockname()[1])
                name = f"A run of 1,000 with {STALLED} stalled or vanished streams, and with none"
                await compare(name, partial(watched, STALLED), partial(watched, 0), "times", 1.25, rounds)
            for size in (FEW, MANY):
                before = {run.id for run in await engine.runs().list(limit=1000)}
                assert (await engine.run(PHASES, meta=META, args=size)).value == size
                copy_run(store, (await engine.runs().list(limit=1))[0].id, rounds)
                runs[size] = [run.id for run in await engine.runs().list(limit=1000) if run.id not in before]
        async with async_playwright() as playwright:
            await openings(await playwright.chromium.launch(executable_path=shutil.which("chromium")), store, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure the live page.")
    parser.add_argument("--rounds", type=int, default=9)
    asyncio.run(main(parser.parse_args().rounds))
