"""What each kind of workspace must implement for a view: an isolated environment, and streams to its programs."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB
from flowcage.workspace.output import Output

STDOUT, STDERR = 1, 2
SPARE_PROCESSES = 128
"""How many processes an instance allows beyond `processes`, so that there is room to kill a fork bomb."""


def died(reason: str) -> WorkflowError:
    return WorkflowError(ErrorCode.SANDBOX_DIED, f"the workspace is gone: {reason}")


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


class Collector:
    """A receiver that keeps a program's output."""

    def __init__(self) -> None:
        self.stdout, self.stderr = Output(MIB), Output(4096)
        self.finished = asyncio.Event()

    def received(self, channel: int, data: bytes) -> None:
        (self.stdout if channel == STDOUT else self.stderr).add(data)

    def ended(self) -> None:
        self.finished.set()


def counted_bytes(report: str) -> int | None:
    """Read the output of `du -skc`, with its errors. Returns `None` if it could not count everything."""
    *lines, total = report.splitlines() or [""]
    size = total.removesuffix("\ttotal")
    # A file that goes away while `du` counts is no fault, but a folder that it cannot enter is.
    is_whole = all(line.endswith("No such file or directory") for line in lines if line.startswith("du:"))
    return int(size) * 1024 if size.isascii() and size.isdecimal() and len(size) < 20 and is_whole else None


class WorkspaceInstance(ABC):
    """One view's isolated environment, with `layout.mounts`, no network and a named user who is not root.

    It has the workspace's limits to itself, and ends with its host.
    """

    image_folder: str | None = None
    """The working folder of its image, once it has started."""

    def __init__(self, view: str, folder: str) -> None:
        self.view = view
        self.folder = folder

    @abstractmethod
    async def start(self) -> None:
        """Start the instance, or raise `SANDBOX_UNAVAILABLE`. The caller must destroy it in either case."""

    @abstractmethod
    async def spawn(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start a program, in a session of its own. Raises `WorkflowError` if the instance is gone."""

    @abstractmethod
    async def spawn_deno(self, arguments: Sequence[str], receiver: Receiver) -> Stream:
        """Start our own Deno where it shares the instance's loopback. The relay needs it."""

    async def diagnose(self) -> str | None:
        """Say why programs cannot start, if the instance knows more than a program's own output shows."""
        return None

    @abstractmethod
    async def destroy(self) -> None:
        """Kill every program and remove the instance. Takes bounded time, is safe to repeat, and never raises."""
