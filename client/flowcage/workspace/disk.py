"""What each kind of workspace must implement for a run's files: a disk that outlasts the programs that use it."""

import re
import secrets
import zlib
from abc import ABC, abstractmethod

from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.instance import WorkspaceInstance

DISK_NAME = re.compile(r"(?:(?P<store>[0-9a-f]{8})-(?P<run>[0-9a-f]{16})-)?[0-9a-f]{12}")
"""A stored run's disk is named after its store and its id, so that `prune` can ask whether it is still needed."""


def new_disk_name(owner: str | None) -> str:
    return "-".join(filter(None, (owner, secrets.token_hex(6))))


class Disk(ABC):
    """The parts in `layout.mounts`, for one run. Making the object does no I/O.

    A part is empty when it is first mounted, and its top folder belongs to the workspace's user.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    @abstractmethod
    def address(self) -> DiskAddress:
        """What `disks.remove_disk` needs to find it, with no settings. It is stored, so it holds no secret."""

    @property
    def user(self) -> int:
        """A user id of its own, since the kernel counts a user's processes across containers and pods."""
        return 20_000 + zlib.crc32(self.name.encode()) % 40_000

    @property
    def version(self) -> str:
        """Changes with the image or the dependencies that it has."""
        return ""

    @abstractmethod
    async def create(self) -> str | None:
        """Make it, or raise `SANDBOX_UNAVAILABLE`. Returns a line for the user about what it shows of the host."""

    @abstractmethod
    async def reopen(self) -> bool:
        """Take it up after a wait. Returns false if it is not here."""

    @abstractmethod
    def instance(self, view: str, folder: str) -> WorkspaceInstance:
        """Return a new instance with `layout.mounts(view, folder)`, not yet started. A view has one at a time.

        The checkout's instance is running whenever a worktree's is.
        """

    async def match_times(self) -> bool:
        """Give the new checkout's files the times that its builds expect. Returns whether any was changed."""
        return False

    async def fork(self, view: str, version: int | None) -> bool:
        """Give a new worktree the checkout's own parts, unless it must copy them itself. Returns whether it has.

        Forks with the same `version` find the same files in the checkout, unless it is `None`.
        """
        return False

    @abstractmethod
    async def remove_view(self, view: str) -> None:
        """Delete a worktree's own parts, if there are any. Its instance has been destroyed."""

    @abstractmethod
    async def free_bytes(self) -> int:
        """What is left on the file system that holds it. Cheap, and asked only while the checkout's instance runs."""

    @abstractmethod
    async def used_bytes(self) -> int | None:
        """What the run has written, or `None` if some of it could not be counted."""

    @abstractmethod
    async def aclose(self, *, keep: bool) -> None:
        """Let go of it, and delete it unless `keep`. No instance runs. Bounded, safe to repeat, and never raises."""
