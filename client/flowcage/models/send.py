"""Getting one response from a server that may be busy or down."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
from pydantic_ai.messages import ModelResponse

from flowcage.models.errors import Fault
from flowcage.models.prompt_cache import Prefixes
from flowcage.models.query import Query, Receipt
from flowcage.models.rate_limits import Traffic
from flowcage.providers.heartbeat import busy
from flowcage.providers.model.payer import AskAgain
from flowcage.providers.model.throttle import Throttle
from flowcage.seam.agents import AgentRequest

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
LONGEST_RETRY_AFTER = 600.0
# For a server that has never answered, which is more likely mistyped than restarting, and for a reply of the wrong
# shape, which is paid for each time.
FEW_RETRIES = 2

Send = Callable[[Query, Receipt], Awaitable[ModelResponse]]


@dataclass(frozen=True)
class Gates:
    """What a request to one model passes, in this order. All runs share them, so their time is not a child's own."""

    prefixes: Prefixes
    traffic: Traffic
    throttle: Throttle


@dataclass(frozen=True)
class Retrier:
    send_once: Send
    request: AgentRequest
    gates: Gates
    max_retries: int

    async def send(self, query: Query) -> ModelResponse:
        """Raises the `Fault` that waiting did not, or would not, cure."""
        retries, throttle = 0, self.gates.throttle
        while True:
            receipt = Receipt()
            async with (
                self.gates.prefixes.turn(self.request, query, receipt),
                self.gates.traffic.turn(self.request, query, receipt),
                throttle.slot(self.request.report.waiting) as ticket,
            ):
                try:
                    response = await self.send_once(query, receipt)
                except AskAgain:
                    continue
                except Fault as fault:
                    if retries >= self._retries_for(fault):
                        fault.tries = retries + 1
                        raise
                    # A Retry-After of 0, or a date in the past, would use up every retry at once.
                    wait = fault.retry_after or _backoff(retries)
                    if fault.cause != "unreadable":
                        throttle.slow_down(ticket)
                    if fault.retry_after or fault.cause == "rate_limit":
                        throttle.pause(wait)
                else:
                    throttle.note_answer()
                    return response
            with busy(self.request, f"asking again in {wait:.1f} s"):
                await anyio.sleep(wait)
            retries += 1

    def _retries_for(self, fault: Fault) -> int:
        if (fault.retry_after or 0) > LONGEST_RETRY_AFTER:
            return 0
        if fault.cause == "unreadable" or (fault.cause == "unreachable" and not self.gates.throttle.has_answered):
            return min(self.max_retries, FEW_RETRIES)
        return self.max_retries if fault.cause in ("rate_limit", "outage", "slow", "unreachable") else 0


def _backoff(retries: int) -> float:
    return min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2.0 ** min(retries, 16)) * random.uniform(0.75, 1)
