"""One view's namespaces, and the supervisor that starts programs in them."""

import asyncio
import os
import random
import shutil
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE

import anyio
from deno import find_deno_bin

from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.text import one_line
from flowcage.seam.workspace import Workspace
from flowcage.workspace.bubblewrap.contents import Contents
from flowcage.workspace.bubblewrap.namespace import STANDARD_PATH, USER, Namespace, find_bwrap, python
from flowcage.workspace.bubblewrap.pipes import Pipes
from flowcage.workspace.instance import SPARE_PROCESSES, STDERR, STDOUT, Receiver, Stream, WorkspaceInstance, died
from flowcage.workspace.layout import SHARED_MEMORY, accounts, shared_memory_bytes

_HOSTS = {"/etc/hosts": "127.0.0.1 localhost workspace\n::1 localhost\n"}
_DENO = "/flowcage/deno"
_SECONDS = 60
_EXIT_SECONDS = 1
APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_APPARMOR_RECIPE = (
    "AppArmor restricts user namespaces here, as Ubuntu 24.04 does. Allow them for bubblewrap with: "
    "echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap "
    "&& sudo apparmor_parser -r /etc/apparmor.d/bwrap"
)


@cache
def _supervisor() -> str:
    return Path(__file__).with_name("supervisor.py").read_text()


class BubblewrapInstance(WorkspaceInstance):
    def __init__(self, view: str, folder: str, settings: Workspace, namespace: Namespace, contents: Contents) -> None:
        super().__init__(view, folder)
        self._settings = settings
        self._namespace = namespace
        self._contents = contents
        self._process: asyncio.subprocess.Process | None = None
        self._socket: socket.socket | None = None
        self._stderr = b""

    def _command(self, files: dict[str, int]) -> list[str]:
        settings, namespace = self._settings, self._namespace
        namespace.add(SHARED_MEMORY, "--size", str(shared_memory_bytes(settings)), "--tmpfs")
        if settings.needs_relay:
            namespace.show(Path(find_deno_bin()), _DENO)
        for path, file in files.items():
            namespace.add(path, "--ro-bind-data", str(file))
        cpus = list(os.sched_getaffinity(0))
        limits = [settings.memory_mb * MIB, settings.processes + SPARE_PROCESSES]
        limits += random.sample(cpus, min(settings.cpus, len(cpus)))
        variables = [word for name, value in self._contents.env.items() for word in ("--setenv", name, value)]
        program = [python(), "-I", "-S", "-c", _supervisor(), *map(str, limits)]
        return namespace.command(["--as-pid-1", *variables], program)

    async def _launch(self) -> socket.socket:
        with ExitStack() as stack:
            # Codex runs its commands in the user's shell, and models write for bash.
            shell = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
            texts = self._contents.files | accounts(USER, shell) | _HOSTS
            files = {path: _readable(text, stack) for path, text in texts.items()}
            command = self._command(files)
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.setblocking(False)
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=stack.enter_context(theirs).fileno(),
                stdout=DEVNULL,
                stderr=PIPE,
                pass_fds=list(files.values()),
                env={"PATH": os.pathsep.join(STANDARD_PATH)},
                cwd="/",
                start_new_session=True,
            )
        return self._socket

    async def start(self) -> None:
        # If it were cancelled, asyncio would wait for a supervisor that ends only when `destroy` closes its socket.
        ours = await uninterrupted(self._launch())
        with suppress(OSError), anyio.move_on_after(_SECONDS):
            if await asyncio.get_running_loop().sock_recv(ours, 16):
                return
        cause = await self.diagnose() or "it was killed"
        fix = "It must be version 0.8 or later, and needs user namespaces, which most containers restrict"
        with suppress(OSError):
            if APPARMOR_SWITCH.read_text().strip() == "1":
                fix = _APPARMOR_RECIPE.format(bwrap=os.path.realpath(find_bwrap()))
        raise unavailable(
            f"bubblewrap could not start the workspace ({cause}). {fix}. Or use DockerWorkspace (--shell-image IMAGE)"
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
        stream = Pipes(to_stdin, {from_stdout: STDOUT, from_stderr: STDERR}, receiver)
        try:
            for end in (stdin, stdout, stderr):
                # Otherwise only the host's user could open /dev/stderr.
                os.fchmod(end, 0o666)
            socket.send_fds(self._socket, [b"\0".join(map(os.fsencode, arguments))], [stdin, stdout, stderr])
        except OSError:
            stream.close()
            raise died(await self.diagnose() or "it was killed") from None
        finally:
            for end in (stdin, stdout, stderr):
                os.close(end)
        return stream

    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        # It would otherwise keep a cache in the commands' home.
        return await self.spawn(["env", "DENO_DIR=/dev/null/deno", _DENO, *arguments], receiver)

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
    file = os.memfd_create("flowcage")
    stack.callback(os.close, file)
    os.pwrite(file, os.fsencode(text), 0)
    return file
