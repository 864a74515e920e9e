"""A script's `setTimeout()` calls."""

import asyncio
import heapq

from flowcage.engine.run.order import Ticket
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.setup import Setup
from flowcage.seam.log import TimerSet
from flowcage.wire import messages as m

# A shorter one starts again in a continuation, which nobody can tell from a slow machine.
_STORED_FROM_MS = 1000
# The keys of stored runs hold no longer time than this. offers.ts repeats it.
_LONGEST_KEYED_MS = 2**31 - 1


class Timers:
    def __init__(self, setup: Setup, replayer: Replayer) -> None:
        self._journal = setup.journal
        self._stored = setup.journal.history.progress.timers
        self._clock = setup.clock
        self._replayer = replayer
        self._loop = asyncio.get_running_loop()
        # One heap and one timer of the loop's, since a script may have 100,000 of them.
        self._heap: list[tuple[float, int]] = []
        self._pending: dict[int, Ticket] = {}
        self._next: asyncio.TimerHandle | None = None
        self._held_up: dict[int, asyncio.TimerHandle] = {}

    @property
    def next_due(self) -> float | None:
        """In seconds since the epoch."""
        while self._heap and self._heap[0][1] not in self._pending:
            heapq.heappop(self._heap)
        return self._heap[0][0] - self._loop.time() + self._clock.now() if self._heap else None

    def start(self, sleep: m.Sleep) -> None:
        ticket = self._replayer.open(sleep.id, f"sleep-{min(sleep.ms, _LONGEST_KEYED_MS)}")
        seconds = sleep.ms / 1000
        if ticket.place is not None:
            self._fire(ticket, seconds)
            return
        if ticket.key in self._stored:
            seconds = self._stored[ticket.key] - self._clock.now()
        elif sleep.ms >= _STORED_FROM_MS:
            self._journal.append(TimerSet(self._clock.now() + seconds), ticket.key)
        self._pending[sleep.id] = ticket
        heapq.heappush(self._heap, (self._loop.time() + seconds, sleep.id))
        if self._heap[0][1] == sleep.id:
            self._schedule_next()

    def clear(self, request_id: int) -> None:
        self._pending.pop(request_id, None)
        if timer := self._held_up.pop(request_id, None):
            timer.cancel()

    def close(self) -> None:
        self._heap.clear()
        self._pending.clear()
        self._schedule_next()
        for request_id in list(self._held_up):
            self.clear(request_id)

    def _schedule_next(self) -> None:
        if self._next is not None:
            self._next.cancel()
        self._next = self._loop.call_at(self._heap[0][0], self._fire_those_due) if self._heap else None

    def _fire_those_due(self) -> None:
        while self._heap and self._heap[0][0] <= self._loop.time():
            if ticket := self._pending.pop(heapq.heappop(self._heap)[1], None):
                self._fire(ticket, 0)
        self._schedule_next()

    def _fire(self, ticket: Ticket, due_in: float) -> None:
        self._replayer.answer(ticket, "null")
        if ticket.source is not None:
            # A script's own timeout must end a rerun call that hangs, although the replay is waiting for that call.
            self._held_up[ticket.id] = self._loop.call_later(
                due_in + self._clock.replay_patience, self._stop_waiting_for_replay, ticket
            )

    def _stop_waiting_for_replay(self, ticket: Ticket) -> None:
        del self._held_up[ticket.id]
        if ticket.source is not None:
            self._replayer.stop_waiting()
