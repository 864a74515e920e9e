"""`disk_mb`. No kind of disk has a size that the kernel keeps to, so the host watches what a run writes.

Counting a run's files is slow, and reading the file system's free space is not. So the files are counted when that
space has fallen by as much as the run has left, and now and then in case others have freed some meanwhile.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import MIB
from flowcage.workspace.disk import Disk
from flowcage.workspace.instance import WorkspaceInstance

_POLL_SECONDS = 0.1
_RESERVE = 1024 * MIB
_LEAST_RESERVE = 8 * MIB
# Routine counts take at most a fiftieth of the time.
_PAUSE_TO_COUNT_RATIO = 50
_LEAST_PAUSE_SECONDS = 1


class DiskLimit:
    def __init__(
        self, disk_mb: int, has_background_jobs: Callable[[], bool], on_full: Callable[[WorkflowError], None]
    ) -> None:
        self.instances: set[WorkspaceInstance] = set()
        """Those that are running."""
        self.error: WorkflowError | None = None
        self._disk_mb = disk_mb
        self._has_background_jobs = has_background_jobs
        self._on_full = on_full
        self._disk: Disk | None = None
        self._writers = 0
        self._polling: asyncio.Task[None] | None = None
        self._checking = asyncio.Lock()
        self._used = 0
        """At the last count."""
        self._fallen = 0
        """The sum of the falls in free space since then, which others may have caused."""
        self._free = self._free_at_count = self._reserve = 0
        self._next_count = 0.0

    async def start(self, disk: Disk) -> None:
        self._free = self._free_at_count = await disk.free_bytes()
        # A machine that has little room anyway can still do a small job.
        self._reserve = max(_LEAST_RESERVE, min(_RESERVE, self._free // 2))
        self._disk = disk

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Around work that may write. If the disk is full, this raises in place of whatever that work gave."""
        self._writers += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            yield
        except WorkflowError:
            self.raise_if_full()
            raise
        finally:
            self._writers -= 1
        await self.check()

    async def _poll(self) -> None:
        while self._disk is not None and (self._writers or self._has_background_jobs()):
            await asyncio.sleep(_POLL_SECONDS)
            # If the workspace has died, its commands say so.
            with suppress(WorkflowError):
                await self.check()

    async def check(self) -> None:
        """Raises if the disk is full."""
        if self._disk is not None:
            await self._read_free_space(self._disk)
        # A count that is under way must not hold up the watch on free space, nor the end of a small command.
        while self._disk is not None and self._should_count():
            async with self._checking:
                if self._disk is not None and self._should_count():
                    await self._count(self._disk)
        self.raise_if_full()

    async def _read_free_space(self, disk: Disk) -> None:
        free = await disk.free_bytes()
        self._fallen += max(0, self._free - free)
        self._free = free
        if free < self._reserve:
            self._fail(
                f"the disk that holds the workspace is nearly full ({free // MIB} MiB are left): free some space"
            )

    def _should_count(self) -> bool:
        return self._used + self._fallen > self._disk_mb * MIB or time.monotonic() > self._next_count

    async def _count(self, disk: Disk) -> None:
        began, free, self._fallen = time.monotonic(), self._free, 0
        used = await disk.used_bytes(list(self.instances))
        # What hides from the count is charged with all the space that has gone.
        self._used = max(0, self._used + self._free_at_count - free) if used is None else used
        self._free_at_count = free
        now = time.monotonic()
        self._next_count = now + max(_LEAST_PAUSE_SECONDS, _PAUSE_TO_COUNT_RATIO * (now - began))
        if self._used > self._disk_mb * MIB:
            self.exceed()

    def exceed(self) -> None:
        self._fail(f"the workspace's disk is full; raise its disk_mb ({self._disk_mb})")

    def _fail(self, message: str) -> None:
        if self._disk is not None:
            self._disk, self.error = None, WorkflowError(ErrorCode.SIZE_LIMIT, message, limit="disk_mb")
            self._on_full(self.error)

    def raise_if_full(self) -> None:
        if self.error is not None:
            raise self.error

    async def aclose(self) -> None:
        self._disk = None
        if self._polling is not None:
            self._polling.cancel()
            await asyncio.wait([self._polling])
