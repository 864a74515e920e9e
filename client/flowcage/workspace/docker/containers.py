"""Configuring, starting and removing a workspace's locked containers."""

import logging
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import anyio
import docker

from flowcage.sandbox.docker.attach import attach
from flowcage.sandbox.docker.daemon import explained
from flowcage.sandbox.docker.hardening import adapt_to_daemon, container_config, kernel_to_compare
from flowcage.sandbox.docker.instance import create_container, remove_container
from flowcage.sandbox.docker.self_report import SelfReport, reporting
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits
from flowcage.workspace.docker.connection import Connection
from flowcage.workspace.docker.streams import Attached, ReportReader
from flowcage.workspace.docker.volumes import ETC_PREFIX, disk_labels, volume_name
from flowcage.workspace.instance import Receiver, Stream, died
from flowcage.workspace.layout import Mount


def locked_config(
    disk: str, image: str, runtime: str | None, entrypoint: Sequence[str], mounts: Sequence[Mount] = ()
) -> dict[str, Any]:
    """Return a runner's container config with these mounts. It removes itself, so a killed host leaves no container."""
    config = container_config(image, Limits(), runtime)
    host_config = config["HostConfig"]
    host_config |= {"AutoRemove": True, "Mounts": [_volume_mount(disk, mount) for mount in mounts]}
    for mount in mounts:
        host_config["Tmpfs"].pop(mount.path, None)
    return config | {"Entrypoint": reporting(entrypoint, "sh"), "Labels": disk_labels(disk), "WorkingDir": "/"}


def _volume_mount(disk: str, mount: Mount) -> dict[str, Any]:
    return {
        "Type": "volume",
        "Source": volume_name(disk, mount.part),
        "Target": mount.path,
        "ReadOnly": not mount.writable,
        # Otherwise the daemon fills an empty volume with what the image has at that path.
        "VolumeOptions": {"NoCopy": not mount.part.startswith(ETC_PREFIX)},
    }


def warn_of_leftovers(error: WorkflowError) -> None:
    logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)


class Container:
    """One container. Whoever calls `start` must call `remove`, even if the start fails."""

    report: SelfReport
    """What it said of itself as it started."""

    def __init__(self, connection: Connection, role: str, pool: str = "workspace-start") -> None:
        # The name is chosen here, so that the container can be removed even if the create request times out.
        self.name = f"flowcage-{role}-{secrets.token_hex(8)}"
        self._connection = connection
        self._pool = pool
        self._stream: Stream | None = None
        self._may_exist = False
        self._is_removed = False

    async def start(self, config: dict[str, Any], receiver: Receiver, may_write: Collection[str] = ()) -> Stream:
        connection, api = self._connection, self._connection.api
        config, reader = adapt_to_daemon(config, connection.info), ReportReader(receiver)
        self._may_exist = True
        await connection.request(
            "create the workspace's container", lambda api: create_container(api, self.name, config), self._pool
        )
        if self._is_removed:
            await self._remove()
            raise died("its container was removed")
        with explained("attach to the workspace's container"), anyio.fail_after(api.timeout):
            stream = self._stream = Attached(*await attach(api, self.name), reader)
        try:
            await connection.request("start the workspace's container", lambda api: api.start(self.name), self._pool)
            with explained("pass on the workspace's output"), anyio.fail_after(api.timeout):
                self.report = SelfReport(await reader.text(), kernel_to_compare(config, connection.info))
            self.report.verify(may_write)
        except BaseException:
            stream.close()
            raise
        return stream

    async def remove(self) -> None:
        """Takes bounded time, is safe to repeat, and raises nothing but a cancellation."""
        self._is_removed = True
        try:
            if self._may_exist:
                await self._remove()
        finally:
            self._may_exist = False
            if self._stream is not None:
                self._stream.close()

    async def _remove(self) -> None:
        def remove(api: docker.APIClient) -> None:
            remove_container(api, self.name)
            # If the container is already removing itself, `remove_container` has returned early.
            with suppress(docker.errors.DockerException, OSError):
                api.wait(self.name, timeout=api.timeout, condition="removed")

        try:
            await self._connection.request("remove the workspace's container", remove, "remove")
        except WorkflowError as error:
            warn_of_leftovers(error)
