"""How fast requests may go to one endpoint: halve on trouble, then grow by one for each round of answers."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext

import anyio


class Throttle:
    """Shared by the children on one event loop. It limits nothing until the server first pushes back."""

    def __init__(self) -> None:
        self._slots = anyio.CapacityLimiter(math.inf)
        self._paused_until = -math.inf
        self._slowdowns = 0
        self._answers_this_round = 0
        self._full_speed = 0
        self.has_answered = False

    @property
    def limit(self) -> float:
        return self._slots.total_tokens

    @asynccontextmanager
    async def slot(self, waiting: Callable[[], AbstractContextManager[None]] = nullcontext) -> AsyncIterator[int]:
        """Wait for a turn to send, inside `waiting()`. Gives the ticket that `slow_down` takes."""
        async with AsyncExitStack() as stack:
            with waiting():
                await stack.enter_async_context(self._slots)
                while (remaining := self._paused_until - anyio.current_time()) > 0:
                    await anyio.sleep(remaining)
            yield self._slowdowns

    def slow_down(self, ticket: int) -> None:
        """Call this inside the slot. Requests that were in flight together count as one signal."""
        if ticket != self._slowdowns:
            return
        in_flight = self._slots.borrowed_tokens
        self._slowdowns += 1
        self._answers_this_round = 0
        self._full_speed = max(self._full_speed, in_flight)
        self._slots.total_tokens = max(1, int(min(in_flight, self.limit)) // 2)

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, anyio.current_time() + seconds)

    def note_answer(self) -> None:
        self.has_answered = True
        self._answers_this_round += 1
        if self._answers_this_round >= self.limit:
            self._answers_this_round = 0
            self._slots.total_tokens = self.limit + 1 if self.limit < self._full_speed else math.inf
