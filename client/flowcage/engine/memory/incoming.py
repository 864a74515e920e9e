"""Holds back a long text that is arriving, such as a reply, until there is memory for the rest of it."""

import time

from flowcage.engine.memory.budget import Claim, Level, MemoryBudget
from flowcage.seam.limits import SHORT_REPLY_BYTES

# It is parsed, stored and sent on, and some of those copies exist at once.
COPIES = 6
_STALLED_SECONDS = 1.0


class Incoming:
    """The oldest text goes first, so that one is finished and freed before the others have filled the memory."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._claims: list[Claim] = []
        self._covered = self._size = 0
        self._began_at = self._grew_at = 0.0
        self._is_waiting = False

    def needs_more(self, size: int) -> bool:
        """Notes how much has arrived. Less than before means that the last text is done with, and another has begun."""
        if size < self._size:
            self.release()
        self._size, self._grew_at = size, time.monotonic()
        return size > max(SHORT_REPLY_BYTES, self._covered)

    async def wait_for_more(self) -> None:
        self._began_at = self._began_at or self._grew_at
        more = self._size * 3 // 2 - self._covered
        self._claims.append(Claim(Level.TEXT, COPIES * more, is_blocked=self._is_blocked, rank=self._began_at))
        self._covered, self._is_waiting = self._covered + more, True
        try:
            await self._budget.acquire(self._claims[-1])
        finally:
            self._is_waiting, self._grew_at = False, time.monotonic()

    def release(self) -> None:
        self._covered = self._size = 0
        self._began_at = 0
        while self._claims:
            self._budget.release(self._claims.pop())

    def _is_blocked(self) -> bool:
        if self._is_waiting:
            return not self._budget.is_granted(self._claims[-1])
        return time.monotonic() > self._grew_at + _STALLED_SECONDS
