"""Reserving the most that each request can cost, and keeping the request within that."""

import re
from dataclasses import replace

from pydantic_ai.messages import ModelResponse
from pydantic_ai.settings import ModelSettings

from flowcage.models.clients import ModelClient
from flowcage.models.errors import Fault
from flowcage.models.prices import Pricing
from flowcage.models.query import Exchange, Query, Receipt
from flowcage.models.sizes import InputBound
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import misconfigured
from flowcage.seam.spending import Quote, Reservation, Usage

# Under a ceiling every request needs a limit. Where the host set none, it starts here, and grows if a reply reaches it.
_FIRST_LIMIT = 8192
_FIRST_LIMIT_WITH_REASONING = 32_768
_HIGHEST_LIMIT = 131_072
_LEAST = 256
# Anthropic's smallest budget for thinking is 1,024 tokens, and the limit must be above it.
_LEAST_WITH_REASONING = 2048
_ABOUT_THE_LIMIT = re.compile(r"max.{0,12}tokens|(in|for) the completion|output tokens", re.IGNORECASE)
_UNBOUNDED = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n", "n_predict", "best_of", "models")


class AskAgain(Exception):
    """A request failed only for a limit on its output that the host never set, and that has now been changed."""


def check_bounded(client: ModelClient, pricing: Pricing) -> None:
    """Raises unless it is known how much a request to this model can cost."""
    for name in pricing.unpriced:
        raise misconfigured(
            f"max_cost needs a price for every model that a script may ask for, and none is known for {name}: give "
            f'the provider prices = {{"{name}" = {{input = ..., output = ...}}}}, in US dollars for a million tokens'
        )
    for name in (name for body in client.extra_bodies for name in body if name in _UNBOUNDED):
        raise misconfigured(
            f"max_cost cannot bound a request to {client} whose extra_body has {name}: "
            "leave that out, and use the setting max_tokens for a limit"
        )
    if not client.takes_max_tokens:
        raise misconfigured(f"max_cost needs a limit on each reply, and {client} takes none: use another model")


class Payer:
    """Belongs to one child."""

    def __init__(self, request: AgentRequest, client: ModelClient, pricing: Pricing, exchange: Exchange) -> None:
        self._request = request
        self._client = client
        self._pricing = pricing
        self._exchange = exchange
        self._input = InputBound()
        reasons = bool(request.effort) or client.reasons_unasked
        self._least = _LEAST_WITH_REASONING if reasons else _LEAST
        self._highest = client.max_tokens or client.most_output_tokens or _HIGHEST_LIMIT
        self._most = client.max_tokens or min(self._highest, _FIRST_LIMIT_WITH_REASONING if reasons else _FIRST_LIMIT)

    async def send(self, query: Query, receipt: Receipt) -> ModelResponse:
        """As `Exchange.send`, but it may also raise `AskAgain`, and whatever the run's meter raises."""
        reservation = await self._request.meter.reserve(quote := self._quote(query))
        if limit := reservation.output_limit:
            query = replace(query, settings=query.settings | ModelSettings(max_tokens=limit))
        try:
            response = await self._exchange.send(query, receipt)
        except Fault as fault:
            if limit and self._adapt(fault, limit, receipt):
                raise AskAgain from None
            raise
        finally:
            self._settle(reservation, quote, query, receipt)
        # Its next reply may well be as long, and one that is cut off is paid for in vain.
        self._least = max(self._least, response.usage.output_tokens)
        return response

    def _quote(self, query: Query) -> Quote:
        input_cost, output_price = self._pricing.dearest(self._input.most_tokens(query))
        most = self._most if self._request.meter.has_ceiling else self._highest
        return Quote(
            model=self._client.endpoint.name,
            input_cost=input_cost,
            output_price=output_price,
            most_output_tokens=most,
            least_output_tokens=min(self._least, most),
        )

    def _settle(self, reservation: Reservation, quote: Quote, query: Query, receipt: Receipt) -> None:
        if receipt.was_refused:
            reservation.settle(Usage())
        elif receipt.is_complete and receipt.usage is not None:
            self._warn_of_excess(quote, reservation.output_limit, receipt.usage)
            self._input.note(query, receipt.usage.input_tokens)
            reservation.settle(receipt.usage, receipt.model)
        elif receipt.is_complete and self._request.meter.has_ceiling:
            self._request.warn(f"{self._client} reports no usage, so each request counts in full against max_cost")

    def _warn_of_excess(self, quote: Quote, limit: int | None, used: Usage) -> None:
        if limit and (used.cost or 0) > ((quote.input_cost or 0) + limit * (quote.output_price or 0)) * (1 + 1e-9):
            self._request.warn(
                f"a request to {self._client} cost more than was reserved for it, so max_cost may be passed: the "
                "server ignores the limit on output, adds to the prompt, or uses a model that prices does not list"
            )

    def _adapt(self, fault: Fault, limit: int, receipt: Receipt) -> bool:
        """Whether another limit would help. Each change narrows what is left to try."""
        if fault.cause == "cut_off":
            written = receipt.usage.output_tokens if receipt.usage else limit
            # A reply that ends well short of a limit which was not lowered met one of the server's own.
            if limit >= self._highest or (limit >= self._most and written < limit / 2):
                return False
            if limit >= self._most:
                self._most = min(self._highest, 4 * limit)
            self._least = max(self._least, 2 * limit)
            return True
        is_too_high = fault.cause in ("rejected", "too_long") and _ABOUT_THE_LIMIT.search(fault.said)
        if is_too_high and self._client.max_tokens is None and limit >= 2 * _LEAST:
            self._highest = self._most = limit // 2
            return True
        return False
