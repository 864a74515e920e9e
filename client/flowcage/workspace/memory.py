"""Lets agents into a view only as fast as its memory allows, so that they wait and are not killed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

# The rest is for the agents' growth, and for their commands.
_SHARE = 0.7
_POLL_SECONDS = 1


class MemoryQueue:
    """An agent counts with its estimate while it starts. From then on, what the view really uses counts."""

    def __init__(self, memory_mb: int, measure_mb: Callable[[], Awaitable[int]]) -> None:
        self._room_mb = memory_mb * _SHARE
        self._measure_mb = measure_mb
        self._estimates: dict[object, int] = {}
        """One for each agent in the view, which is 0 once it has started."""
        self._first_in_line = asyncio.Lock()
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def admit(self, estimate_mb: int) -> AsyncIterator[Callable[[], None]]:
        agent = object()

        def note_started() -> None:
            if self._estimates.get(agent):
                self._estimates[agent] = 0
                self._changed.set()

        async with self._first_in_line:
            # One agent always fits.
            while self._estimates and not await self._fits(estimate_mb):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)
            self._estimates[agent] = estimate_mb
        try:
            yield note_started
        finally:
            del self._estimates[agent]
            self._changed.set()

    async def _fits(self, estimate_mb: int) -> bool:
        self._changed.clear()
        wanted = estimate_mb + sum(self._estimates.values())
        return wanted <= self._room_mb and wanted + await self._measure_mb() <= self._room_mb
