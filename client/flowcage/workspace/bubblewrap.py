"""`BubblewrapWorkspace`: namespaces on this machine, with its programs and no daemon."""

import asyncio
import json
import os
import random
import shutil
import signal
import socket
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING, Any

import anyio
from deno import find_deno_bin

from flowcage.project.links import refuse_home
from flowcage.seam.errors import misconfigured, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import AbsolutePath
from flowcage.workspace.backend import Backend
from flowcage.workspace.instance import (
    SPARE_PROCESSES,
    STDERR,
    STDOUT,
    Receiver,
    Stream,
    WorkspaceInstance,
    file_systems,
)
from flowcage.workspace.shells import died

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Not all of /etc, which is where a machine keeps its secrets.
_CONFIGURATION = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "fonts", "java*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "ca-certificates"),
    *("mime.types", "protocols", "services", "python3*"),
)
_OWN_FILES = {
    "/etc/passwd": "flowcage:x:1000:1000::/workspace/home:/bin/sh\n",
    "/etc/group": "flowcage:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost workspace\n::1 localhost\n",
}
_STANDARD_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_DENO = "/opt/flowcage/deno"
_NOBODY = "65534"
_SECONDS = 60
_EXIT_SECONDS = 1


class BubblewrapWorkspace(Backend):
    """A copy of `folder` for each run, which sees this machine's programs, and what `read_only` adds, read-only."""

    read_only: tuple[AbsolutePath, ...] = ()

    if TYPE_CHECKING:
        # Otherwise type checkers derive a signature from the fields, in which `folder` cannot be positional.
        def __init__(self, folder: str | os.PathLike[str] = ".", **settings: Any) -> None: ...

    def instance(self) -> WorkspaceInstance:
        return _BubblewrapInstance(self)


def _visible_paths(settings: BubblewrapWorkspace) -> list[Path]:
    for path in settings.read_only:
        if not path.exists():
            raise misconfigured(f"the workspace's read_only names {path}, which does not exist")
        if path.resolve() == Path("/") or any(Path(place).is_relative_to(path) for place in ("/proc", "/dev", "/tmp")):
            raise misconfigured(f"the workspace's read_only cannot hold {path}; name the folders that are needed")
        refuse_home(path, "read_only")
    # This interpreter runs the supervisor.
    python = (_python(), sysconfig.get_path("stdlib"), sysconfig.get_config_var("LIBDIR"))
    etc = (path for pattern in _CONFIGURATION for path in Path("/etc").glob(pattern))
    wanted = {path for path in map(Path, (*_PROGRAMS, *etc, *filter(None, python))) if path.exists()}
    wanted |= set(settings.read_only)
    return sorted(path for path in wanted if path in settings.read_only or wanted.isdisjoint(path.parents))


def _python() -> str:
    return os.path.realpath(sys.executable)


def _command(settings: BubblewrapWorkspace, own_files: dict[str, int]) -> list[str]:
    bwrap = shutil.which("bwrap")
    if sys.platform != "linux" or bwrap is None:
        raise unavailable(
            "BubblewrapWorkspace (--shell) needs Linux and bubblewrap: install the package `bubblewrap`, "
            "or use DockerWorkspace (--shell-image IMAGE)"
        )
    visible, sizes, folder = _visible_paths(settings), file_systems(settings), settings.folder.resolve()
    # The original folder is hidden even if it lies inside a visible path, as /usr/src/app does.
    hidden = [path / folder.relative_to(path.resolve()) for path in visible if folder.is_relative_to(path.resolve())]
    mounts = [(path, ["--ro-bind", str(path), str(path)]) for path in visible]
    mounts += [(path, ["--tmpfs", str(path)]) for path in hidden]
    binds = [word for _, words in sorted(mounts, key=lambda mount: mount[0]) for word in words]
    binds += [word for path in hidden for word in ("--remount-ro", str(path))]
    deno = find_deno_bin() if settings.allow_hosts else None
    search = [entry for entry in os.get_exec_path() if any(Path(entry).is_relative_to(path) for path in visible)]
    search = [*(str(path / "bin") for path in settings.read_only if (path / "bin").is_dir()), *search, *_STANDARD_PATH]
    cpus = list(os.sched_getaffinity(0))
    limits = {
        "memory": settings.memory_mb * MIB,
        "processes": settings.processes + SPARE_PROCESSES,
        "cpus": random.sample(cpus, min(settings.cpus, len(cpus))),
        "file_systems": list(sizes),
    }
    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--new-session", "--as-pid-1"]
    command += ["--uid", "1000", "--gid", "1000", "--hostname", "workspace", "--cap-drop", "ALL", "--clearenv"]
    command += ["--setenv", "PATH", ":".join(dict.fromkeys(search)), "--proc", "/proc", "--dev", "/dev"]
    command += [word for place, size in sizes.items() for word in ("--size", str(size), "--tmpfs", place)]
    command += [*binds, *(("--ro-bind", deno, _DENO) if deno else ())]
    command += [word for path, file in own_files.items() for word in ("--ro-bind-data", str(file), path)]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
    command += [_python(), "-I", "-S", "-c", Path(__file__).with_name("supervisor.py").read_text(), json.dumps(limits)]
    if os.getuid() != 0:
        return command
    # Root would keep its rights over the machine's files, and be exempt from the process limit. So the user `nobody`
    # runs bubblewrap, inside an outer set of mounts that makes the same paths reachable for that user.
    reach = [*map(str, visible), bwrap, *filter(None, [deno])]
    return [
        *(bwrap, "--bind", "/proc", "/proc", "--dev-bind", "/dev", "/dev", "--dir", "/tmp"),
        *(word for path in reach for word in ("--dir", str(Path(path).parent), "--ro-bind", path, path)),
        *("setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", *command),
    ]


