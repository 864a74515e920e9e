"""Tokens and dollars, and how a provider asks before it spends them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from pydantic import Field

from flowcage.seam.errors import invalid
from flowcage.seam.model import Frozen

_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class Usage(Frozen):
    input_tokens: int = Field(default=0, ge=0)
    """All of them, the cached ones included."""
    output_tokens: int = Field(default=0, ge=0)
    cache_read_tokens: int = Field(default=0, ge=0)
    cache_write_tokens: int = Field(default=0, ge=0)
    cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """In US dollars. `None` if any of these tokens has no known price."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage.total((self, other))

    def exceeds(self, other: "Usage") -> bool:
        return self.input_tokens + self.output_tokens > other.input_tokens + other.output_tokens

    @staticmethod
    def total(parts: Iterable["Usage"]) -> "Usage":
        used = [part for part in parts if part.input_tokens or part.output_tokens or part.cost is not None]
        costs = [part.cost for part in used if part.cost is not None]
        counts: dict[str, Any] = {name: sum(getattr(part, name) for part in used) for name in _COUNTS}
        return Usage(**counts, cost=sum(costs) if used and len(costs) == len(used) else None)


class Spend(Frozen):
    """What one run, or many, have used."""

    total: Usage = Field(default_factory=Usage)
    by_model: dict[str, Usage] = Field(default_factory=dict)
    lost_cost: float = 0
    """The most that requests can have cost whose answers never came, or have not come yet."""

    @staticmethod
    def of(charges: Iterable["Charge"]) -> "Spend":
        by_model: defaultdict[str, list[Usage]] = defaultdict(list)
        lost = 0.0
        for charge in charges:
            if charge.usage is None:
                lost += charge.cost
            elif charge.usage != _NOTHING:
                by_model[charge.model].append(charge.usage)
                # A reply that broke off may have cost more than the part that was reported.
                lost += 0 if charge.usage.cost is None else charge.cost - charge.usage.cost
        totals = {model: Usage.total(usages) for model, usages in by_model.items()}
        return Spend(total=Usage.total(totals.values()), by_model=totals, lost_cost=lost)


@dataclass(slots=True)
class Charge:
    """One request to a model, or all that a child used which did not reserve."""

    model: str
    cost: float = 0
    """What counts against a ceiling: the most that it can cost, until that is known."""
    usage: Usage | None = None
    in_flight: bool = False
    call_key: str = ""
    """The call that it belongs to."""


class CallSpend(NamedTuple):
    """What one call has used, and the model that answered it last."""

    usage: Usage | None = None
    model: str | None = None
    requested_model: str | None = None


_NOTHING = Usage()


def spend_by_call(charges: Iterable[Charge]) -> dict[str, CallSpend]:
    """By the call's key. `charges` must be in the order in which they were made."""
    found: dict[str, CallSpend] = {}
    for charge in charges:
        used = charge.usage
        if charge.call_key and used and (used.input_tokens or used.output_tokens or used.cost):
            earlier = found.get(charge.call_key, CallSpend()).usage
            found[charge.call_key] = CallSpend(earlier + used if earlier else used, charge.model or None)
    return found


class Quote(Frozen):
    """The most that one request to a model can cost. The prices are `None` if they are unknown."""

    model: str
    input_cost: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """In US dollars, for all of the input at its dearest."""
    output_price: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """In US dollars for one token."""
    most_output_tokens: int | None = Field(default=None, ge=1)
    """The request's own limit, or the model's."""
    least_output_tokens: int = Field(default=256, ge=1)
    """With room for fewer, the request is not worth sending."""
    size: int = Field(default=0, ge=0)
    """Of the request, in bytes. It waits until the host has memory for it."""

    def cost(self, output_tokens: float) -> float:
        """The most that the request can cost if its reply has this many tokens."""
        return (self.input_cost or 0) + (output_tokens * self.output_price if self.output_price else 0)


class Reservation:
    """Permission to send one request. End it with `settle` or `lose`: until then its room is held."""

    output_limit: int | None = None
    """Under a ceiling, the limit on output tokens that the request must carry."""

    def settle(self, usage: Usage, model: str | None = None) -> None:
        """What the request used, and the model that really answered. For one that was refused, give `Usage()`."""

    def lose(self, usage: Usage | None = None, model: str | None = None) -> None:
        """The answer was lost, so the request counts in full. `usage` is what the server had reported by then."""


class Meter:
    """`request.meter`. This base allows everything, so a provider also works on a request that was made by hand."""

    has_ceiling = False

    async def reserve(self, quote: Quote) -> Reservation:
        """Call this before every request to a model. It waits while other requests hold the room that this one needs.

        A child may hold several reservations at once. Raises `BUDGET_EXCEEDED` once the run's budget is spent. It
        never returns if the run stops at its ceiling, or if a drain puts the child aside.
        """
        return Reservation()


def check_dollars(max_cost: object) -> None:
    if max_cost is not None and not (type(max_cost) in (int, float) and 0 < cast("float", max_cost) < math.inf):
        raise invalid(f"max_cost must be a positive number of US dollars, not {max_cost!r}")
