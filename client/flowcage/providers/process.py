"""Finding a child's program on the host, and running it so that it leaves no process behind."""

import asyncio
import hashlib
import os
import secrets
import shlex
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Annotated

import anyio
from anyio.to_thread import run_sync
from pydantic import PlainValidator

from flowcage.project.git import REPOSITORY_VARIABLES
from flowcage.providers import descendants
from flowcage.providers.descendants import GRACE_SECONDS
from flowcage.seam.agents import AgentRequest, running_request
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import ErrorCode, WorkflowError, misconfigured
from flowcage.seam.keys import Redactor

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
_STDERR_SHOWN = 2000
# More is kept than shown, so that a key is redacted before the cut can split it.
_STDERR_KEPT = 1 << 15
_BUFFER_BYTES = 1 << 20
_POLL_SECONDS = 0.02
# The watchdog ends a program's descendants if the host dies. The host writes it two lines: the program's pid, and an
# empty one once the program has been stopped. If stdin ends between them, the host is dead. A parent-death signal would
# not reach the whole group.
_WATCHDOG = """
read -r leader && [ "$leader" ] && ! read -r dismissed || exit 0
exec "$1" -I -S "$2" "$leader" "$3"
"""


def _is_command(command: object) -> object:
    if isinstance(command, Sequence) and all(isinstance(word, str) for word in command):
        return command
    raise ValueError("must be a string, or a list of strings")


Command = Annotated[str | Sequence[str], PlainValidator(_is_command)]


def command_words(command: Command) -> tuple[str, ...]:
    words = _split(command) if isinstance(command, str) else command
    if not words or any("\0" in word for word in words):
        raise _unusable(command, "give a program and its arguments, as one string or a list of strings")
    return tuple(words)


def find_command(command: Command, cwd: Path, search_path: str | None = None) -> tuple[str, ...]:
    """Split `command` into words, with the program as an absolute path, so that it is also found in a worktree."""
    words = command_words(command)
    program = words[0]
    found = shutil.which(cwd / os.path.expanduser(program) if "/" in program else program, path=search_path)
    if found is None:
        where = f"an executable file (looking from {cwd})" if "/" in program else "on PATH"
        raise _unusable(command, f"{program!r} is not {where}; install it, or give its full path")
    return (str(Path(found).absolute()), *words[1:])


def command_identity(kind: str, command: Command, cwd: Path, env: Mapping[str, str] | None = None) -> str:
    """Describe a command for `Provider.identity`.

    The arguments may hold a key, so only a digest of them is shown. Keys are redacted first, so a new key gives the
    same digest.
    """
    program, *arguments = command_words(command)
    if "/" in program:
        program = os.path.normpath(cwd / os.path.expanduser(program))
    # A variable can send the same program to another server.
    words = [*sorted(f"{name}={value}" for name, value in (env or {}).items()), program, *arguments]
    redactor = Redactor.for_environment(env or {})
    digest = hashlib.sha256(os.fsencode(redactor.text(shlex.join(words))))
    return f"the {kind} {Path(program).name} (#{digest.hexdigest()[:8]})"


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise _unusable(command, f"its quoting is broken ({error})") from None
    # An operator in quotes, as in cut -d '|', is meant as an argument.
    if operators := _SHELL_OPERATORS.intersection(words, command.split()):
        raise _unusable(command, f"no shell runs it, so {min(operators)} would be an argument; wrap it in sh -c '...'")
    return words


def _unusable(command: object, reason: str) -> WorkflowError:
    return misconfigured(f"cannot run the agent command {command!r}: {reason}")


def inherited_environment(request: AgentRequest, cwd: Path) -> dict[str, str]:
    # The store's URL would give access to every run's prompts and replies.
    dropped = ("FLOWCAGE_STORE", *(REPOSITORY_VARIABLES if request.isolation else ()))
    return {name: value for name, value in os.environ.items() if name not in dropped} | {"PWD": str(cwd)}