class _BubblewrapInstance(WorkspaceInstance):
    def __init__(self, settings: BubblewrapWorkspace) -> None:
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self._socket: socket.socket | None = None
        self._stderr = b""

    async def start(self) -> None:
        with ExitStack() as stack:
            files = {path: _readable(text, stack) for path, text in _OWN_FILES.items()}
            command = _command(self._settings, files)
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.setblocking(False)
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=stack.enter_context(theirs).fileno(),
                stdout=DEVNULL,
                stderr=PIPE,
                pass_fds=list(files.values()),
                env={"PATH": os.pathsep.join(_STANDARD_PATH)},
                cwd="/",
                start_new_session=True,
            )
        with suppress(OSError), anyio.move_on_after(_SECONDS):
            if await asyncio.get_running_loop().sock_recv(self._socket, 16):
                return
        cause = await self.diagnose() or "it was killed"
        raise unavailable(
            f"bubblewrap could not start the workspace ({cause}). It must be version 0.8 or "
            "later, and needs user namespaces, which Ubuntu 24.04 and most containers restrict: allow them for bwrap, "
            "or use DockerWorkspace (--shell-image IMAGE)"
        )

    async def diagnose(self) -> str | None:
        """Return the stderr of bubblewrap and the supervisor, once they have exited."""
        if self._process is not None and self._process.stderr is not None:
            with anyio.move_on_after(_EXIT_SECONDS):
                await self._process.wait()
                self._stderr += await self._process.stderr.read(4096)
        return one_line(self._stderr.decode(errors="replace").strip()[-500:], 500) or None

    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        assert self._socket is not None
        (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = os.pipe(), os.pipe(), os.pipe()
        stream = _Pipes(to_stdin, {from_stdout: STDOUT, from_stderr: STDERR}, receiver)
        try:
            for end in (stdin, stdout, stderr):
                # Otherwise only the host's user could open /dev/stderr.
                os.fchmod(end, 0o666)
            socket.send_fds(self._socket, [json.dumps(arguments).encode()], [stdin, stdout, stderr])
        except OSError:
            stream.close()
            raise died(await self.diagnose() or "it was killed") from None
        finally:
            for end in (stdin, stdout, stderr):
                os.close(end)
        return stream

    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        return await self.spawn([_DENO, *arguments], receiver)

    async def destroy(self) -> None:
        if self._socket is not None:
            # A fork of the host may hold the socket too, so closing alone would not do.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        if self._process is not None:
            try:
                await asyncio.wait_for(self._process.wait(), _SECONDS)
            except TimeoutError:
                with suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)


def _readable(text: str, stack: ExitStack) -> int:
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    os.write(writing, text.encode())
    os.close(writing)
    return reading


class _Pipes(Stream):
    def __init__(self, stdin: int, outputs: dict[int, int], receiver: Receiver) -> None:
        self._loop = asyncio.get_running_loop()
        self._stdin: int | None = stdin
        self._outputs = outputs
        self._receiver = receiver
        self._writing = asyncio.Lock()
        self._writable = asyncio.Event()
        for end in (stdin, *outputs):
            os.set_blocking(end, False)
        for end in outputs:
            self._loop.add_reader(end, self._read, end)

    def _read(self, end: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(end, MIB):
                self._receiver.received(self._outputs[end], data)
            else:
                self._end_output(end)
                if not self._outputs:
                    self.close()

    def _end_output(self, end: int) -> None:
        self._loop.remove_reader(end)
        os.close(end)
        del self._outputs[end]

    async def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        async with self._writing:
            while rest:
                if self._stdin is None:
                    raise BrokenPipeError
                try:
                    rest = rest[os.write(self._stdin, rest) :]
                except BlockingIOError:
                    self._writable.clear()
                    self._loop.add_writer(self._stdin, self._wake_writer)
                    await self._writable.wait()

    def _wake_writer(self) -> None:
        if self._stdin is not None:
            self._loop.remove_writer(self._stdin)
        self._writable.set()

    def close(self) -> None:
        if self._stdin is not None:
            self._wake_writer()
            os.close(self._stdin)
            self._stdin = None
            for end in list(self._outputs):
                self._end_output(end)
            self._receiver.ended()
