"""A run's tokens and dollars, and its two limits on them: `budget` and `max_cost`."""

import asyncio
import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from flowcage.engine.countdown import Countdown
from flowcage.engine.measures import Counted
from flowcage.engine.run.setup import Setup
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.spending import Charge, Meter, Quote, Reservation, Spend, Usage
from flowcage.seam.text import clip, well_formed

# With less room than this, a request would rather wait for its siblings' than risk a reply that is cut off.
_COMFORTABLE_OUTPUT_TOKENS = 8192
_SCOPE_POLL_SECONDS = 0.05
_MODEL_NAME_LENGTH = 200


class Ledger:
    def __init__(self, setup: Setup, running: Callable[[], int], stop_run: Callable[[WorkflowError], None]) -> None:
        self.setup = setup
        self._running = running
        self._stop_run = stop_run
        history, journal = setup.history, setup.journal
        self._past = [*history.charges, *history.progress.charges]
        self._carried_over = Spend.of(history.progress.charges).total
        self._next_position = journal.next_position if journal else count(1).__next__
        self._charges: dict[int, Charge] = {}
        self._usages: dict[Account, Usage] = {}
        self.cost = math.fsum(charge.cost for charge in self._past)
        """What counts against `max_cost`: what was spent, what was lost, and what is reserved."""
        counted = self._past if setup.reuse.keep_spent else history.progress.charges
        self.output_tokens = Spend.of(counted).total.output_tokens
        """What counts against `budget`."""
        self.in_flight: dict[Account, Charge] = {}
        self.asking_the_store = asyncio.Lock()
        """One child at a time, or those that wait for room in their scope would keep the store from all else."""
        self._changed = asyncio.Event()
        self._may_have_room = asyncio.Event()
        self._stuck: set[Account] = set()
        self._last_chance: Countdown | None = None

    @property
    def has_ceiling(self) -> bool:
        return self.setup.plan.max_cost is not None or self.setup.scope_max_cost is not None

    def set_usage(self, account: "Account", total: Usage) -> None:
        before = self._usages.get(account)
        self.output_tokens += total.output_tokens - (before.output_tokens if before else 0)
        self._usages[account] = total

    def new_position(self) -> int:
        return self._next_position()

    def charge(self, position: int, charge: Charge, *, stored: bool = False) -> None:
        before = self._charges.get(position)
        added = charge.cost - (before.cost if before else 0)
        self.cost += added
        self._charges[position] = charge
        if self.setup.measures.counters and (used := charge.usage):
            known = (before and before.usage) or Usage()
            self.count("tokens", used.input_tokens - known.input_tokens, charge.model, type="input")
            self.count("tokens", used.output_tokens - known.output_tokens, charge.model, type="output")
            self.count("cost", (used.cost or 0) - (known.cost or 0), charge.model)
        if self.setup.journal is not None and not stored:
            self.setup.journal.set_charge(position, charge, added)
        # What is only held while the store is asked is no news to those at a ceiling, who would ask it again.
        self.wake(stuck_too=not stored)

    def count(self, what: Counted, amount: float, model: str, **about: str) -> None:
        if self.setup.measures.counters:
            scope = self.setup.journal and self.setup.journal.lease.scope
            self.setup.measures.count(what, amount, model=model, scope=str(json.loads(scope)) if scope else "", **about)

    def forget(self, position: int) -> None:
        self.cost -= self._charges.pop(position).cost

    def wake(self, *, stuck_too: bool = True) -> None:
        for event in (self._changed, self._may_have_room) if stuck_too else (self._changed,):
            event.set()
            event.clear()

    def budget_refusal(self) -> WorkflowError | None:
        if (budget := self.setup.plan.budget) is not None and self.output_tokens >= budget:
            message = f"the budget is spent ({self.output_tokens} of {budget} output tokens)"
            return WorkflowError(ErrorCode.BUDGET_EXCEEDED, message, limit="budget")
        return None

    async def wait_for_siblings(self) -> None:
        await self._changed.wait()

    async def wait_at_ceiling(self, account: "Account", *, of_scope: bool, patient: bool) -> None:
        """The run stops once every child is here, so that each can finish what it has been paid for."""

        def stop() -> None:
            whose, ceiling = ("its scope's ", self.setup.scope_max_cost) if of_scope else ("", self.setup.plan.max_cost)
            spent = "" if of_scope else f", with ${self.cost:.4f} spent"
            message = (
                f"the run stopped at {whose}max_cost (${ceiling:g}){spent}: the next request could have passed it. "
                "Its work is kept; resume it under a higher ceiling"
            )
            self._stop_run(WorkflowError(ErrorCode.COST_LIMIT, message, limit="max_cost"))

        self._stuck.add(account)
        try:
            if len(self._stuck) >= self._running():
                stop()
            elif not patient and self._last_chance is None:
                # A sibling may be waiting for this very child.
                self._last_chance = Countdown(self.setup.limits.dispose_grace_ms / 1000, stop)
            await self._may_have_room.wait()
        finally:
            self._stuck.discard(account)

    def went_on(self) -> None:
        if self._last_chance is not None:
            self._last_chance.cancel()
            self._last_chance = None

    def overshoots(self) -> list[str]:
        budget, ceiling, found = self.setup.plan.budget, self.setup.plan.max_cost, []
        if budget is not None and self.output_tokens > budget and self._usages:
            found.append(
                f"the run used {self.output_tokens} output tokens, which is over its budget of {budget}: "
                "a budget stops the next request, but not those that have begun"
            )
        if ceiling is not None and self.cost > ceiling * (1 + 1e-9) and self._charges:
            found.append(
                f"the run cost ${self.cost:.4f}, which is over max_cost (${ceiling:g}): "
                "a child that does not reserve its requests can only be checked before it starts"
            )
        return found

    def summary(self) -> dict[str, Any]:
        """Fields of a `RunSummary`."""
        spend = Spend.of([*self._past, *self._charges.values()])
        return {
            "usage": Usage.total([self._carried_over, *self._usages.values()]),
            "total_usage": spend.total,
            "usage_by_model": spend.by_model,
            "lost_cost": spend.lost_cost,
        }


