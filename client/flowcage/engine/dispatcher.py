"""A run's queue of `agent()` calls, its slots and its caps."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from flowcage.engine.calls import Admission, Call
from flowcage.engine.child import LiveChild, Surroundings
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.limits import slot_count
from flowcage.seam.text import decoded_size
from flowcage.seam.values import too_large

_SPARE_REFUSALS = 4096


class Dispatcher:
    def __init__(self, run: Surroundings, max_total_agents: int) -> None:
        self._run = run
        self._cap = max_total_agents
        self._slots = slot_count(run.limits)
        self._admission = Admission(run.limits, run.books.warn)
        self._queue: deque[Call] = deque()
        self._children: dict[LiveChild, None] = {}
        self._held_bytes = 0
        self._refusals = 0
        self._paused = False

    @property
    def unfinished(self) -> int:
        return len(self._queue) + sum(not child.ended for child in self._children)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """A whole batch is counted before any of its children starts."""
        self._paused = True
        yield
        self._paused = False
        self._fill_slots()

    def submit(self, call: Call) -> None:
        books, replies = self._run.books, self._run.replies
        try:
            self._admission.check(call)
            self._check_room(call.memory)
        except WorkflowError as refusal:
            self._refuse(call.id, refusal)
            return
        if books.accepted >= self._cap:
            # An honest runner has refused this call itself.
            raise WorkflowError(ErrorCode.AGENT_CAP, f"the run went past max_total_agents ({self._cap})")
        books.accepted += 1
        call.seq = books.accepted
        if not replies.reuse_call(call):
            self._held_bytes += call.memory
            self._queue.append(call)

    def has_room(self, call_id: int, prompt: bytes) -> bool:
        """Refuses a long prompt that will not fit, before it is decoded to up to four times its size."""
        try:
            self._check_room(decoded_size(prompt))
        except WorkflowError as refusal:
            self._refuse(call_id, refusal)
            return False
        return True

    def _refuse(self, call_id: int, refusal: WorkflowError) -> None:
        # No cap counts these calls, and each costs the host far more than it costs the script.
        self._refusals += 1
        if self._refusals > _SPARE_REFUSALS + self._cap:
            raise WorkflowError(refusal.code, f"{self._refusals} calls were refused, the last with: {refusal}")
        self._run.replies.refuse(call_id, refusal)

    def _check_room(self, size: int) -> None:
        most = self._run.limits.max_queued_bytes
        # One call always fits, so that max_value_bytes alone decides how long a prompt may be.
        if self._held_bytes and self._held_bytes + size > most:
            raise too_large("agent(): the size of the calls that are waiting or running", "max_queued_bytes", most)

    def _fill_slots(self) -> None:
        while self._queue and len(self._children) < self._slots and not self._paused:
            self._children[LiveChild(self._queue.popleft(), self._run, self._release)] = None
        self._run.replies.calls_are_queued = bool(self._queue)

    def _release(self, child: LiveChild) -> None:
        del self._children[child]
        self._held_bytes -= child.call.memory
        self._fill_slots()

    def close(self) -> list[asyncio.Task[None]]:
        """Drop the queue and abort every child. Returns the tasks that are still disposing."""
        self._queue.clear()
        children = list(self._children)
        for child in children:
            child.abort()
        return [child.task for child in children]
