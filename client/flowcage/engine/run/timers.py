"""A script's `setTimeout()` calls."""

import asyncio
import heapq
import time

from flowcage.engine.run.order import Ticket
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.setup import Setup
from flowcage.wire import messages as m

# A shorter one starts again in a continuation, which nobody can tell from a slow machine.
_STORED_FROM_MS = 1000
# A script's own timeout must end a rerun call that hangs, though the replay is waiting for that call.
_PATIENCE_SECONDS = 30
# The keys of stored runs hold no longer time than this. offers.ts repeats it.
_LONGEST_KEYED_MS = 2**31 - 1


class Timers:
    def __init__(self, setup: Setup, replayer: Replayer) -> None:
        self._journal = setup.journal
        self._stored = setup.history.progress.timers
        self._replayer = replayer
        self._loop = asyncio.get_running_loop()
        # One heap and one timer of the loop's, since a script may have 100,000 of them.
        self._heap: list[tuple[float, int]] = []
        self._pending: dict[int, Ticket] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._held_up: dict[int, asyncio.TimerHandle] = {}

    @property
    def next_due(self) -> float | None:
        """In seconds since the epoch."""
        while self._heap and self._heap[0][1] not in self._pending:
            heapq.heappop(self._heap)
        return self._heap[0][0] - self._loop.time() + time.time() if self._heap else None

    def start(self, sleep: m.Sleep) -> None:
        ticket, seconds = self._replayer.open(sleep.id, f"sleep-{min(sleep.ms, _LONGEST_KEYED_MS)}"), sleep.ms / 1000
        if ticket.place is not None:
            self._fire(ticket, seconds)
            return
        if ticket.key in self._stored:
            seconds = self._stored[ticket.key] - time.time()
        elif self._journal is not None and sleep.ms >= _STORED_FROM_MS:
            self._journal.add_timer(ticket.key, time.time() + seconds)
        self._pending[sleep.id] = ticket
        heapq.heappush(self._heap, (self._loop.time() + seconds, sleep.id))
        if self._heap[0][1] == sleep.id:
            self._set_alarm()

    def clear(self, request_id: int) -> None:
        self._pending.pop(request_id, None)
        if timer := self._held_up.pop(request_id, None):
            timer.cancel()

    def close(self) -> None:
        self._heap.clear()
        self._pending.clear()
        self._set_alarm()
        for request_id in list(self._held_up):
            self.clear(request_id)

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._loop.call_at(self._heap[0][0], self._ring) if self._heap else None

    def _ring(self) -> None:
        while self._heap and self._heap[0][0] <= self._loop.time():
            if ticket := self._pending.pop(heapq.heappop(self._heap)[1], None):
                self._fire(ticket, 0)
        self._set_alarm()

    def _fire(self, ticket: Ticket, due_in: float) -> None:
        self._replayer.answer(ticket, "null")
        if ticket.source is not None:
            self._held_up[ticket.id] = self._loop.call_later(due_in + _PATIENCE_SECONDS, self._insist, ticket)

    def _insist(self, ticket: Ticket) -> None:
        del self._held_up[ticket.id]
        if ticket.source is not None:
            self._replayer.stop_waiting()
