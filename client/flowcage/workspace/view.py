"""One view of the project while it runs: its commands, its files, and our own calls into it."""

import asyncio
import errno
import math
import os
import posixpath
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial

from flowcage.seam.connections import Dialogue, Handler
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.workspace import KILLED, CommandResult, Role, Warn, Workspace, WorkspaceView
from flowcage.workspace.disk_limit import DiskLimit
from flowcage.workspace.egress import Proxy
from flowcage.workspace.instance import WorkspaceInstance
from flowcage.workspace.memory import MemoryQueue
from flowcage.workspace.relay import Relay
from flowcage.workspace.shells import Answer, Shells

OID = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 120_000
_FILE_TOO_LARGE = 153
_RENAME_NOTE = "\n[a folder that was there when this view began cannot be renamed in one step: move it with mv]\n"


class View(WorkspaceView):
    instance: WorkspaceInstance
    shells: Shells

    def __init__(
        self,
        name: str,
        folder: str,
        settings: Workspace,
        limit: DiskLimit,
        warn: Warn,
        before_connecting: Callable[[str], Awaitable[None]],
    ) -> None:
        self.name = name
        self.folder = folder
        self.settings = settings
        self.original, self.env, self.editing = settings.folder, settings.env, asyncio.Lock()
        self.command_timeout_ms = settings.command_timeout_ms
        self.written: set[str] = set()
        """The files of the project that `write` has made since the last scan."""
        self.notice = ""
        """What the next command is told, on its stderr."""
        self.steps_begun = 0
        """A step is a command or a write."""
        self.steps_ended = 0
        self.agents_at_work = 0
        self.last_step_at = 0.0
        self.has_cut_off_steps = False
        self.is_up = False
        self.jobs: set[str] = set()
        """Its background jobs, as of the last scan of what is unrecorded."""
        self.before_connecting = before_connecting
        self._limit = limit
        self._warn = warn
        self._memory = MemoryQueue(settings.memory_mb, self._used_mb)

    async def boot(self, instance: WorkspaceInstance) -> None:
        """Start the view in `instance`. `shut_down` must follow, also if this raises."""
        self.instance, self.folder = instance, instance.folder
        self.shells = Shells(instance, self.settings, self._warn)
        self._relay = Relay(instance, self._warn)
        before_connecting = partial(self.before_connecting, self.name)
        self._proxy = Proxy(self._relay, self.settings.allow_hosts, self._warn, before_connecting)
        self.is_up = True
        await instance.start()
        await self._proxy.start()

    async def shut_down(self) -> None:
        """End all of its programs. Its files stay on the disk."""
        if self.is_up:
            await self.shells.aclose()
            await self._relay.aclose()
            await self.instance.destroy()
            self.is_up = False

    def quiet_at(self) -> int | None:
        """A number that stays the same for as long as nothing can change its files, or `None` if something can."""
        is_busy = self.steps_begun != self.steps_ended or self.shells.has_background_jobs
        return None if is_busy else self.steps_ended

    def note_change(self) -> None:
        """Our own work has changed its files, as a step would."""
        self.steps_begun += 1
        self.steps_ended += 1
        self.last_step_at = time.time()

    # Our own work.

    async def call(self, action: str, *words: str, stdin: bytes | Spool = b"") -> str:
        """Call a function of the shell library, and return its output. `action` is for the error."""
        return os.fsdecode(await self.output(action, *words, stdin=stdin)).strip()

    async def output(self, action: str, *words: str, stdin: bytes | Spool = b"") -> bytes:
        return await self.checked(action, await self.shells.call(*words, stdin=stdin))

    async def object_id(self, action: str, *words: str, stdin: bytes = b"") -> str:
        oid = await self.call(action, *words, stdin=stdin)
        if not OID.fullmatch(oid):
            raise unavailable(f"cannot {action}: git gave {one_line(oid)!r}")
        return oid

    async def checked(self, action: str, answer: Answer) -> bytes:
        if answer.stdout.dropped:
            raise too_many_changes(self.settings, f"cannot {action}: there are too many files or branches")
        if answer.status != 0:
            await self._limit.check()
            raise unavailable(f"cannot {action}: {answer.error_text}")
        return bytes(answer.stdout)

    # What children use.

    async def start(self) -> None:
        self._limit.raise_if_full()

    def _path(self, path: str) -> str:
        return posixpath.join(self.folder, argument("a path", path))

    @asynccontextmanager
    async def _step(self, role: Role = "step") -> AsyncIterator[None]:
        self.steps_begun += 1
        self.agents_at_work += role == "agent"
        try:
            async with self._limit.watching():
                yield
        except asyncio.CancelledError:
            self.has_cut_off_steps = True
            raise
        finally:
            self.agents_at_work -= role == "agent"
            self.steps_ended += 1
            self.last_step_at = time.time()

    async def run(
        self,
        command: str,
        *,
        cwd: str | None = None,
        timeout_ms: int | None = None,
        stdin: bytes | Dialogue = b"",
        env: Mapping[str, str] | None = None,
        max_output_bytes: int | None = None,
        on_output: Callable[[], None] | None = None,
        role: Role = "step",
    ) -> CommandResult:
        await self.start()
        if timeout_ms is not None or role != "agent":
            timeout_ms = self.command_timeout_ms if timeout_ms is None else min(timeout_ms, self.command_timeout_ms)
        return await self.execute(command, timeout_ms, cwd, stdin, env, max_output_bytes, on_output, role)

    async def execute(
        self,
        command: str,
        timeout_ms: int | None,
        cwd: str | None = None,
        stdin: bytes | Dialogue = b"",
        env: Mapping[str, str] | None = None,
        max_output_bytes: int | None = None,
        on_output: Callable[[], None] | None = None,
        role: Role = "step",
    ) -> CommandResult:
        """As `run`, but with no wait for the start and no bound on `timeout_ms`."""
        variables = {**self._proxy.variables, **self.env, **(env or {})}
        for name, value in variables.items():
            if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
                raise invalid(f"{one_line(name)!r} is not the name of a variable")
            variables[name] = argument(f"the variable {name}", value)
        limit = max_output_bytes or self.settings.max_output_bytes
        command, folder = argument("a command", command), self._path(cwd or ".")
        seconds = math.inf if timeout_ms is None else timeout_ms / 1000
        async with nullcontext() if role == "read" else self._step(role):
            answer = await self.shells.run(command, folder, variables, stdin, seconds, limit, on_output)
            if answer.status == _FILE_TOO_LARGE and "File size limit" in str(answer.stderr):
                self._limit.exceed()
        notice, self.notice = ("", self.notice) if role == "read" else (self.notice, "")
        return CommandResult(
            exit_code=answer.status,
            stdout=str(answer.stdout),
            stderr=str(answer.stderr) + self._explain(answer, timeout_ms) + notice,
            raw_stdout=bytes(answer.stdout),
            timed_out=answer.timed_out,
            truncated=bool(answer.stdout.dropped or answer.stderr.dropped),
        )

    def _explain(self, answer: Answer, timeout_ms: int | None) -> str:
        if answer.timed_out:
            is_the_most = timeout_ms == self.settings.command_timeout_ms
            which = "the workspace's command_timeout_ms" if is_the_most else "its timeout"
            return f"\n[killed after {which}, {timeout_ms} ms]\n"
        if answer.status == KILLED:
            return f"\n[killed, perhaps for memory: the workspace's memory_mb is {self.settings.memory_mb}]\n"
        return _RENAME_NOTE if answer.status and "Invalid cross-device link" in str(answer.stderr) else ""

    @asynccontextmanager
    async def listen(self, handler: Handler) -> AsyncIterator[int]:
        await self.start()
        async with self._relay.listen(handler) as port:
            yield port

    def admit(self, estimate_mb: int) -> AbstractAsyncContextManager[Callable[[], None]]:
        return self._memory.admit(estimate_mb)

    async def _used_mb(self) -> int:
        await self.start()
        used = str((await self.shells.call("used_kb", limit=100)).stdout).strip()
        return int(used) // 1024 if used.isascii() and used.isdecimal() else 0

    async def read(self, path: str, *, max_bytes: int = 16 * MIB) -> bytes:
        await self.start()
        answer = await self.shells.call("read_file", self._path(path), str(max_bytes + 1), limit=max_bytes)
        _raise_for_file(answer, path)
        if answer.stdout.dropped:
            raise OSError(errno.EFBIG, f"The file is larger than {max_bytes} bytes", path)
        return bytes(answer.stdout)

    async def write(self, path: str, content: bytes) -> None:
        await self.start()
        target = self._path(path)
        async with self._step():
            answer = await self.shells.call("write_file", target, stdin=content)
            real = posixpath.join(os.fsdecode(bytes(answer.stdout)).removesuffix("\n"), posixpath.basename(target))
            if answer.status == 0 and real.startswith(f"{self.folder}/"):
                self.written.add(real.removeprefix(f"{self.folder}/"))
        _raise_for_file(answer, path)


def argument(what: str, text: str) -> str:
    """Check a text that becomes an argument of a program."""
    text = well_formed(text)
    if "\0" in text:
        raise invalid(f"{what} cannot hold a NUL character")
    if len(text.encode()) > _LONGEST_ARGUMENT:
        raise invalid(f"{what} may have at most {_LONGEST_ARGUMENT} bytes; put long text in a file")
    return text


def too_many_changes(settings: Workspace, what: str) -> WorkflowError:
    return WorkflowError(
        ErrorCode.SIZE_LIMIT,
        f"{what}; have git ignore what is generated, or raise the workspace's max_changes_mb "
        f"({settings.max_changes_mb}). The changes up to the call before are kept",
    )


def _raise_for_file(answer: Answer, path: str) -> None:
    if answer.status in (errno.ENOENT, errno.EISDIR):
        raise OSError(answer.status, os.strerror(answer.status), path)
    if answer.status != 0:
        raise OSError(errno.EIO, answer.error_text.rpartition(": ")[2], path)
