"""A run's disk on Docker: a named volume for each part, so that it works with a remote daemon too."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import PurePosixPath

import anyio
import docker

from flowcage.sandbox.docker.hardening import verify_daemon
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError
from flowcage.seam.workspace import DiskAddress, Workspace
from flowcage.workspace import layout
from flowcage.workspace.disk import Disk
from flowcage.workspace.docker import volumes
from flowcage.workspace.docker.connection import Connection, DockerOptions, open_connection
from flowcage.workspace.docker.containers import Container, locked_config, warn_of_leftovers
from flowcage.workspace.docker.image import Image, find_image
from flowcage.workspace.docker.instance import DockerInstance, PreparedView
from flowcage.workspace.docker.seeding import ETC, PARTS, seed
from flowcage.workspace.instance import Collector, WorkspaceInstance, counted_bytes, died
from flowcage.workspace.layout import CHECKOUT, Mount

_NO_DU = "no du"
_MEASURE = ("sh", "-c", f"if command -v du >/dev/null; then LC_ALL=C du -skc {PARTS} 2>&1; else echo {_NO_DU}; fi")
_MEASURE_SECONDS = 20


class DockerDisk(Disk):
    def __init__(self, name: str, settings: Workspace, options: DockerOptions) -> None:
        super().__init__(name)
        self._settings = settings
        self._options = options
        self._connection: Connection | None = None
        self._image: Image | None = None
        self._etc = f"{volumes.ETC_PREFIX}{secrets.token_hex(4)}"
        self._parts: set[str] = set()
        """The parts that exist and have been seeded."""
        self._folders: dict[str, str] = {}
        """Where each view last had the project."""
        self._checkout: DockerInstance | None = None
        self._sweeping: asyncio.Task[None] | None = None
        # A volume cannot be removed while the container that measures it has it mounted.
        self._measuring = asyncio.Lock()
        self._has_du = True

    @property
    def address(self) -> DiskAddress:
        return volumes.disk_address(self.name)

    def _connected(self) -> Connection:
        if self._connection is None:
            raise died("its disk was closed")
        return self._connection

    async def _connect(self) -> Connection:
        self._connection = self._connection or await open_connection(self._options.daemon_timeout)
        return self._connection

    @property
    def version(self) -> str:
        return self._image.id if self._image else ""

    async def _checked_image(self) -> Image:
        if self._image is None:
            connection, name = self._connected(), self._options.image
            verify_daemon(connection.info)
            self._image = await connection.request(f"look up the image {name}", lambda api: find_image(api, name))
        return self._image

    async def create(self) -> None:
        connection = await self._connect()
        await self._checked_image()
        await connection.request(
            "create a volume", lambda _: volumes.create_part(connection, self.name, self._etc, self.user)
        )
        self._sweeping = asyncio.create_task(self._sweep(connection))

    @staticmethod
    async def _sweep(connection: Connection) -> None:
        try:
            await connection.request("remove the disks of killed hosts", volumes.sweep, "prune")
        except WorkflowError as error:
            warn_of_leftovers(error)

    async def reopen(self) -> bool:
        # The image is checked only when a view starts, since a disk may be reopened just to be deleted.
        connection = await self._connect()

        def take_up(api: docker.APIClient) -> set[str]:
            found = volumes.find_parts(api, self.name)
            if not found >= {*layout.SHARED_PARTS, *layout.own_parts(CHECKOUT)}:
                volumes.remove_all(api, self.name)
                return set()
            volumes.create_part(connection, self.name, self._etc, self.user)
            # A killed host leaves its /etc, and perhaps a container that it never started.
            stale = {part for part in found if part.startswith(volumes.ETC_PREFIX)}
            if stale:
                volumes.remove_containers(api, self.name)
                volumes.remove_parts(api, self.name, stale - {self._etc})
            return found - stale

        self._parts = await connection.request("take up the workspace's volumes", take_up)
        return bool(self._parts)

    def instance(self, view: str, folder: str) -> WorkspaceInstance:
        instance = DockerInstance(view, folder, self._settings, self._options, self._prepare)
        if view == CHECKOUT:
            self._checkout = instance
        return instance

    async def _prepare(self, view: str, folder: str) -> PreparedView:
        connection, image = self._connected(), await self._checked_image()
        mounts = [Mount(self._etc, ETC, writable=False), *layout.mounts(view, folder)]
        mounts.sort(key=lambda mount: PurePosixPath(mount.path).parts)
        new = {mount.part for mount in mounts} - self._parts
        # A project that has moved needs its mount point in parts that exist already.
        has_moved = self._folders.get(view, folder) != folder
        to_seed = new | ({self._etc, *layout.own_parts(view)} if has_moved else set())

        def create(_: docker.APIClient) -> None:
            for part in new - {self._etc}:
                volumes.create_part(connection, self.name, part, self.user)
            seed(connection, self.name, self.user, image.id, mounts, to_seed)

        if to_seed:
            await connection.request("prepare the workspace's volumes", create, "workspace-start")
        self._parts |= new
        self._folders[view] = folder
        return PreparedView(connection, self.name, self.user, image, mounts)

    async def remove_view(self, view: str) -> None:
        parts = layout.own_parts(view)
        async with self._measuring:
            self._parts -= set(parts)
            self._folders.pop(view, None)
            await self._connected().request(
                "remove a worktree's volumes", lambda api: volumes.remove_parts(api, self.name, parts), "remove"
            )

    async def free_bytes(self) -> int:
        if self._checkout is None:
            raise died("its container is not running")
        return await self._checkout.free_bytes()

    async def used_bytes(self) -> int | None:
        """Count in a container of its own. In a view, a command could stop `du` or write its answer."""
        if not self._has_du:
            return None
        image, output = await self._checked_image(), Collector()
        async with self._measuring:
            mounts = [Mount(part, f"{PARTS}/{part}", writable=False) for part in sorted(self._parts - {self._etc})]
            config = locked_config(self.name, image.id, self._options.runtime, _MEASURE, mounts)
            config["User"] = f"{self.user}:{self.user}"
            container = Container(self._connected(), "measure", pool="workspace")
            try:
                # The caller falls back on free space, and a daemon that is gone shows in the next command.
                with suppress(WorkflowError):
                    await container.start(config, output)
                    with anyio.move_on_after(_MEASURE_SECONDS):
                        await output.finished.wait()
            finally:
                await container.remove()
        self._has_du = str(output.stdout).strip() != _NO_DU
        return counted_bytes(str(output.stdout))

    async def aclose(self, *, keep: bool) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await uninterrupted(self._close(connection, keep))

    async def _close(self, connection: Connection, keep: bool) -> None:
        def remove(api: docker.APIClient) -> None:
            if keep:
                volumes.remove_parts(api, self.name, [self._etc])
            else:
                volumes.remove_all(api, self.name)

        with connection.api:
            try:
                await connection.request("remove the workspace's volumes", remove, "remove")
            except WorkflowError as error:
                warn_of_leftovers(error)
            if self._sweeping is not None:
                await self._sweeping
