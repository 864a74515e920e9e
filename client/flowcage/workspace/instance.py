"""All that a kind of workspace must supply: a locked place, and streams to programs in it."""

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
"""What an instance allows beyond `processes`, so that a fork flood leaves room to kill it."""


def file_systems(settings: Workspace) -> dict[str, int]:
    """The only writable places, with their sizes. /journal is apart, so that a full disk loses no change."""
    disk = settings.disk_mb * MIB
    return {"/workspace": disk, "/journal": disk // 2, "/tmp": disk // 4, "/dev/shm": disk // 16}


def random_user() -> int:
    """An id for one workspace, since the kernel counts a user's processes across containers and pods."""
    return 20_000 + secrets.randbelow(40_000)


class Receiver(Protocol):
    def received(self, channel: int, data: bytes) -> None: ...

    def ended(self) -> None:
        """Called once, when the program's output has ended or the stream was lost or closed."""


class Stream(ABC):
    """The way to a program's stdin."""

    @abstractmethod
    async def write(self, data: bytes | memoryview) -> None:
        """Waits while the pipe is full. Raises `OSError` once the program is gone."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the program, which sees the end of its input. Safe to repeat."""


class WorkspaceInstance(ABC):
    """One run's locked place: `file_systems`, no network, a user who is not root. It ends when its host does."""

    @abstractmethod
    async def start(self) -> None:
        """Raises `SANDBOX_UNAVAILABLE`. The caller destroys the instance, however this ends."""

    @abstractmethod
    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start a program, in a session of its own. Raises `WorkflowError` if the instance is gone."""

    @abstractmethod
    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start our own Deno where it shares the instance's loopback. Only `allow_hosts` needs it."""

    async def diagnose(self) -> str | None:
        """Why no program starts, if the instance knows better than the program's own output."""
        return None

    @abstractmethod
    async def destroy(self) -> None:
        """Kill everything and leave no trace. Bounded, safe to repeat, and never raises."""
