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

_POLL_SECONDS = 0.1
_RESERVE = 1024 * MIB
_LEAST_RESERVE = 8 * MIB
# Space that others free hides what the run writes. So this near to the limit, each command ends with a count.
_MARGIN = 256 * MIB
# Routine counts take at most a fiftieth of the time.
_PAUSE_TO_COUNT_RATIO = 50
_LEAST_PAUSE_SECONDS = 2


class DiskLimit:
    def __init__(
        self, disk_mb: int, has_background_jobs: Callable[[], bool], on_full: Callable[[WorkflowError], None]
    ) -> None:
        self.error: WorkflowError | None = None
        self._disk_mb = disk_mb
        self._has_background_jobs = has_background_jobs
        self._on_full = on_full
        self._disk: Disk | None = None
        self._writers = 0
        self._polling: asyncio.Task[None] | None = None
        self._counting: asyncio.Task[None] | None = None
        self._used = 0
        """At the last count."""
        self._fallen = 0
        """The sum of the falls in free space since then, which others may have caused."""
        self._free = self._free_at_count = self._reserve = 0
        self._next_count = 0.0

    async def start(self, disk: Disk, used: int = 0) -> None:
        self._used = used
        self._free = self._free_at_count = await disk.free_bytes()
        # A machine that has little room anyway can still do a small job.
        self._reserve = max(_LEAST_RESERVE, min(_RESERVE, self._free // 2))
        self._disk, self._next_count = disk, time.monotonic() + _LEAST_PAUSE_SECONDS

    @property
    def used(self) -> int:
        """What the run has on its disk, going by the last count and the free space since."""
        return min(max(0, self._used + self._free_at_count - self._free), self._disk_mb * MIB)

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
                await self._read_free_space()
            if self._may_be_full() or time.monotonic() > self._next_count:
                self._start_count()

    async def check(self) -> None:
        """Raises if the disk is full."""
        await self._read_free_space()
        # A count that is under way may have begun before the caller wrote.
        if self._may_be_full(_MARGIN) and self._counting is not None:
            await asyncio.wait([self._counting])
        if self._may_be_full(_MARGIN):
            await asyncio.wait([self._start_count()])
        self.raise_if_full()

    async def _read_free_space(self) -> None:
        if self._disk is not None:
            free = await self._disk.free_bytes()
            self._fallen += max(0, self._free - free)
            self._free = free
            if free < self._reserve:
                self._fail(f"the disk that holds the workspace has only {free // MIB} MiB left: free some space")

    def _may_be_full(self, margin: int = 0) -> bool:
        return self._disk is not None and self._used + self._fallen + margin > self._disk_mb * MIB

    def _start_count(self) -> asyncio.Task[None]:
        """It is a task of its own, since a slow count must not hold up the watch on free space."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        return self._counting

    async def _count(self) -> None:
        began, free, fallen, used = time.monotonic(), self._free, self._fallen, None
        if self._disk is not None:
            with suppress(WorkflowError):
                used = await self._disk.used_bytes()
        # What hides from the count is charged with all the space that has gone.
        self._used = max(0, self._used + self._free_at_count - free) if used is None else used
        self._free_at_count, self._fallen = free, self._fallen - fallen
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
        for task in (self._polling, self._counting):
            if task is not None:
                task.cancel()
                await asyncio.wait([task])
