"""What the kinds of workspace have in common."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from pydantic import field_validator

from flowcage.seam.workspace import Warn, Workspace, WorkspaceCopy
from flowcage.workspace.allowlist import Allowlist
from flowcage.workspace.capture import capture
from flowcage.workspace.copy import LiveCopy
from flowcage.workspace.instance import WorkspaceInstance


class Backend(Workspace):
    @field_validator("allow_hosts")
    @classmethod
    def _well_formed(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        Allowlist(entries)
        return entries

    @abstractmethod
    def instance(self) -> WorkspaceInstance:
        """Return a new instance, not yet started."""

    async def capture(self) -> bytes:
        return await capture(self)

    def open(self, base: Callable[[], Awaitable[bytes]], snapshots: Sequence[bytes], warn: Warn) -> WorkspaceCopy:
        return LiveCopy(self, self.instance(), base, snapshots, warn)
