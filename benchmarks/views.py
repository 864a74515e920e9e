"""Measure what a worktree costs, and whether a run's history slows it down, on a real project with its environment.

python benchmarks/views.py FOLDER [--image IMAGE] [--only worktree|history|memory]

The baseline adds worktrees to FOLDER's repository, and removes them again.
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from flowcage import (
    AgentReply,
    AgentRequest,
    BubblewrapWorkspace,
    DockerWorkspace,
    Engine,
    Limits,
    ProcessSandbox,
    QuestionEvent,
    Workspace,
)
from flowcage.workspace.bubblewrap.disk import disks_folder

ROUNDS = 9
HEADER = "export const meta = {name: 'views', description: 'Gather history'}\n"
# The commands after the first wait are timed as they are, and each later wait from its answer to the end of a command.
HISTORY = f"""
for (let n = 0; n < args.edits; n++) await sh(`echo ${{n}} >>notes-${{n % 100}}.txt`)
await parallel([...Array(args.worktrees).keys()].map((n) => () => agent(`part-${{n}}`, {{isolation: 'worktree'}})))
for (let n = 0; n < {ROUNDS}; n++) {{
  await ask('Go on?')
  await sh('true')
  await sh(`echo ${{n}} >>timed.txt`)
}}
return 'done'"""


async def milliseconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return (time.perf_counter() - began) * 1000


async def call(*words: str | Path) -> str:
    return await asyncio.to_thread(subprocess.check_output, words, text=True, stderr=subprocess.DEVNULL)


async def kilobytes_on_disks() -> int:
    # Only root can read an overlay's work folder, which is empty.
    return int((await call("du", "-sk", "--exclude=work/*/work", disks_folder())).split()[0])


async def worktree(workspace: Workspace) -> None:
    """Ours is timed until a first command has run in it."""
    copy = workspace.open(workspace.capture, [], print)

    async def enter(key: str) -> None:
        await (await copy.enter_worktree(key)).run("true")

    rows: dict[str, list[float]] = {}
    try:
        print(f"start: {await milliseconds(copy.run('true')):.0f} ms")
        await asyncio.sleep(1)
        print(f"the first worktree: {await milliseconds(enter('first')):.0f} ms")
        for number in range(ROUNDS):
            with tempfile.TemporaryDirectory(dir=workspace.folder.parent) as place:
                git = ("git", "-C", workspace.folder, "worktree")
                row = {"git worktree add, ms": await milliseconds(call(*git, "add", "--detach", place))}
                await call(*git, "remove", "--force", place)
            await call("sync")
            before = await kilobytes_on_disks()
            row["one more worktree, ms"] = await milliseconds(enter(f"more-{number}"))
            row["its disk, KB (bubblewrap)"] = await kilobytes_on_disks() - before
            row["ratio"] = row["one more worktree, ms"] / row["git worktree add, ms"]
            row["leaving it, ms"] = await milliseconds(copy.leave_worktree(f"more-{number}"))
            await copy.run(f"echo {number} >>notes.txt")
            async with copy.snapshot():
                await asyncio.sleep(1)
            row["one more after an edit in the checkout, ms"] = await milliseconds(enter(f"edited-{number}"))
            await copy.leave_worktree(f"edited-{number}")
            for name, value in row.items():
                rows.setdefault(name, []).append(value)
    finally:
        await copy.aclose()
    for name, values in rows.items():
        print(f"{name}: {statistics.median(values):.3g}")


async def writes(request: AgentRequest) -> AgentReply:
    assert request.workspace is not None
    await request.workspace.write(f"{request.prompt}.txt", b"work\n")
    return AgentReply(text="done")


def engine_for(workspace: Workspace, store: Path) -> Engine:
    limits = Limits(suspend_after_ms=50, max_total_agents=2000, max_concurrent_agents=4)
    return Engine({"child": writes}, sandbox=ProcessSandbox(), workspace=workspace, store=store, limits=limits)


async def history(workspace: Workspace, store: Path) -> None:
    print("| History | A command, ms | A wake, ms | show, ms | diff, ms |\n|---|---|---|---|---|")
    for edits, worktrees in ((10, 0), (1000, 0), (0, 10), (0, 100)):
        wakes, commands, answered_at, last_at = [], [], None, None
        async with engine_for(workspace, store) as engine, engine.work():
            runs = engine.runs()
            run = await runs.submit(HEADER + HISTORY, args={"edits": edits, "worktrees": worktrees})
            async for event in runs.events(run.id, follow=True):
                if isinstance(event, QuestionEvent):
                    question = event.question.id
                elif event.type == "workflow/suspended":
                    answered_at = time.time()
                    await runs.answer(run.id, question, "yes")
                elif event.type == "workflow/agent-end" and answered_at:
                    wakes.append((event.time - answered_at) * 1000)
                    answered_at, last_at = None, event.time
                elif event.type == "workflow/agent-end" and last_at:
                    commands.append((event.time - last_at) * 1000)
            assert (await runs.wait(run.id)).stop_reason == "completed"
        cli = Path(sys.executable).with_name("flowcage")
        reads = [
            [await milliseconds(call(cli, verb, run.id, "--store", store)) for _ in range(5)]
            for verb in ("show", "diff")
        ]
        cells = " | ".join(f"{statistics.median(times):.0f}" for times in (commands, wakes, *reads))
        print(f"| {f'{edits} edits' if edits else f'{worktrees} worktrees'} | {cells} |", flush=True)


async def memory(workspace: Workspace, store: Path) -> None:
    def megabytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10

    async with engine_for(workspace, store) as engine:
        await engine.run(HEADER + "return 1")
        Path("/proc/self/clear_refs").write_text("5")
        idle = megabytes("VmRSS")
        await engine.run(HEADER + "await sh('echo x >>notes.txt'); return agent('part', {isolation: 'worktree'})")
        print(f"a run adds {megabytes('VmHWM') - idle} MiB to the host's process at its peak")


async def main(workspace: Workspace, only: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if only in (None, "memory"):
            await memory(workspace, Path(folder, "memory.db"))
        if only in (None, "worktree"):
            await worktree(workspace)
        if only in (None, "history"):
            await history(workspace, Path(folder, "history.db"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--image", help="use Docker, with this image")
    parser.add_argument("--only", choices=["worktree", "history", "memory"])
    given = parser.parse_args()
    chosen = DockerWorkspace(given.folder, image=given.image) if given.image else BubblewrapWorkspace(given.folder)
    asyncio.run(main(chosen, given.only))
