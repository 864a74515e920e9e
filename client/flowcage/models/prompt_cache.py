"""Letting one request go first with a long prefix, so that the others find it in the vendor's cache."""

import hashlib
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise

import anyio

from flowcage.models.account import Account
from flowcage.models.receipts import Receipt

# In characters: about 1,024 tokens, below which vendors cache nothing.
SHORTEST_CACHED = 4096
CACHED_SECONDS = 300
_PREFIXES_REMEMBERED = 4096
# A leader that is not sent at once is held up by a limit, perhaps of another run.
_SECONDS_TO_BE_SENT = 1.0
_LONGEST_WAIT = 15.0


@dataclass(slots=True)
class _Leader:
    """The first request with a prefix."""

    receipt: Receipt | None
    """Dropped when the request ends, since it would keep a whole run in memory."""
    cached_until: float


class CacheWriters:
    """Holds a request back until the first one with its prefix has begun its reply, and so filled the cache."""

    def __init__(self) -> None:
        self._leaders: dict[bytes, _Leader] = {}

    @asynccontextmanager
    async def acquire(self, account: Account, prefixes: list[bytes], receipt: Receipt) -> AsyncIterator[None]:
        if self._leader_of(prefixes):
            with account.report.waiting(), anyio.move_on_after(_LONGEST_WAIT):
                account.report.activity("waiting for a sibling to fill the prompt cache")
                await self._follow(prefixes)
        led = [prefix for prefix in prefixes if not self._is_led(prefix)]
        leader = _Leader(receipt, anyio.current_time() + CACHED_SECONDS)
        for prefix in led:
            self._leaders.pop(prefix, None)
            self._leaders[prefix] = leader
        while len(self._leaders) > _PREFIXES_REMEMBERED:
            del self._leaders[next(iter(self._leaders))]
        try:
            yield
        finally:
            leader.receipt = None
            if led and not receipt.begun.is_set():
                # It has cached nothing.
                leader.cached_until = -math.inf
                receipt.sent.set()
                receipt.begun.set()

    async def _follow(self, prefixes: list[bytes]) -> None:
        """Waits for the leaders of `prefixes`. If a leader fails, the first request that waited for it leads."""
        while leader := self._leader_of(prefixes):
            with anyio.move_on_after(_SECONDS_TO_BE_SENT):
                await leader.sent.wait()
            if not leader.sent.is_set():
                return
            await leader.begun.wait()

    def _is_led(self, prefix: bytes) -> bool:
        return prefix in self._leaders and self._leaders[prefix].cached_until > anyio.current_time()

    def _leader_of(self, prefixes: list[bytes]) -> Receipt | None:
        leaders = (self._leaders[prefix].receipt for prefix in prefixes if self._is_led(prefix))
        return next((leader for leader in leaders if leader and not leader.begun.is_set()), None)


def prefix_digests(text: str, breakpoint: int | None) -> list[bytes]:
    """Digests of prefixes of `text`, each twice as long as the one before.

    With several, a long document is noticed behind a system prompt that is already cached.
    A breakpoint has one of its own, since a request that went first without it wrote nothing.
    """
    lengths = [SHORTEST_CACHED << doublings for doublings in range((len(text) // SHORTEST_CACHED).bit_length())]
    digest, digests = hashlib.sha256(), {}
    for start, end in pairwise(sorted({0, *lengths, breakpoint or 0})):
        digest.update(text[start:end].encode(errors="replace"))
        digests[end] = digest.digest()
    marked = [] if breakpoint is None else [b"marked" + digests.get(breakpoint, b"")]
    return [digests[length] for length in lengths] + marked
