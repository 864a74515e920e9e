"""Threads for a sandbox's blocking work, apart from those of the user's program."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")
_THREADS_PER_LANE = 4
_lanes: RunVar[dict[str, anyio.CapacityLimiter]] = RunVar("sandbox_lanes")


async def in_thread(lane: str, call: Callable[[], T], *, abandon: bool = False) -> T:
    """Each lane has its own few threads, so that kills never queue behind starts, however many runs there are."""
    lanes = _lanes.get(None)
    if lanes is None:
        _lanes.set(lanes := {})
    if lane not in lanes:
        lanes[lane] = anyio.CapacityLimiter(_THREADS_PER_LANE)
    return await anyio.to_thread.run_sync(call, limiter=lanes[lane], abandon_on_cancel=abandon)
