"""`DockerWorkspace`: locked containers of the user's image."""

import os
from typing import TYPE_CHECKING, Any

from pydantic import Field

from flowcage.sandbox.docker import DockerSandbox
from flowcage.sandbox.docker.daemon import connect
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.backend import Backend
from flowcage.workspace.disk import Disk
from flowcage.workspace.docker import volumes
from flowcage.workspace.docker.connection import DAEMON_TIMEOUT, DockerOptions
from flowcage.workspace.docker.disk import DockerDisk


class DockerWorkspace(Backend):
    """A copy of `folder` for each run, in containers of `image`, which needs `sh`, `git` and coreutils.

    `runtime` names an OCI runtime that the daemon knows. `daemon_timeout` bounds each request, in seconds.
    """

    image: str = Field(min_length=1)
    runtime: str | None = None
    daemon_timeout: float = Field(default=DAEMON_TIMEOUT, gt=0, allow_inf_nan=False)

    if TYPE_CHECKING:
        # Otherwise type checkers derive a signature from the fields, in which `folder` cannot be positional.
        def __init__(self, folder: str | os.PathLike[str] = ".", *, image: str, **settings: Any) -> None: ...

    def disk(self, name: str) -> Disk:
        return DockerDisk(name, self, DockerOptions(self.image, self.runtime, self.daemon_timeout))

    async def disks(self) -> list[DiskAddress]:
        def find() -> list[str]:
            with connect(self.daemon_timeout) as api:
                return volumes.released_disks(api)

        return [volumes.disk_address(name) for name in await in_thread("prune", find, abandon=True)]

    async def prune(self) -> list[str]:
        # Its containers carry the same labels as a script's.
        return await DockerSandbox(daemon_timeout=self.daemon_timeout).prune() + await super().prune()