class Account(Meter):
    """One child's. If it reserves its requests, they are the charges. If not, all that it reports is one charge."""

    def __init__(self, ledger: Ledger, model: str | None, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        self.has_ceiling = ledger.has_ceiling
        self.reserves = False
        self._ledger = ledger
        self._model = model or ""
        self.waiting = waiting
        self._position = 0
        self._latest: _Reserved | None = None

    def set_usage(self, total: Usage) -> None:
        self._ledger.set_usage(self, total)
        if not self.reserves:
            self._position = self._position or self._ledger.new_position()
            self._ledger.charge(self._position, Charge(self._model, total.cost or 0, total))

    async def admit(self) -> WorkflowError | None:
        """Why the child may not start, if the budget is spent. At a ceiling this waits, and the run then stops."""
        ledger, setup = self._ledger, self._ledger.setup
        while not (refusal := ledger.budget_refusal()) and self.has_ceiling:
            settled = ledger.cost - sum(charge.cost for charge in ledger.in_flight.values())
            of_run = setup.plan.max_cost is not None and settled >= setup.plan.max_cost
            if not of_run and not await self._scope_is_spent():
                break
            await ledger.wait_at_ceiling(self, of_scope=not of_run, patient=True)
        return refusal

    async def _scope_is_spent(self) -> bool:
        journal, ceiling = self._ledger.setup.journal, self._ledger.setup.scope_max_cost
        if journal is None or ceiling is None:
            return False
        await journal.settle()
        return await journal.call(journal.lease.settled_in_scope) >= ceiling

    def fault(self, used: Usage | None) -> WorkflowError | None:
        """For a child that has replied: a limit must not go unenforced because the provider keeps silent."""
        if used is None and self._ledger.setup.plan.budget is not None:
            message = "the run has a budget, but its provider reports no usage; drop the budget or report usage"
            return WorkflowError(ErrorCode.INVALID_ARGUMENT, message, limit="budget")
        if self.has_ceiling and not self.reserves and (used is None or used.cost is None):
            message = "the run has a max_cost, but its provider reports no cost; drop the ceiling or report the cost"
            return WorkflowError(ErrorCode.INVALID_ARGUMENT, message, limit="max_cost")
        return None

    def close(self) -> None:
        """Its request in flight, if any, is lost: nobody need wait for that any more."""
        if self._latest is not None:
            self._latest.lose()
        if self.has_ceiling:
            self._ledger.wake()

    async def reserve(self, quote: Quote) -> Reservation:
        self.reserves = True
        self.close()
        with self.waiting():
            while (reserved := await self._try(quote)) is None:
                pass
            self._ledger.went_on()
            if journal := self._ledger.setup.journal:
                try:
                    await journal.flush()
                except BaseException:
                    reserved.settle(Usage())
                    raise
        return reserved

    async def _try(self, quote: Quote) -> "_Reserved | None":
        ledger, setup = self._ledger, self._ledger.setup
        if refusal := ledger.budget_refusal():
            raise refusal
        tokens: float = quote.most_output_tokens or math.inf
        if not self.has_ceiling:
            known = quote.input_cost is not None and quote.output_price is not None and tokens < math.inf
            return self._grant(quote, ledger.new_position(), _cost(quote, tokens) if known else 0, None)
        if quote.input_cost is None or quote.output_price is None:
            raise invalid(f"the model {quote.model!r} has no known price, so max_cost cannot hold: give its prices")
        least = min(tokens, quote.least_output_tokens)
        if setup.plan.max_cost is not None:
            enough = max(least, min(tokens, _COMFORTABLE_OUTPUT_TOKENS)) if ledger.in_flight else least
            tokens = min(tokens, _tokens_for(quote, setup.plan.max_cost - ledger.cost))
            if tokens < enough:
                waits = ledger.in_flight
                await (
                    ledger.wait_for_siblings() if waits else ledger.wait_at_ceiling(self, of_scope=False, patient=False)
                )
                return None
        if setup.scope_max_cost is not None:
            return await self._try_in_scope(quote, min(tokens, _tokens_for(quote, setup.scope_max_cost)), least)
        return self._grant(quote, ledger.new_position(), _cost(quote, tokens), tokens)

    async def _try_in_scope(self, quote: Quote, tokens: float, least: float) -> "_Reserved | None":
        """The store decides, since the scope's other runs may be on other workers."""
        ledger = self._ledger
        position, most = ledger.new_position(), _cost(quote, max(tokens, least))
        # Held against the run's own ceiling while the store is asked.
        ledger.charge(position, held := Charge(quote.model, most, in_flight=True), stored=True)
        ledger.in_flight[self] = held
        granted: float | None = 0
        try:
            async with ledger.asking_the_store:
                granted = await self._take_from_scope(position, _name(quote.model), most, _cost(quote, least))
                if granted is None:
                    await asyncio.sleep(_SCOPE_POLL_SECONDS)
        finally:
            del ledger.in_flight[self]
            ledger.charge(position, Charge(quote.model, granted or 0, Usage()), stored=True)
        if granted or (granted == 0 and not most):
            return self._grant(quote, position, granted, tokens if granted >= most else _tokens_for(quote, granted))
        ledger.forget(position)
        if granted is not None:
            await ledger.wait_at_ceiling(self, of_scope=True, patient=False)
        return None

    async def _take_from_scope(self, position: int, model: str, most: float, least: float) -> float | None:
        journal, ceiling = self._ledger.setup.journal, self._ledger.setup.scope_max_cost
        assert journal is not None
        await journal.settle()
        taking = asyncio.ensure_future(
            journal.call(journal.lease.take_from_scope, ceiling, position, model, most, least)
        )
        try:
            return await asyncio.shield(taking)
        except asyncio.CancelledError:
            # The store goes on with it, for a request that will never be sent.
            await asyncio.wait([taking])
            if not taking.exception() and (taken := taking.result()):
                journal.set_charge(position, Charge(model, 0, Usage()), -taken)
            raise

    def _grant(self, quote: Quote, position: int, cost: float, tokens: float | None) -> "_Reserved":
        if self._latest is not None and not self._latest.was_answered:
            self._ledger.count("retries", 1, _name(quote.model))
        self._latest = _Reserved(self._ledger, self, position, Charge(_name(quote.model), cost, in_flight=True))
        self._latest.output_limit = None if tokens in (None, math.inf) else int(tokens or 0)
        return self._latest


class _Reserved(Reservation):
    def __init__(self, ledger: Ledger, account: Account, position: int, charge: Charge) -> None:
        self._ledger = ledger
        self.was_answered = False
        self._account = account
        self._position = position
        self._charge = ledger.in_flight[account] = charge
        ledger.charge(position, charge)

    def settle(self, usage: Usage, model: str | None = None) -> None:
        # Tokens of an unknown price count as all that was reserved for them.
        unpriced = self._charge.cost if usage.input_tokens or usage.output_tokens else 0
        self._replace(Charge(_name(model or self._charge.model), unpriced if usage.cost is None else usage.cost, usage))

    def lose(self) -> None:
        if self._charge.in_flight:
            self._replace(Charge(self._charge.model, self._charge.cost))

    def _replace(self, charge: Charge) -> None:
        self.was_answered = charge.usage not in (None, Usage())
        if self._charge.in_flight:
            outcome = "answered" if self.was_answered else "lost" if charge.usage is None else "refused"
            self._ledger.count("requests", 1, self._charge.model, outcome=outcome)
        if self._ledger.in_flight.get(self._account) is self._charge:
            del self._ledger.in_flight[self._account]
        self._charge = charge
        self._ledger.charge(self._position, charge)


def _cost(quote: Quote, tokens: float) -> float:
    return (quote.input_cost or 0) + (tokens * quote.output_price if quote.output_price else 0)


def _tokens_for(quote: Quote, dollars: float) -> float:
    """The most output that `dollars` pay for. Negative if they do not even pay for the input."""
    if (left := dollars - (quote.input_cost or 0)) < 0:
        return -1
    return left // quote.output_price if quote.output_price else math.inf


def _name(model: str) -> str:
    return well_formed(clip(model, _MODEL_NAME_LENGTH))
