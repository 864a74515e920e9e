"""What flowcage is measured against."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

FIRST_RELEASE = "cfc8e4f"


class Peer:
    """A program that times the work that it is sent. It starts on first use, and its start is not counted."""

    def __init__(self, *command: str | Path) -> None:
        self._command = command
        self._process: asyncio.subprocess.Process | None = None

    async def time(self, work: Any, expected: Any) -> float:
        if self._process is None:
            self._process = await asyncio.create_subprocess_exec(*self._command, stdin=PIPE, stdout=PIPE)
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps(work).encode() + b"\n")
        answer = json.loads(await self._process.stdout.readline())
        assert answer["value"] == expected, answer
        return float(answer["ms"])

    async def aclose(self) -> None:
        if self._process is not None and self._process.stdin:
            self._process.stdin.close()
            await self._process.wait()


def worker_engine() -> aclosing[Peer]:
    """W. Node itself is already running, as Python is for flowcage; each run starts a worker thread."""
    return aclosing(Peer("node", Path(__file__).with_name("worker_engine.mjs")))


def rivals(*database_url: str) -> aclosing[Peer]:
    script = Path(__file__).with_name("rivals.py")
    return aclosing(Peer(sys.executable, "-m", "uv", "run", "--quiet", script, *database_url))


@asynccontextmanager
async def first_release() -> AsyncIterator[Peer]:
    """It needs the repository's history, and grpcio, which the `dev` extra has."""
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "-C", here.parent, "archive", FIRST_RELEASE])
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        async with aclosing(
            Peer("env", f"PYTHONPATH={folder}/client", sys.executable, here / "first_release.py")
        ) as peer:
            yield peer


async def time_command(*command: str) -> float:
    started = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    assert await process.wait() == 0, command
    return (time.perf_counter() - started) * 1000


async def time_docker_run(image: str) -> float:
    """D. The no-op is the shell's, so D includes no start of Deno."""
    return await time_command("docker", "run", "--rm", "--network", "none", image, "/bin/sh", "-c", ":")


async def time_bare_cli_imports() -> float:
    return await time_command(sys.executable, "-c", "import typer, rich.console")
