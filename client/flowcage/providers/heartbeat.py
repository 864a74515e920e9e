"""A heartbeat for work that reports no activity of its own."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from flowcage.seam.agents import AgentRequest


class _Heartbeat:
    """Not a closure: one that schedules itself is a reference cycle, and would keep the request in memory."""

    def __init__(self, request: AgentRequest) -> None:
        self._report = request.report
        self._stall_ms = min(filter(None, (request.stall_ms, request.limits.agent_stall_ms)), default=None)
        self._timer: asyncio.TimerHandle | None = None

    def beat(self, text: str = "") -> None:
        self._report.activity(text)
        if self._stall_ms is not None:
            self._timer = asyncio.get_running_loop().call_later(max(self._stall_ms / 4000, 0.001), self.beat)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # A timer holds the context of the child's task.
        self._timer = None
        self._report.activity()


@contextmanager
def busy(request: AgentRequest, doing: str) -> Iterator[None]:
    """Reports activity throughout the block, so that it is no stall. The time still counts against the timeout."""
    heartbeat = _Heartbeat(request)
    heartbeat.beat(doing)
    try:
        yield
    finally:
        heartbeat.stop()
