"""What flowcage is measured against."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any


class WorkerEngine:
    """W. Node itself is already running, as Python is for flowcage; each run starts a worker thread."""

    def __init__(self, requests: asyncio.StreamWriter, answers: asyncio.StreamReader) -> None:
        self._requests = requests
        self._answers = answers

    async def time(self, script: str, expected: Any) -> float:
        self._requests.write(json.dumps(script).encode() + b"\n")
        answer = json.loads(await self._answers.readline())
        assert answer["value"] == expected, answer
        return float(answer["ms"])


@asynccontextmanager
async def worker_engine() -> AsyncIterator[WorkerEngine]:
    pipe = asyncio.subprocess.PIPE
    node = await asyncio.create_subprocess_exec(
        "node", Path(__file__).with_name("worker_engine.mjs"), stdin=pipe, stdout=pipe
    )
    assert node.stdin
    assert node.stdout
    try:
        yield WorkerEngine(node.stdin, node.stdout)
    finally:
        node.stdin.close()
        await node.wait()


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
