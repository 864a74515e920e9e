"""A heartbeat for work that reports no activity of its own."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from flowcage.seam.agents import AgentRequest


@contextmanager
def busy(request: AgentRequest, doing: str) -> Iterator[None]:
    """Reports activity throughout the block, so that it is no stall. The time still counts against the timeout."""
    stall_ms = min(filter(None, (request.stall_ms, request.limits.agent_stall_ms)), default=None)
    timer: asyncio.TimerHandle | None = None

    def beat(text: str = "") -> None:
        nonlocal timer
        request.report.activity(text)
        if stall_ms is not None:
            timer = asyncio.get_running_loop().call_later(max(stall_ms / 4000, 0.001), beat)

    beat(doing)
    try:
        yield
    finally:
        if timer is not None:
            timer.cancel()
        request.report.activity()