class HostProcess(asyncio.subprocess.SubprocessStreamProtocol):
    """A program whose descendants end when it is stopped, or the host dies. Of its stderr only the end is kept."""

    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader

    def __init__(self, redactor: Redactor) -> None:
        super().__init__(limit=_BUFFER_BYTES, loop=asyncio.get_running_loop())
        self.redactor = redactor
        """Removes keys from all that the program prints."""
        self._subprocess: asyncio.SubprocessTransport | None = None
        self._watchdog: asyncio.subprocess.Process | None = None
        self.on_output: Callable[[], None] = lambda: None
        """Called whenever the program writes, to stdout or to stderr."""
        self.on_killed: Callable[[], None] = lambda: None
        self.has_finished = False
        """Set it if the program has done its work and exited. A daemon that it left on purpose then stays."""
        self._tag = f"_FLOWCAGE_{secrets.token_hex(8).upper()}"
        self._stderr_tail = b""
        self._stderr_closed = asyncio.Event()
        self._exited = asyncio.Event()

    @property
    def pid(self) -> int:
        assert self._subprocess is not None
        return self._subprocess.get_pid()

    async def start(self, command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> None:
        watchdog = ("/bin/sh", "-c", _WATCHDOG, "sh", sys.executable, descendants.__file__, self._tag)
        # The watchdog gets a session of its own, to outlive a signal to the host's group.
        self._watchdog = await asyncio.create_subprocess_exec(
            *watchdog, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
        )
        assert self._watchdog.stdin is not None
        loop = asyncio.get_running_loop()
        await loop.subprocess_exec(lambda: self, *command, cwd=cwd, env={**env, self._tag: "1"}, start_new_session=True)
        self._watchdog.stdin.write(b"%d\n" % self.pid)
        # If memory runs out, the kernel should kill one child and not the host with all of them.
        with suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    async def wait(self) -> int:
        await self._exited.wait()
        await self._stderr_closed.wait()
        assert self._subprocess is not None
        return self._subprocess.get_returncode() or 0

    async def describe_exit(self) -> str:
        status = await self.wait()
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        return how + self.stderr_suffix()

    def stderr_suffix(self) -> str:
        """The end of stderr, redacted, to append to an error message."""
        said = self.redactor.error(self._stderr_tail.decode(errors="replace"))[-_STDERR_SHOWN:].strip()
        return f": {said}" if said else ""

    async def stop(self) -> None:
        self.on_killed = lambda: None
        await self._end()
        if self._watchdog is not None:
            await self._watchdog.communicate(b"\n")

    async def _end(self) -> None:
        if self._subprocess is None:
            return
        if not self.has_finished:
            started = descendants.Descendants(self.pid, self._tag)
            # SIGTERM first, so that each can clean up.
            await run_sync(started.terminate)
            with anyio.move_on_after(GRACE_SECONDS):
                await self._exited.wait()
                while await run_sync(started.find):
                    await anyio.sleep(_POLL_SECONDS)
            await run_sync(started.kill)
            with anyio.move_on_after(GRACE_SECONDS):
                await self._exited.wait()
        # Closing alone would wait for the program to read the rest of its prompt.
        if self.stdin.transport.get_write_buffer_size():
            self.stdin.transport.abort()
        self._subprocess.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._subprocess = transport

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        self.on_output()
        if fd == 2 and isinstance(data, bytes):
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_KEPT:]
        else:
            super().pipe_data_received(fd, data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        # A program need not read its stdin, so a broken pipe is no error.
        super().pipe_connection_lost(fd, None if fd == 0 else exc)
        if fd == 2:
            self._stderr_closed.set()

    def process_exited(self) -> None:
        super().process_exited()
        assert self._subprocess is not None
        # The second is what a shell gives, when that has started the real program.
        if self._subprocess.get_returncode() in (-signal.SIGKILL, 128 + signal.SIGKILL):
            self.on_killed()
        # macOS answers EPERM when only zombies are left.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._exited.set()
        # A daemon that left the group could hold the pipes open for ever.
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._subprocess.close)


@asynccontextmanager
async def host_process(command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> AsyncIterator[HostProcess]:
    # The FLOWCAGE_ variables hold the script's own text, which must not be redacted as if it were a key.
    added = {name: value for name, value in env.items() if not name.startswith("FLOWCAGE_")}
    process = HostProcess(Redactor.for_environment(added))
    try:
        try:
            await uninterrupted(process.start(command, cwd, env))
        except OSError as error:
            raise WorkflowError(ErrorCode.AGENT_START, f"cannot start {command[0]} in {cwd}: {error}") from error
        if request := running_request.get():
            request.report.process(process.pid)
            process.on_killed = request.report.process_killed
        yield process
    finally:
        await uninterrupted(process.stop())
