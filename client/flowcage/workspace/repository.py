"""Making the project's repository inside a workspace, from a run's base. The git commands are in repository.sh."""

from typing import Protocol

from flowcage.seam.spool import Spool
from flowcage.workspace.blobs import Base

_ACTION = "copy the folder into the workspace"


class Call(Protocol):
    """Runs a function of the shell library in the checkout's view, and returns what it printed."""

    async def __call__(self, action: str, *words: str, stdin: bytes | Spool = b"") -> str: ...


async def create_repository(call: Call, base: Base, body: Spool) -> None:
    """Create both repositories on a new disk, with the base's objects and no refs."""
    await call(_ACTION, "create", base.object_format, stdin="\n".join(base.shallow).encode())
    await call(_ACTION, "add_base", "pack", stdin=body.part(0, base.pack_bytes))
    await call(_ACTION, "add_base", "idx", stdin=body.part(base.pack_bytes))


async def finish_checkout(call: Call, base: Base) -> None:
    """Add what the checkout has besides the files of its tree."""
