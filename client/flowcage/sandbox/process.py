"""The runner as a child process, for a machine with no container engine."""

import asyncio
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

import anyio
from deno import find_deno_bin

from flowcage.sandbox.base import Box, Sandbox
from flowcage.sandbox.runner import RUNNER_DIR, StderrTail, explain_exit, runner_command, stderr_flood
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB, Limits

# Nothing can be created below a device, so Deno has nowhere to keep a cache or a script's storage.
_ENVIRONMENT = {"DENO_DIR": "/dev/null/deno", "TMPDIR": "/dev/null/tmp", "NO_COLOR": "1", "TZ": "UTC"}
_EXIT_SECONDS = 2


class ProcessSandbox(Sandbox):
    """Deno with no permissions, and memory and CPU limits, but no container around it. See docs/security.md."""

    async def launch(self, limits: Limits) -> Box:
        box = ProcessBox(limits)
        try:
            await box.start(runner_command(limits, find_deno_bin(), str(RUNNER_DIR / "main.ts")))
        except OSError as error:
            raise WorkflowError(ErrorCode.SANDBOX_UNAVAILABLE, f"cannot start Deno: {error}") from error
        return box


class ProcessBox(Box):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._stderr = StderrTail()

    async def start(self, command: list[str]) -> None:
        pipe = asyncio.subprocess.PIPE
        # Shielded, because asyncio would kill only the shell, and leave its child.
        with anyio.CancelScope(shield=True):
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=pipe, env=_ENVIRONMENT, cwd="/", start_new_session=True
            )
        self._stdin = cast(asyncio.StreamWriter, self._process.stdin)
        self._stdout = cast(asyncio.StreamReader, self._process.stdout)
        self._stderr_drained = asyncio.create_task(self._drain_stderr())

    async def _drain_stderr(self) -> None:
        while data := await cast(asyncio.StreamReader, self._process.stderr).read(MIB):
            self._stderr.add(data)
            if self._stderr.flooded:
                self._kill()

    async def read(self) -> bytes:
        return await self._stdout.read(MIB)

    async def write(self, data: bytes) -> None:
        if self._stdin.is_closing():
            raise BrokenPipeError
        self._stdin.write(data)
        await self._stdin.drain()

    async def seal(self) -> None:
        """Limit all memory, buffers included. V8 reserves far more than that to start, so it is set only now."""
        if sys.platform != "linux":
            return
        try:
            for pid in self._group():
                used = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                most = int(used[1] if used else 0) * 1024 + self._limits.memory_mb * MIB
                resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
        except OSError as error:
            raise WorkflowError(ErrorCode.SANDBOX_UNAVAILABLE, f"cannot limit Deno's memory: {error}") from error

    def _group(self) -> list[int]:
        shell = self._process.pid
        return [shell, *map(int, Path(f"/proc/{shell}/task/{shell}/children").read_text().split())]

    async def diagnose(self) -> WorkflowError | None:
        if self._stderr.flooded:
            return stderr_flood()
        with anyio.move_on_after(_EXIT_SECONDS):
            status = await self._process.wait()
            await asyncio.shield(self._stderr_drained)
            return explain_exit(status if status >= 0 else 128 - status, self._stderr, self._limits)
        return None

    def _kill(self) -> None:
        # Until its pipes close, the group has a member, so its id cannot have passed to another.
        if self._process.returncode is None or not self._stdout.at_eof():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def destroy(self) -> None:
        self._kill()
        self._stdin.close()
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._stderr_drained
            # asyncio lets go of a process only once its pipes are read to the end.
            await self._process.communicate()
