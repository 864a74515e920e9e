"""Decides which of a run's calls starts next."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flowcage.seam.events import SuspensionReason

Start = Callable[[], None]


class SlotQueue:
    """A run's calls that wait for a slot, first come first served. A call's weight is its memory once it runs."""

    def __init__(self, slots: int, most_weight: int) -> None:
        self.running = 0
        self.waiting = 0
        self.holds: dict[SuspensionReason, float] = {}
        """Why nothing may start, each with the time from which a worker may go on with the run."""
        self.holding, self.flowing = asyncio.Event(), asyncio.Event()
        self.flowing.set()
        self._slots = slots
        self._room = most_weight
        self._urgent: deque[tuple[Start, int]] = deque()
        self._ordinary: deque[tuple[Start, int]] = deque()
        self._counting = False

    @property
    def is_draining(self) -> bool:
        """Whether the run is to be suspended as soon as its children can step aside."""
        return "drain" in self.holds or "rebuild" in self.holds

    def ask(self, start: Start, weight: int, *, urgent: bool = False) -> bool:
        """`start` is called once the call has a slot, which it must `release`. Returns whether it has to wait."""
        waits = bool(self.holds) or self.waiting + self.running >= self._slots
        self.waiting += 1
        (self._urgent if urgent else self._ordinary).append((start, weight))
        self._fill()
        return waits

    def start_now(self, start: Start, weight: int) -> None:
        """Out of turn, and with a slot of its own. For a call that will end at once."""
        (self._urgent if (start, weight) in self._urgent else self._ordinary).remove((start, weight))
        self._start(start, weight)

    def release(self, weight: int) -> None:
        self.running -= 1
        self._room += weight
        self._fill()

    def hold(self, reason: SuspensionReason, until: float = 0) -> None:
        self.holds[reason] = max(until, self.holds.get(reason, 0))
        self.holding.set()
        self.flowing.clear()

    def unhold(self, reason: SuspensionReason) -> None:
        self.holds.pop(reason, None)
        if not self.holds:
            self.holding.clear()
            self.flowing.set()
        self._fill()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Nothing starts during the block, nor afterwards if it raises."""
        self._counting = True
        yield
        self._counting = False
        self._fill()

    def close(self) -> None:
        self.waiting = 0
        self._urgent.clear()
        self._ordinary.clear()

    def _fill(self) -> None:
        while self.waiting and not (self._counting or self.holds):
            queue = self._urgent or self._ordinary
            # One call always fits, so that max_value_bytes alone decides how long a prompt may be.
            if self.running and (self.running >= self._slots or queue[0][1] > self._room):
                return
            self._start(*queue.popleft())

    def _start(self, start: Start, weight: int) -> None:
        self.waiting -= 1
        self.running += 1
        self._room -= weight
        start()
