"""A run's tokens and dollars, and its two limits on them: `budget` and `max_cost`."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Literal

from flowcage.engine.countdown import Countdown
from flowcage.engine.measures import Counted
from flowcage.engine.run.setup import Setup
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.spending import CallSpend, Charge, Meter, Quote, Spend, Usage, spend_by_call

Ceiling = Literal["run", "scope"]


class Ledger:
    def __init__(self, setup: Setup, running: Callable[[], int], stop_run: Callable[[WorkflowError], None]) -> None:
        self.setup = setup
        self.has_ceiling = setup.spec.plan.max_cost is not None or setup.scope_max_cost is not None
        self.budget = setup.spec.plan.budget
        self._running = running
        self._stop_run = stop_run
        history = setup.journal.history
        self._past = [*history.charges, *history.progress.charges]
        self._carried_over = Spend.of(history.progress.charges).total
        self._next_position = count(history.progress.last_charge + 1).__next__
        self._charges: dict[int, Charge] = {}
        self._usages: dict[Meter, Usage] = {}
        self.cost = math.fsum(charge.cost for charge in self._past)
        """What counts against `max_cost`: what was spent, what was lost, and what is reserved."""
        counted = history.progress.charges if setup.spec.reuse.has_own_budget else self._past
        self.output_tokens = Spend.of(counted).total.output_tokens
        """What counts against `budget`."""
        self.in_flight: dict[int, Charge] = {}
        """By position."""
        models = {key: CallSpend(model=spent.model) for key, spent in spend_by_call(history.charges).items()}
        self.spent_before = models | spend_by_call(history.progress.charges)
        """By key: what a call used in this attempt before it was interrupted, and which model last answered it."""
        costs = [charge.usage.cost for charge in self._past if charge.usage and charge.usage.cost is not None]
        self._dearest = max(costs, default=0)
        self._has_overrun = False
        self.knows_costs = bool(costs) or setup.default_provider.reports_costs
        """Whether the provider has shown that it reports costs. Until then a ceiling lets only one child run."""
        self.first_child: Meter | None = None
        """The one child that runs until costs are known."""
        self.asking_the_store = asyncio.Lock()
        """Children ask for room in their scope one at a time. Otherwise those that wait would overload the store."""
        self._changed = asyncio.Event()
        self._may_have_room = asyncio.Event()
        self._stuck: Counter[Meter] = Counter()
        self._last_chance: Countdown | None = None

    def set_usage(self, meter: Meter, total: Usage) -> None:
        before = self._usages.get(meter)
        self.output_tokens += total.output_tokens - (before.output_tokens if before else 0)
        self._usages[meter] = total

    def new_position(self) -> int:
        return self._next_position()

    def charge(self, position: int, charge: Charge, *, stored: bool = False) -> None:
        """Adds a charge, or replaces the one at `position`. With `stored`, the store has it already or needs none."""
        before = self._charges.get(position)
        added = charge.cost - (before.cost if before else 0)
        self.cost += added
        self._charges[position] = charge
        if charge.in_flight:
            self.in_flight[position] = charge
        else:
            self.in_flight.pop(position, None)
        used = charge.usage
        if self.setup.measures.counters and used:
            known = (before and before.usage) or Usage()
            self.count("tokens", used.input_tokens - known.input_tokens, charge.model, type="input")
            self.count("tokens", used.output_tokens - known.output_tokens, charge.model, type="output")
            self.count("cost", (used.cost or 0) - (known.cost or 0), charge.model)
        if not stored:
            self.setup.journal.set_charge(position, charge, added)
        # A provisional charge must not wake the children at the ceiling: each would make its own, and wake the rest.
        self.wake(stuck_too=not stored)

    def count(self, what: Counted, amount: float, model: str, **about: str) -> None:
        if self.setup.measures.counters:
            self.setup.measures.count(what, amount, model=model, scope=self.setup.spec.scope or "", **about)

    def forget(self, position: int) -> None:
        self.cost -= self._charges.pop(position).cost

    def note_request(self, cost: float, reserved: float) -> None:
        self._dearest = max(self._dearest, cost)
        self._has_overrun |= cost > reserved * (1 + 1e-9)

    def bounds(self, quote: Quote) -> tuple[float, float]:
        """The least and the most dollars to reserve for a request.

        A server that ignores a low limit would pass the ceiling with the run's last request. So a reservation is not
        lowered beneath what a request has really cost, and once one has cost more than its own, none is beneath that.
        """
        most_tokens = quote.most_output_tokens or math.inf
        most = max(quote.cost(most_tokens), self._dearest if self._has_overrun else 0)
        return max(quote.cost(min(most_tokens, quote.least_output_tokens)), min(most, self._dearest)), most

    def wake(self, *, stuck_too: bool = True) -> None:
        for event in (self._changed, self._may_have_room) if stuck_too else (self._changed,):
            event.set()
            event.clear()

    def budget_refusal(self) -> WorkflowError | None:
        if self.budget is not None and self.output_tokens >= self.budget:
            message = f"the budget is spent ({self.output_tokens} of {self.budget} output tokens)"
            return WorkflowError(ErrorCode.BUDGET_EXCEEDED, message, limit="budget")
        return None

    async def reached_ceiling(self) -> Ceiling | None:
        """Which ceiling is reached, not counting what is only reserved."""
        setup, settled = self.setup, self.cost - sum(each.cost for each in self.in_flight.values())
        if setup.spec.plan.max_cost is not None and settled >= setup.spec.plan.max_cost:
            return "run"
        if setup.scope_max_cost is None:
            return None
        return "scope" if await setup.journal.settled_in_scope() >= setup.scope_max_cost else None

    async def wait_for_a_change(self) -> None:
        await self._changed.wait()

    async def wait_at_ceiling(self, meter: Meter, reached: Ceiling, *, needs: float | None = None) -> None:
        """The run stops once every child is here, so that each can finish what it has been paid for.

        `needs` is the least that a running child's next request must reserve.
        """
        why = "no further child may start" if needs is None else f"the next request could cost ${needs:.4f}"
        self._stuck[meter] += 1
        try:
            if len(self._stuck) >= self._running():
                self.stop_at_ceiling(why, reached)
            elif needs is not None and self._last_chance is None:
                # A sibling may be waiting for this very child.
                self._last_chance = Countdown(self.setup.grace_seconds, lambda: self.stop_at_ceiling(why, reached))
            await self._may_have_room.wait()
        finally:
            self._stuck -= Counter([meter])

    def is_at_ceiling(self, meter: Meter) -> bool:
        return meter in self._stuck

    def stop_at_ceiling(self, why: str, reached: Ceiling) -> None:
        of_scope = reached == "scope"
        whose, ceiling = (
            ("its scope's ", self.setup.scope_max_cost) if of_scope else ("", self.setup.spec.plan.max_cost)
        )
        lost = self.spend().lost_cost
        spent = f", with ${self.cost - lost:.4f} spent"
        if lost:
            spent += f" and ${lost:.4f} set aside for requests that got no whole answer, as after a server's error"
        message = (
            f"the run stopped at {whose}max_cost (${ceiling:g}){'' if of_scope else spent}: {why}. "
            "Its finished work is kept; resume it under a higher ceiling"
        )
        self._stop_run(WorkflowError(ErrorCode.COST_LIMIT, message, limit="max_cost"))

    def cancel_ceiling_timeout(self) -> None:
        if self._last_chance is not None:
            self._last_chance.cancel()
            self._last_chance = None

    def overshoots(self) -> list[str]:
        budget, ceiling, found = self.setup.spec.plan.budget, self.setup.spec.plan.max_cost, []
        if budget is not None and self.output_tokens > budget and self._usages:
            found.append(
                f"the run used {self.output_tokens} output tokens, which is over its budget of {budget}: "
                "a budget stops the next request, but not those that have begun"
            )
        if ceiling is not None and self.cost > ceiling * (1 + 1e-9) and self._charges:
            why = "a request cost more than was reserved for it"
            if not self._has_overrun:
                why = "a child that does not reserve its requests can only be stopped after it reports their cost"
            found.append(f"the run cost ${self.cost:.4f}, which is over max_cost (${ceiling:g}): {why}")
        return found

    @property
    def usage(self) -> Usage:
        """Of this attempt."""
        return Usage.total([self._carried_over, *self._usages.values()])

    def spend(self) -> Spend:
        """Of all attempts."""
        return Spend.of([*self._past, *self._charges.values()])
