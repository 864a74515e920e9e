"""The runner as a child process, for a machine with no container engine."""

import asyncio
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO

import anyio
from deno import find_deno_bin

from flowcage.sandbox.base import Sandbox, SandboxInstance
from flowcage.sandbox.bubblewrap import BubblewrapCommand, bubblewrap_problem
from flowcage.sandbox.runner import RUNNER_DIR, StderrTail, explain_exit, runner_command, stderr_flood
from flowcage.sandbox.settings import ProcessSettings
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.errors import WorkflowError, invalid, unavailable
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.settings import takes_settings

# Nothing can be created below a device, so Deno has nowhere to keep a cache or a script's storage.
_ENVIRONMENT = {"DENO_DIR": "/dev/null/deno", "TMPDIR": "/dev/null/tmp", "NO_COLOR": "1", "TZ": "UTC"}
_EXIT_SECONDS = 2
_POLL_SECONDS = 0.001
# Fields of /proc/PID/stat, counted from the one after the command's name.
_USER_TICKS, _SYSTEM_TICKS = 11, 12
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class ProcessSandbox(Sandbox):
    """Deno with no permissions, and memory and CPU limits, but no container around it. See docs/security.md.

    Where bubblewrap works, it adds an empty root, no network and pids of its own. `bubblewrap=True` refuses to start
    without that, and `False` never uses it.
    """

    shares_memory = True

    @takes_settings(ProcessSettings, invalid)
    def __init__(self, settings: ProcessSettings) -> None:
        super().__init__(warm=settings.warm)
        self._bubblewrap = settings.bubblewrap
        self._enclosures: dict[int, BubblewrapCommand | None] = {}

    def protection(self) -> str:
        """Describe how Deno is isolated on this machine. Raises if bubblewrap is required and does not work."""
        if problem := self._why_no_bubblewrap():
            return f"only Deno's permissions, since {problem}"
        return "bubblewrap's empty root, no network and pids of its own"

    def _why_no_bubblewrap(self) -> str | None:
        if self._bubblewrap is False:
            return "bubblewrap is turned off"
        with _starting():
            problem = bubblewrap_problem()
        if problem and self._bubblewrap:
            raise unavailable(
                f"the process sandbox is set to require bubblewrap, but {problem}: install version 0.8 or later and "
                "allow it user namespaces, or use a container"
            )
        return problem

    async def launch(self, limits: Limits) -> SandboxInstance:
        with _starting():
            instance = ProcessInstance(self._command(limits, await self._enclosure(limits)), limits)
        try:
            await instance.connect()
        except BaseException:
            await instance.destroy()
            raise
        return instance

    async def _enclosure(self, limits: Limits) -> BubblewrapCommand | None:
        def prepare() -> BubblewrapCommand | None:
            return None if self._why_no_bubblewrap() else BubblewrapCommand(limits)

        known = self._enclosures.get(limits.memory_mb)
        if known is None or known.lost_cache:
            known = self._enclosures[limits.memory_mb] = await in_thread("prepare", prepare, abandon=True)
        return known

    def _command(self, limits: Limits, enclosure: BubblewrapCommand | None) -> list[str]:
        if enclosure is None:
            return runner_command(limits, find_deno_bin(), str(RUNNER_DIR / "main.ts"))
        return [*enclosure.command(), *runner_command(limits, code_cache=enclosure.cache is not None)]


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (OSError, TimeoutExpired) as error:
        raise unavailable(f"cannot start Deno: {error}") from error


def _children(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def _descendants(pid: int) -> list[int]:
    return [each for child in _children(pid) for each in (child, *_descendants(child))]


class ProcessInstance(SandboxInstance):
    """One Deno process, started by a shell and perhaps by bubblewrap.

    It is not an asyncio subprocess, because each of those costs a thread on Python 3.11.
    """

    def __init__(self, command: list[str], limits: Limits) -> None:
        self._limits = limits
        self._stderr = StderrTail()
        self._stderr_drained: asyncio.Task[None] | None = None
        self._transports: list[asyncio.BaseTransport] = []
        self._writer: asyncio.StreamWriter | None = None
        self._process = Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, env=_ENVIRONMENT, cwd="/", start_new_session=True
        )
        self.pid = self._process.pid

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._stdout = await self._reader_of(self._process.stdout)
        self._stderr_drained = asyncio.create_task(self._drain_stderr(await self._reader_of(self._process.stderr)))
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), self._process.stdin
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
            for pid in self._pids():
                used = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
                most = int(used[1] if used else 0) * 1024 + self._limits.memory_mb * MIB
                resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))
                # If memory runs out, the kernel kills a sandbox first: a stored run loses nothing by that.
                with suppress(PermissionError):
                    Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        except OSError as error:
            raise unavailable(f"cannot limit Deno's memory: {error}") from error

    def _pids(self) -> list[int]:
        return [self._process.pid, *_descendants(self._process.pid)]

    async def cpu_time(self) -> float:
        with suppress(OSError):
            stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self._pids()]
            return sum(int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS]) for fields in stats) / _TICKS_PER_SECOND
        return 0

    async def keep_alive(self) -> bool:
        # A pipe needs no traffic, and ends when the runner does.
        return True

    async def diagnose(self) -> WorkflowError | None:
        if self._stderr.flooded:
            return stderr_flood()
        with anyio.move_on_after(_EXIT_SECONDS):
            status = await self._exit_status()
            return explain_exit(status if status >= 0 else 128 - status, self._stderr, self._limits)
        return None

    async def _exit_status(self) -> int:
        # Stderr closes once all the processes have ended. The first is reaped only then, so that its pid, which is
        # also the id of their group, cannot be reused while any is left.
        if self._stderr_drained is not None:
            await asyncio.wait([self._stderr_drained])
        while self._process.poll() is None:
            await asyncio.sleep(_POLL_SECONDS)
        return self._process.returncode

    def _kill(self) -> None:
        """Kill the first process's child if it has one, and otherwise the whole group.

        The first process then reaps that child. In a container, there may be no init process to reap an orphan.
        Bubblewrap's child is pid 1 of its namespace, so the other processes die with it.
        """
        first = self._process.pid
        if self._process.returncode is not None:
            return
        with suppress(OSError):
            # While it is stopped, it cannot start or reap a child between the listing and the kill.
            os.kill(first, signal.SIGSTOP)
            if children := _children(first):
                for pid in children:
                    os.kill(pid, signal.SIGKILL)
                os.kill(first, signal.SIGCONT)
                return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(first, signal.SIGKILL)

    async def destroy(self) -> None:
        self._kill()
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            await self._exit_status()
        if self._writer is not None and not self._writer.is_closing():
            self._writer.transport.abort()
        for transport in self._transports:
            transport.close()
        for pipe in filter(None, (self._process.stdin, self._process.stdout, self._process.stderr)):
            pipe.close()
