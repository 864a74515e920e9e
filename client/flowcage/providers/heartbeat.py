"""Signs of life for work that gives none of its own."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from flowcage.seam.agents import AgentRequest


@contextmanager
def busy(request: AgentRequest, doing: str) -> Iterator[None]:
    """The child is known to be at work in this block, so it is no stall. The time still counts against its timeout."""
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
