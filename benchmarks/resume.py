"""Count the model requests that a resume and a reuse pay for, and time their checks.

python benchmarks/resume.py [--children 200] [--files 1000] [--only fixes|kill|audit]

The model is scripted, and answers at once. The workspaces are bubblewrap's.
"""

import argparse
import asyncio
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path

from flowcage import BubblewrapWorkspace, Engine, Limits, ModelProvider, ProcessSandbox, Run, RunResult, Runs
from flowcage.testing.model_server import Answer, Call, Error, Hang, ModelServer, Request

ROUNDS = 3
LIVE_CHILDREN = 16
HEADER = "export const meta = {name: 'job', description: 'A job'}\n"
FIXES = (
    HEADER
    + """await parallel([...Array(args).keys()].map((n) => () => agent(`fix part_${n}`)))
return await agent('count')"""
)
AUDIT = HEADER + "return await parallel([...Array(args).keys()].map((n) => () => agent(`audit part_${n}`)))"


@dataclass
class Model:
    failing: str | None = None
    hangs_after: int | None = None
    """So many requests are answered, and no more."""
    answered: int = 0
    hanging: int = 0

    def __call__(self, request: Request) -> Answer:
        if self.hangs_after is not None and self.answered >= self.hangs_after:
            self.hanging += 1
            return Hang()
        self.answered += 1
        verb, _, name = request.prompt.partition(" ")
        if request.prompt == self.failing and request.tool_results:
            return Error(400, "refused")
        read = Call("read_file", {"path": f"{name}.py"})
        edit = Call("edit_file", {"path": f"{name}.py", "old_text": "= 0", "new_text": "= 1"})
        # Like a real test's, its output is never the same twice.
        test = Call("shell", {"command": f"grep -q '= 1' {name}.py && echo passed in $(date +%N) ns"})
        count = Call("shell", {"command": "grep -l '= 1' *.py | wc -l"})
        calls = {"fix": [read, edit, test], "audit": [read], "count": [count]}[verb]
        turn = len(request.tool_results)
        return calls[turn] if turn < len(calls) else request.tool_results[-1]


@dataclass
class Bench:
    folder: Path
    model: Model
    server: ModelServer

    def make_project(self, files: int) -> None:
        (self.folder / "project").mkdir()
        for number in range(files):
            (self.folder / "project" / f"part_{number}.py").write_text(f"# Part {number}\nVALUE = 0\n" + "pass\n" * 200)
        subprocess.run(["git", "init", "-q"], cwd=self.folder / "project", check=True)

    def engine(self, *, in_a_copy: bool = True) -> Engine:
        project = self.folder / "project"
        return Engine(
            {"model": ModelProvider("m", base_url=self.server.url, workspace=None if in_a_copy else project)},
            sandbox=ProcessSandbox(),
            store=self.folder / "runs.db",
            workspace=BubblewrapWorkspace(project, toolchains=False) if in_a_copy else None,
            limits=Limits(max_total_agents=100_000, max_concurrent_agents=LIVE_CHILDREN),
        )

    async def measure(self, beginning: Awaitable[Run]) -> tuple[str, RunResult, int, float]:
        """The run's id and result, its requests and its seconds."""
        before, began = self.model.answered, time.perf_counter()
        async with await beginning as run:
            result = await run.result()
            seconds = time.perf_counter() - began
        assert result.stop_reason == "completed", result.error
        return run.id, result, self.model.answered - before, seconds


def report(what: str, requests: float, seconds: float) -> None:
    print(f"| {what} | {requests:,} | {seconds:.1f} |", flush=True)


async def fixes(bench: Bench, children: int) -> None:
    bench.make_project(children)
    async with bench.engine() as engine:
        bench.model.failing = f"fix part_{children // 2}"
        run_id, _, *figures = await bench.measure(engine.start(FIXES, args=children))
        report(f"{children} children read, edit and test a file; one fails; a last one counts", *figures)
        bench.model.failing = None
        _, result, *figures = await bench.measure(engine.resume(run_id))
        assert result.value.split()[0] == str(children), result.value
        report("A plain resume", *figures)
        _, _, *figures = await bench.measure(engine.resume(run_id, script=FIXES.replace("'count'", "'count again'")))
        report("Only the last prompt is edited", *figures)


async def kill(bench: Bench, children: int) -> None:
    bench.make_project(children)
    (bench.folder / "job.js").write_text(FIXES)
    bench.model.hangs_after = 2 * children
    flags = f"--model m --base-url {bench.server.url} --workspace project --shell --store runs.db --sandbox process"
    flags += f" --args {children} --limit max_concurrent_agents={LIVE_CHILDREN}"
    flowcage = Path(sys.executable).with_name("flowcage")
    host = await asyncio.create_subprocess_exec(
        flowcage, "run", "job.js", *flags.split(), cwd=bench.folder, stderr=subprocess.DEVNULL
    )
    while bench.model.hanging < LIVE_CHILDREN and host.returncode is None:
        await asyncio.sleep(0.01)
    host.send_signal(signal.SIGKILL)
    await host.wait()
    bench.model.hangs_after = None
    [run] = (await Runs(bench.folder / "runs.db").list()).runs
    async with bench.engine() as engine:
        _, result, _, seconds = await bench.measure(engine.resume(run.id))
    assert result.value.split()[0] == str(children), result.value
    repeated = len(bench.server.requests) - (4 * children + 2)
    report(f"A kill halfway, with {LIVE_CHILDREN} live children: requests that are made twice", repeated, seconds)


async def audit(bench: Bench, files: int) -> None:
    bench.make_project(files)
    for in_a_copy in (False, True):
        place, firsts, seconds = "in a copy" if in_a_copy else "on the host", [], []
        async with bench.engine(in_a_copy=in_a_copy) as engine:
            for _ in range(ROUNDS):
                run_id, _, first_requests, first = await bench.measure(engine.start(AUDIT, args=files))
                for number in range(0, files, 20):
                    with (bench.folder / "project" / f"part_{number}.py").open("a") as file:
                        file.write("pass\n")
                _, _, requests, second = await bench.measure(engine.start(AUDIT, args=files, reuse=run_id))
                firsts.append(first)
                seconds.append(second)
        report(f"An audit of {files:,} files {place}", first_requests, statistics.median(firsts))
        report("The next, with `reuse` and 5% of them changed", requests, statistics.median(seconds))


async def main(children: int, files: int, only: str | None) -> None:
    print("| Work | Requests | Seconds |\n|---|---|---|")
    for work, size in ((fixes, children), (kill, children), (audit, files)):
        if only in (None, work.__name__):
            model = Model()
            with tempfile.TemporaryDirectory() as folder, ModelServer(model) as server:
                await work(Bench(Path(folder), model, server), size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--children", type=int, default=200)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--only", choices=["fixes", "kill", "audit"])
    given = parser.parse_args()
    asyncio.run(main(given.children, given.files, given.only))
