"""How much one child may ask of the gateway. No honest agent comes near these limits."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from flowcage.models.vetting import Refusal

REQUESTS_PER_MINUTE = 600
REQUESTS_AT_ONCE = 8


class Quota:
    def __init__(self, most_bytes: int) -> None:
        self._bytes_left = most_bytes
        self._requests_left = float(REQUESTS_PER_MINUTE)
        self._counted_at = time.monotonic()
        self._open = 0
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    def count_request(self) -> None:
        now = time.monotonic()
        earned = (now - self._counted_at) * REQUESTS_PER_MINUTE / 60
        self._requests_left, self._counted_at = min(REQUESTS_PER_MINUTE, self._requests_left + earned), now
        if self._requests_left < 1:
            raise Refusal(f"a child may send {REQUESTS_PER_MINUTE} requests a minute", 429)
        self._requests_left -= 1

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        """Waits until the host has room for a request of that size, which is at most `most_bytes`."""
        async with self._first_in_line:
            while self._open >= REQUESTS_AT_ONCE or size > self._bytes_left:
                self._freed.clear()
                await self._freed.wait()
            self._open, self._bytes_left = self._open + 1, self._bytes_left - size
        try:
            yield
        finally:
            self._open, self._bytes_left = self._open - 1, self._bytes_left + size
            self._freed.set()
