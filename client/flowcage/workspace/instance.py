"""What each kind of workspace must implement: an isolated environment, and streams to the programs in it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from flowcage.seam.limits import MIB
from flowcage.seam.workspace import Workspace

STDOUT, STDERR = 1, 2
CHECKOUT = "/workspace/repo"
WORKTREES = "/workspace/worktrees"
SPARE_PROCESSES = 128
"""How many processes an instance allows beyond `processes`, so that there is room to kill a fork bomb."""


def file_systems(settings: Workspace) -> dict[str, int]:
    """Return the only writable mounts, with their sizes. /journal is separate, so that a full disk loses no change."""
    disk = settings.disk_mb * MIB
    return {"/workspace": disk, "/journal": disk // 2, "/tmp": disk // 4, "/dev/shm": disk // 16}


def random_user() -> int:
    """Pick a user id for one workspace, since the kernel counts a user's processes across containers and pods."""
    return 20_000 + secrets.randbelow(40_000)


class Receiver(Protocol):
    """Receives a program's output."""

    def received(self, channel: int, data: bytes) -> None: ...

    def ended(self) -> None:
        """Called once, when the program's output has ended or the stream was lost or closed."""


class Stream(ABC):
    """A program's stdin."""

    @abstractmethod
    async def write(self, data: bytes | memoryview) -> None:
        """Write, waiting while the pipe is full. Raises `OSError` once the program is gone."""

    @abstractmethod
    def close(self) -> None:
        """Close the stream, so that the program sees the end of its input. Safe to repeat."""


class WorkspaceInstance(ABC):
    """One run's isolated environment, with `file_systems`, no network and a non-root user. It ends with its host."""

    @abstractmethod
    async def start(self) -> None:
        """Start the instance, or raise `SANDBOX_UNAVAILABLE`. The caller must destroy it in either case."""

    @abstractmethod
    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start a program, in a session of its own. Raises `WorkflowError` if the instance is gone."""

    @abstractmethod
    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start our own Deno where it shares the instance's loopback. Only `allow_hosts` needs it."""

    async def diagnose(self) -> str | None:
        """Say why programs cannot start, if the instance knows more than a program's own output shows."""
        return None

    @abstractmethod
    async def destroy(self) -> None:
        """Kill every program and remove the instance. Takes bounded time, is safe to repeat, and never raises."""
