"""One view: a locked container of the user's image, and the relay's container beside it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import docker

from flowcage.sandbox.docker import build_image
from flowcage.sandbox.docker.attach import out_of_memory, start_exec
from flowcage.sandbox.docker.daemon import explained
from flowcage.sandbox.docker.hardening import CPU_PERIOD
from flowcage.sandbox.runner import DENO
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.limits import MIB
from flowcage.seam.workspace import Workspace
from flowcage.workspace.docker.connection import Connection, DockerOptions
from flowcage.workspace.docker.containers import Container, locked_config
from flowcage.workspace.docker.first_process import FIRST_PROCESS, FreeSpace
from flowcage.workspace.docker.image import Image
from flowcage.workspace.docker.seeding import path_for_podman
from flowcage.workspace.docker.streams import Attached
from flowcage.workspace.instance import SPARE_PROCESSES, Receiver, Stream, WorkspaceInstance, died
from flowcage.workspace.layout import SHARED_MEMORY, Mount, shared_memory_bytes

# Podman requires detach keys for every exec, and its default pair would occur in binary input. So use a long sequence.
_DETACH_KEYS = ",".join(f"ctrl-{key}" for key in "_^]_qz^x_]k^")
_OOM_EVENT_SECONDS = 3
# Each runtime words this error differently.
_NO_SHELL = re.compile(r'"sh": executable file not found|executable (file )?["`]sh["`]')


class PreparedView(NamedTuple):
    """What a view's container needs from its disk."""

    connection: Connection
    disk: str
    user: int
    image: Image
    mounts: list[Mount]


class DockerInstance(WorkspaceInstance):
    _prepared: PreparedView

    def __init__(
        self,
        view: str,
        folder: str,
        settings: Workspace,
        options: DockerOptions,
        prepare: Callable[[str, str], Awaitable[PreparedView]],
    ) -> None:
        super().__init__(view, folder)
        self._settings = settings
        self._options = options
        self._prepare = prepare
        self._containers: list[Container] = []
        """The view's own, then its relays."""
        self._main_stream: Stream | None = None
        self._free_space = FreeSpace()
        self._command_variables: dict[str, str] = {}
        self._memory_watch: asyncio.Task[None] | None = None
        self._out_of_memory = False
        self._is_destroyed = False

    def _new_container(self, role: str) -> Container:
        self._check_alive()
        self._containers.append(Container(self._prepared.connection, role))
        return self._containers[-1]

    def _check_alive(self) -> None:
        if self._is_destroyed:
            raise died("its container was removed")

    async def start(self) -> None:
        settings = self._settings
        connection, disk, _, image, mounts = self._prepared = await self._prepare(self.view, self.folder)
        self.image_folder = image.folder
        writable = [SHARED_MEMORY, *(mount.path for mount in mounts if mount.writable)]
        # The first process must not run what a command wrote, as it would if PATH led into the project.
        own_variables = image.variables_without(writable)
        self._command_variables = {name: image.variables[name] for name in own_variables}
        config = locked_config(disk, image.id, self._options.runtime, FIRST_PROCESS, mounts)
        if connection.is_podman:
            for mount in config["HostConfig"]["Mounts"]:
                mount["Target"] = path_for_podman(mount["Target"])
        # With NetworkDisabled there is no /etc/hosts, and so no `localhost`. The network's mode is still `none`.
        config |= {"NetworkDisabled": False, "Env": [f"{name}={value}" for name, value in own_variables.items()]}
        config["HostConfig"] |= {
            "Memory": settings.memory_mb * MIB,
            "MemorySwap": settings.memory_mb * MIB,
            "PidsLimit": settings.processes + SPARE_PROCESSES,
            "CpuQuota": settings.cpus * CPU_PERIOD,
        }
        size = shared_memory_bytes(settings)
        config["HostConfig"]["Tmpfs"][SHARED_MEMORY] = f"rw,exec,nosuid,nodev,mode=1777,size={size}"
        container = self._new_container("workspace")
        try:
            self._main_stream = await container.start(config, self._free_space, writable)
        except WorkflowError as error:
            if _NO_SHELL.search(error.message):
                name = self._options.image
                raise unavailable(f"the image {name!r} has no sh: a workspace needs sh and git") from None
            raise
        if container.report.has_own_kernel and not self._is_destroyed:
            self._memory_watch = asyncio.create_task(self._watch_memory(container))

    async def _watch_memory(self, container: Container) -> None:
        """Remove the container after an OOM kill. The kernel kills a part of gVisor itself, and the rest may hang."""
        if await out_of_memory(self._prepared.connection.api, container.name):
            self._out_of_memory = True
            await container.remove()

    async def free_bytes(self) -> int:
        space, has_answered = self._free_space, False
        if self._main_stream is not None:
            with anyio.move_on_after(self._options.daemon_timeout), suppress(OSError):
                has_answered = await space.refresh(self._main_stream)
        if not has_answered:
            raise died(await self.diagnose() or "its container has stopped")
        if space.bytes is None:
            raise unavailable(
                f"`stat -f` fails in the image {self._options.image!r}, so disk_mb cannot be enforced: "
                "it needs sh, git and coreutils or BusyBox"
            )
        return space.bytes

    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        def create(api: docker.APIClient) -> Any:
            return api.exec_create(
                self._containers[0].name,
                list(arguments),
                stdin=True,
                user=f"{self._prepared.user}:{self._prepared.user}",
                environment=self._command_variables or None,
                detach_keys=_DETACH_KEYS,
            )

        self._check_alive()
        connection = self._prepared.connection
        try:
            created = await connection.request("run a command", create)
            with explained("run a command"), anyio.fail_after(connection.api.timeout):
                return Attached(*await start_exec(connection.api, created["Id"]), receiver)
        except WorkflowError as error:
            raise died(await self.diagnose() or error.message) from None

    async def diagnose(self) -> str | None:
        if self._memory_watch is not None:
            # The daemon may report the kill only after it has refused a request.
            await asyncio.wait([self._memory_watch], timeout=_OOM_EVENT_SECONDS)
        if self._out_of_memory:
            return f"its commands used more than memory_mb ({self._settings.memory_mb}); raise that setting"
        return None

    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start Deno in a second container on the same network, since the user's image may have no Deno."""
        self._check_alive()
        connection, own = self._prepared.connection, self._containers[0]
        if own.report.has_own_kernel:
            raise unavailable(
                "allow_hosts needs two containers on one loopback, and so does an agent's way to its model. A runtime "
                "with a kernel of its own, such as gVisor, does not allow that: put what the workspace needs into its "
                "image, or use another runtime"
            )
        image = await in_thread("prepare", build_image, abandon=True)
        config = locked_config(self._prepared.disk, image, self._options.runtime, [DENO, *arguments])
        found = await connection.request("find the workspace", lambda api: api.inspect_container(own.name))
        config["NetworkDisabled"] = False
        # Podman would not let a container remove itself while another names it.
        config["HostConfig"]["NetworkMode"] = (
            f"ns:/proc/{found['State']['Pid']}/ns/net" if connection.is_podman else f"container:{found['Id']}"
        )
        return await self._new_container("relay").start(config, receiver)

    async def destroy(self) -> None:
        self._is_destroyed = True
        if self._memory_watch is not None:
            self._memory_watch.cancel()
        await uninterrupted(self._remove_containers())

    async def _remove_containers(self) -> None:
        for container in reversed(self._containers):
            await container.remove()
