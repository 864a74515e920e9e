"""`BubblewrapWorkspace`."""

import os
from typing import TYPE_CHECKING, Any, Self

from anyio.to_thread import run_sync

from flowcage.seam.temporary import sweep_folder
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.backend import Backend
from flowcage.workspace.bubblewrap.disk import LocalDisk, disks_folder, unheld_disks
from flowcage.workspace.bubblewrap.settings import BubblewrapSettings
from flowcage.workspace.disk import Disk


class BubblewrapWorkspace(Backend, BubblewrapSettings):
    """A copy of `folder` for each run, which sees this machine's programs and what `read_only` adds.

    Unless `toolchains` is false, it also gets the project's dependencies, and the toolchains that they lead to.
    """

    shares_memory = True

    if TYPE_CHECKING:
        # Otherwise type checkers derive a signature from the fields, in which `folder` cannot be positional.
        def __init__(self, folder: str | os.PathLike[str] = ".", **settings: Any) -> None: ...

    def for_tenants(self) -> Self:
        return self if "toolchains" in self.model_fields_set else self.model_copy(update={"toolchains": False})

    def disk(self, name: str) -> Disk:
        return LocalDisk(name, self)

    async def prune(self) -> list[str]:
        return [*await run_sync(sweep_folder, disks_folder()), *await super().prune()]

    async def disks(self) -> list[DiskAddress]:
        return await run_sync(unheld_disks)
