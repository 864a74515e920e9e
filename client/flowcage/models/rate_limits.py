"""When a request may go to one model: within the host's own limits, and more slowly after the server pushes back."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from flowcage.models.account import Account
from flowcage.models.receipts import Receipt
from flowcage.models.settings import CatalogSettings

_MINUTE = 60.0
_ANSWERS_REMEMBERED = 16
_FIRST_GUESS_OF_OUTPUT = 4096


@dataclass(eq=False)
class Permit:
    """One request's place at the limiter."""

    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    tokens: int = 0
    """The tokens that it is expected to use, and later those that it did use."""
    slowdowns: int = 0
    """How often the limiter had slowed down when the request was sent."""


class RateLimiter:
    """Limits the requests to one model, on one event loop.

    After an error it halves the number in flight, and then adds one for each round of answers.
    """

    def __init__(self, settings: CatalogSettings) -> None:
        self.has_answered = False
        self.concurrency = math.inf
        """How many requests the server is thought to take at once."""
        self._most_requests = settings.max_concurrent_requests or math.inf
        self._most_tokens = settings.max_tokens_per_minute or math.inf
        self._max_tokens = settings.max_tokens
        self._waiting: dict[str, deque[Permit]] = {}
        self._in_flight: set[Permit] = set()
        self._ended: deque[tuple[float, int]] = deque()
        """When each request of the last minute stops counting, and its tokens."""
        self._answers: deque[tuple[float, int]] = deque(maxlen=_ANSWERS_REMEMBERED)
        """For each recent answer, its input tokens per byte, and its output tokens."""
        self._timer: asyncio.TimerHandle | None = None
        self._paused_until = -math.inf
        self._slowdowns = self._answers_this_round = self._full_speed = 0

    @asynccontextmanager
    async def acquire(
        self, account: Account, model: str, size: Callable[[], int], receipt: Receipt
    ) -> AsyncIterator[Permit]:
        """Waits until a request of `size()` bytes may be sent. It counts as in flight until the block ends."""
        permit = Permit(size() if self._most_tokens < math.inf else 0)
        self._waiting.setdefault(account.queue, deque()).append(permit)
        try:
            self._grant()
            if not permit.granted.is_set() or self.is_paused:
                with account.report.waiting():
                    account.report.activity(f"waiting for its turn at {model}")
                    await permit.granted.wait()
                    while remaining := self._pause_left():
                        await anyio.sleep(remaining)
            permit.slowdowns = self._slowdowns
            yield permit
        finally:
            if permit.granted.is_set():
                self._end(permit, receipt)
            else:
                self._waiting[account.queue].remove(permit)
                if not self._waiting[account.queue]:
                    del self._waiting[account.queue]
            self._grant()

    def slow_down(self, permit: Permit) -> None:
        """Halves the concurrency, once for all requests that were in flight together. `permit` must still be held."""
        if permit.slowdowns == self._slowdowns:
            self._slowdowns += 1
            self._answers_this_round = 0
            self._full_speed = max(self._full_speed, len(self._in_flight))
            self.concurrency = max(1, min(len(self._in_flight), self.concurrency) // 2)

    @property
    def is_paused(self) -> bool:
        return self._pause_left() > 0

    def _pause_left(self) -> float:
        return max(0, self._paused_until - anyio.current_time())

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, anyio.current_time() + seconds)

    def note_answer(self) -> None:
        self.has_answered = True
        self._answers_this_round += 1
        if self._answers_this_round >= self.concurrency:
            self._answers_this_round = 0
            self.concurrency = self.concurrency + 1 if self.concurrency < self._full_speed else math.inf

    def _end(self, permit: Permit, receipt: Receipt) -> None:
        self._in_flight.remove(permit)
        if self._most_tokens == math.inf or receipt.was_refused or not receipt.sent.is_set():
            return
        used = receipt.usage
        if receipt.is_complete and used:
            permit.tokens = used.input_tokens + used.output_tokens
            self._answers.append((used.input_tokens / permit.size, used.output_tokens))
        self._ended.append((asyncio.get_running_loop().time() + _MINUTE, permit.tokens))

    def _grant(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is not None:
            self._timer.cancel()
        while self._ended and self._ended[0][0] <= loop.time():
            self._ended.popleft()
        while self._waiting and len(self._in_flight) < min(self._most_requests, self.concurrency):
            queue, permits = next(iter(self._waiting.items()))
            tokens = self._expected(permits[0])
            counted = sum(permit.tokens for permit in self._in_flight) + sum(tokens for _, tokens in self._ended)
            # One that is larger than the whole allowance gets a minute to itself.
            if counted and counted + tokens > self._most_tokens:
                if self._ended:
                    self._timer = loop.call_at(self._ended[0][0], self._grant)
                return
            permit = permits.popleft()
            permit.tokens = tokens
            permit.granted.set()
            self._in_flight.add(permit)
            del self._waiting[queue]
            if permits:
                self._waiting[queue] = permits

    def _expected(self, permit: Permit) -> int:
        """Estimates a request's tokens, from the densest prompt and the longest output among recent answers."""
        if not permit.size:
            return 0
        density = max((density for density, _ in self._answers), default=1.0)
        output = max((output for _, output in self._answers), default=self._max_tokens or _FIRST_GUESS_OF_OUTPUT)
        return math.ceil(permit.size * density) + output
