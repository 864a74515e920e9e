"""The runner as a child process, for a machine with no container engine."""

import asyncio
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO

import anyio
from deno import find_deno_bin

from flowcage.sandbox.base import Box, Sandbox
from flowcage.sandbox.runner import RUNNER_DIR, StderrTail, explain_exit, runner_command, stderr_flood
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.limits import MIB, Limits

# Nothing can be created below a device, so Deno has nowhere to keep a cache or a script's storage.
_ENVIRONMENT = {"DENO_DIR": "/dev/null/deno", "TMPDIR": "/dev/null/tmp", "NO_COLOR": "1", "TZ": "UTC"}
_EXIT_SECONDS = 2
_POLL_SECONDS = 0.001
# Fields of /proc/PID/stat, counted from the one after the command's name.
_USER_TICKS, _SYSTEM_TICKS = 11, 12
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class ProcessSandbox(Sandbox):
    """Deno with no permissions, and memory and CPU limits, but no container around it. See docs/security.md."""

    async def launch(self, limits: Limits) -> Box:
        try:
            box = ProcessBox(self._command(limits), limits)
        except OSError as error:
            raise unavailable(f"cannot start Deno: {error}") from error
        try:
            await box.connect()
        except BaseException:
            await box.destroy()
            raise
        return box

    def _command(self, limits: Limits) -> list[str]:
        return runner_command(limits, find_deno_bin(), str(RUNNER_DIR / "main.ts"))


class ProcessBox(Box):
    """A shell and its child, Deno. Not an asyncio subprocess, which costs a thread each on Python 3.11."""

    def __init__(self, command: list[str], limits: Limits) -> None:
        self._limits = limits
        self._stderr = StderrTail()
        self._stderr_drained: asyncio.Task[None] | None = None
        self._transports: list[asyncio.BaseTransport] = []
        self._writer: asyncio.StreamWriter | None = None
        self._shell = Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, env=_ENVIRONMENT, cwd="/", start_new_session=True
        )

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._stdout = await self._reader_of(self._shell.stdout)
        self._stderr_drained = asyncio.create_task(self._drain_stderr(await self._reader_of(self._shell.stderr)))
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), self._shell.stdin
        )
        self._writer = asyncio.StreamWriter(transport, protocol, None, loop)

    async def _reader_of(self, pipe: IO[bytes] | None) -> asyncio.StreamReader:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        self._transports.append(transport)
        return reader

    async def _drain_stderr(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(MIB):
            self._stderr.add(data)
            if self._stderr.flooded:
                self._kill()

    async def read(self) -> bytes:
        return await self._stdout.read(MIB)

    async def write(self, data: bytes) -> None:
        if self._writer is None or self._writer.is_closing():
            raise BrokenPipeError
        self._writer.write(data)
        await self._writer.drain()

    async def seal(self) -> None:
        """Limit all memory, buffers included. V8 reserves far more than that to start, so it is set only now."""
        if sys.platform != "linux":
            return
        try:
            for pid in (self._shell.pid, *self._children()):
                used = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                most = int(used[1] if used else 0) * 1024 + self._limits.memory_mb * MIB
                resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
        except OSError as error:
            raise unavailable(f"cannot limit Deno's memory: {error}") from error

    def _children(self) -> list[int]:
        shell = self._shell.pid
        return list(map(int, Path(f"/proc/{shell}/task/{shell}/children").read_text().split()))

    async def cpu_time(self) -> float:
        with suppress(OSError):
            stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self._children()]
            return sum(int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS]) for fields in stats) / _TICKS_PER_SECOND
        return 0

    async def diagnose(self) -> WorkflowError | None:
        if self._stderr.flooded:
            return stderr_flood()
        with anyio.move_on_after(_EXIT_SECONDS):
            status = await self._exit_status()
            return explain_exit(status if status >= 0 else 128 - status, self._stderr, self._limits)
        return None

    async def _exit_status(self) -> int:
        # Stderr ends when both processes do. Until the shell is reaped, its id cannot pass to another group.
        if self._stderr_drained is not None:
            await asyncio.wait([self._stderr_drained])
        while (status := self._shell.poll()) is None:
            await asyncio.sleep(_POLL_SECONDS)
        return status

    def _kill(self) -> None:
        """Deno alone if possible, so that the shell reaps it: in a container, nobody may be there to reap an orphan."""
        shell = self._shell.pid
        if self._shell.returncode is not None:
            return
        with suppress(OSError):
            # Stopped, it can neither start Deno nor reap it behind our back.
            os.kill(shell, signal.SIGSTOP)
            if children := self._children():
                for pid in children:
                    os.kill(pid, signal.SIGKILL)
                os.kill(shell, signal.SIGCONT)
                return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(shell, signal.SIGKILL)

    async def destroy(self) -> None:
        self._kill()
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._exit_status()
        if self._writer is not None and not self._writer.is_closing():
            self._writer.transport.abort()
        for transport in self._transports:
            transport.close()
        for pipe in filter(None, (self._shell.stdin, self._shell.stdout, self._shell.stderr)):
            pipe.close()
