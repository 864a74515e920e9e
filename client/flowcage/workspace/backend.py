"""What the kinds of workspace have in common."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from pydantic import field_validator

from flowcage.seam.spool import Spool
from flowcage.seam.workspace import RunLink, Warn, Workspace, WorkspaceCopy
from flowcage.workspace.allowlist import Allowlist
from flowcage.workspace.capture import capture
from flowcage.workspace.copy import LiveCopy
from flowcage.workspace.disk import DISK_NAME, Disk
from flowcage.workspace.disks import remove_disk


class Backend(Workspace):
    @field_validator("allow_hosts")
    @classmethod
    def _well_formed(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        Allowlist(entries)
        return entries

    @abstractmethod
    def disk(self, name: str) -> Disk: ...

    async def prune(self) -> list[str]:
        """Only the store knows whether the disk of a stored run is still needed, so those stay."""
        removed = []
        for address in await self.disks():
            if (name := DISK_NAME.fullmatch(address["name"])) and name["run"] is None:
                await remove_disk(address)
                removed.append(address["name"])
        return removed

    async def capture(self) -> Spool:
        return await capture(self)

    def open(
        self, base: Callable[[], Awaitable[Spool]], snapshots: Sequence[bytes], warn: Warn, run: RunLink | None = None
    ) -> WorkspaceCopy:
        return LiveCopy(self, self.disk, base, snapshots, warn, run or RunLink())
