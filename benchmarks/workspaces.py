"""Measure workspaces against their baselines, and print the table of docs/workspaces.md.

python benchmarks/workspaces.py IMAGE [--rounds N]      (needs bubblewrap, a local Docker daemon, and `docker` on PATH)
"""

import argparse
import asyncio
import itertools
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from compare import compare

from flowcage import BubblewrapWorkspace, DockerWorkspace, Workspace
from flowcage.seam.workspace import WorkspaceCopy

FILES, CHILDREN = 5000, 16


def make_repository(folder: Path) -> None:
    """About 4 KB a file, packed as after a clone, with one uncommitted change."""
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(2000)]
    for number in range(FILES):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(" ".join(chance.choices(words, k=8)) for _ in range(55)))
    for command in ("init -q", "add .", "-c user.name=B -c user.email=b@example.com commit -qm Start", "repack -adq"):
        subprocess.run(["git", "-c", "gc.auto=0", *command.split()], cwd=folder, check=True)
    path.write_text("edited")


async def timed(work: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await work()
    return (time.perf_counter() - began) * 1000


async def call(*words: str | Path) -> str:
    return (await asyncio.to_thread(subprocess.check_output, words, text=True)).strip()


async def start_container(image: str) -> str:
    return await call("docker", "run", "-d", "--network=none", image, "sleep", "3600")


async def time_clone_and_start(folder: Path, image: str) -> float:
    """The clone is local: `--no-local` would send the history, and take longer."""
    clone = Path(tempfile.mkdtemp())
    began = time.perf_counter()
    await call("git", "clone", "-q", folder, clone)
    container = await start_container(image)
    took = (time.perf_counter() - began) * 1000
    await call("docker", "rm", "-f", container)
    shutil.rmtree(clone)
    return took


async def time_ready(workspace: Workspace) -> float:
    copy = workspace.open(workspace.capture, [], print)
    took = await timed(partial(copy.run, "true"))
    await copy.aclose()
    return took


async def measure(name: str, workspace: Workspace, image: str, container: str, rounds: int) -> None:
    baseline = partial(time_clone_and_start, workspace.folder, image)
    await compare(f"{name}: ready", partial(time_ready, workspace), baseline, "× clone and start", 1.5, rounds)
    copy: WorkspaceCopy = workspace.open(workspace.capture, [], print)
    numbers = itertools.count()

    async def journalled(command: str) -> None:
        await copy.run(command.format(next(numbers)))
        async with copy.snapshot():
            pass

    def docker_exec() -> Awaitable[str]:
        return call("docker", "exec", container, "sh", "-c", "true")

    def crowd(work: Callable[[], Awaitable[object]]) -> Awaitable[object]:
        return asyncio.gather(*(work() for _ in range(CHILDREN)))

    rows: dict[str, tuple[Callable[[], Awaitable[object]], Callable[[], Awaitable[object]]]] = {
        "a command": (partial(copy.run, "true"), docker_exec),
        "with its snapshot, nothing changed": (partial(journalled, "true"), docker_exec),
        "with its snapshot, a file changed": (partial(journalled, "echo {} >>package0/module0.py"), docker_exec),
        f"{CHILDREN} at once, each changing a file": (
            partial(crowd, partial(journalled, "echo x >new{}")),
            partial(crowd, docker_exec),
        ),
    }
    try:
        for title, (ours, theirs) in rows.items():
            await compare(f"{name}: {title}", partial(timed, ours), partial(timed, theirs), "× docker exec", 1, rounds)
    finally:
        await copy.aclose()


async def main(image: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_repository(Path(folder))
        container = await start_container(image)
        print("| Work | Ours | Baseline | Ratio (quartiles) | Target | Met |\n|---|---|---|---|---|---|")
        try:
            await measure("Docker", DockerWorkspace(folder, image=image), image, container, rounds)
            await measure("bubblewrap", BubblewrapWorkspace(folder), image, container, rounds)
        finally:
            await call("docker", "rm", "-f", container)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="one with sh, git and coreutils")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.image, arguments.rounds))
