"""The host's own limits on the requests to one model, which all runs share."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from flowcage.models.query import Query, Receipt
from flowcage.models.sizes import size_of
from flowcage.providers.model.settings import ProviderSettings
from flowcage.seam.agents import AgentRequest

_MINUTE = 60.0
_ANSWERS_REMEMBERED = 16
_FIRST_GUESS_OF_OUTPUT = 4096


@dataclass(eq=False)
class _Claim:
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    tokens: int = 0
    """What it is expected to use, and then what it did."""


class Traffic:
    """For one event loop. Runs that wait take turns, one request each."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._most_requests = settings.max_concurrent_requests or math.inf
        self._most_tokens = settings.max_tokens_per_minute or math.inf
        self._max_tokens = settings.max_tokens
        self._waiting: dict[str, deque[_Claim]] = {}
        self._flying: set[_Claim] = set()
        self._ended: deque[tuple[float, int]] = deque()
        """When each request of the last minute stops counting, and its tokens."""
        self._answers: deque[tuple[float, int]] = deque(maxlen=_ANSWERS_REMEMBERED)
        """The input tokens for each byte, and the output tokens."""
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def turn(self, request: AgentRequest, query: Query, receipt: Receipt) -> AsyncIterator[None]:
        claim = _Claim(size_of(query) if self._most_tokens < math.inf else 0)
        self._waiting.setdefault(request.run_id, deque()).append(claim)
        try:
            self._grant()
            if not claim.granted.is_set():
                with request.report.waiting():
                    request.report.activity(f"waiting for its turn at {query.model.model_name}")
                    await claim.granted.wait()
            yield
        finally:
            if claim.granted.is_set():
                self._end(claim, receipt)
            else:
                self._waiting[request.run_id].remove(claim)
                if not self._waiting[request.run_id]:
                    del self._waiting[request.run_id]
            self._grant()

    def _end(self, claim: _Claim, receipt: Receipt) -> None:
        self._flying.remove(claim)
        if self._most_tokens == math.inf or receipt.was_refused or not receipt.sent.is_set():
            return
        if receipt.is_complete and (used := receipt.usage):
            claim.tokens = used.input_tokens + used.output_tokens
            self._answers.append((used.input_tokens / claim.size, used.output_tokens))
        self._ended.append((asyncio.get_running_loop().time() + _MINUTE, claim.tokens))

    def _grant(self) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is not None:
            self._timer.cancel()
        while self._ended and self._ended[0][0] <= loop.time():
            self._ended.popleft()
        while self._waiting and len(self._flying) < self._most_requests:
            run_id, claims = next(iter(self._waiting.items()))
            tokens = self._expected(claims[0])
            counted = sum(claim.tokens for claim in self._flying) + sum(tokens for _, tokens in self._ended)
            # One that is larger than the whole allowance gets a minute to itself.
            if counted and counted + tokens > self._most_tokens:
                if self._ended:
                    self._timer = loop.call_at(self._ended[0][0], self._grant)
                return
            claim = claims.popleft()
            claim.tokens = tokens
            claim.granted.set()
            self._flying.add(claim)
            del self._waiting[run_id]
            if claims:
                self._waiting[run_id] = claims

    def _expected(self, claim: _Claim) -> int:
        """As dense and as long as the worst of the latest answers."""
        if not claim.size:
            return 0
        density = max((density for density, _ in self._answers), default=1.0)
        output = max((output for _, output in self._answers), default=self._max_tokens or _FIRST_GUESS_OF_OUTPUT)
        return math.ceil(claim.size * density) + output
