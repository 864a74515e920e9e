"""One child's part of the ledger: its reservations, or else the cost that it reports."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import anyio

from flowcage.engine.countdown import Countdown
from flowcage.engine.memory.budget import Claim
from flowcage.engine.run.ledger import Ledger
from flowcage.seam.agents import Reporter
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.spending import CallSpend, Charge, Meter, Quote, Reservation, Usage
from flowcage.seam.text import clip, well_formed

_SCOPE_POLL_SECONDS = 0.05
_MODEL_NAME_LENGTH = 200
_NOTHING_YET = CallSpend()
# Agents report their cost just before they answer, and an answer that is paid for must not be thrown away.
_SECONDS_TO_ANSWER = 0.5


class ChildStatus(Reporter):
    """What the meter needs of its `Child`. This base stands in for one that is closed."""

    @property
    def must_step_aside(self) -> bool:
        return False


class ChildMeter(Meter):
    """If the child reserves its requests, they are the charges. If not, all that it reports is one charge."""

    _unserved: frozenset[Claim] = frozenset()
    """Its requests that wait for memory."""
    _began_at = 0.0

    def __init__(self, ledger: Ledger, call_key: str, model: str | None, status: ChildStatus) -> None:
        self.has_ceiling = ledger.has_ceiling
        self.status = status
        self.reported: Usage | None = None
        self.requested_model: str | None = None
        """Set by the child's first reservation."""
        self._ledger = ledger
        self._key = call_key
        self._before = ledger.spent_before.get(call_key, _NOTHING_YET)
        self._scripts_model = model
        self._answered_by: str | None = None
        self._position = 0
        self._requests: list[_Reserved] = []
        self._settled: Usage | None = None
        self._has_sent = self._is_retrying = self._is_behind_first_child = self._has_answered = False
        self._stopper: asyncio.Task[None] | None = None
        self._spent_more: asyncio.Event

    @property
    def spent(self) -> CallSpend:
        """By the call, in this attempt."""
        if self.reported is None and self.requested_model is None and self._answered_by is None:
            return self._before
        own, before = self._own_usage, self._before
        usage = before.usage + own if before.usage and own else own or before.usage
        return CallSpend(usage, self._answered_by or before.model, self.requested_model or before.requested_model)

    @property
    def _own_usage(self) -> Usage | None:
        """A child that reserves need not report as well."""
        if self.reported is None or (self._settled is not None and self._settled.exceeds(self.reported)):
            return self._settled
        return self.reported

    @property
    def has_spent(self) -> bool:
        return self.reported is not None or self._has_sent

    @property
    def has_requests_in_flight(self) -> bool:
        return any(each.charge.in_flight for each in self._requests)

    @property
    def waits_for_first_child(self) -> bool:
        return self._is_behind_first_child and self._ledger.first_child is not None

    async def admit(self) -> WorkflowError | None:
        """Why the child may not start, if the budget is spent. At a ceiling this waits, and the run then stops."""
        ledger = self._ledger
        while self.has_ceiling and not ledger.budget_refusal():
            async with self.status.between_turns():
                if reached := await ledger.reached_ceiling():
                    await ledger.wait_at_ceiling(self, reached)
                elif ledger.first_child is not None:
                    self._is_behind_first_child = True
                    await ledger.wait_for_a_change()
                    self._is_behind_first_child = False
                else:
                    ledger.first_child = None if ledger.knows_costs else self
                    return None
        return None if ledger.budget is None else ledger.budget_refusal()

    def report(self, total: Usage) -> None:
        before, self.reported = self.reported, total
        self._ledger.set_usage(self, self._own_usage or total)
        if self.requested_model is None:
            self._charge_the_report(total)
            if self.has_ceiling and not self._has_answered and (total.cost or 0) > ((before and before.cost) or 0):
                if self._stopper is None:
                    self._spent_more, self._stopper = asyncio.Event(), asyncio.create_task(self._stop_at_ceiling())
                self._spent_more.set()

    def name_model(self, name: str) -> None:
        self._answered_by = _name(name)
        if self.requested_model is None and self.reported is not None:
            self._charge_the_report(self.reported)

    def _charge_the_report(self, total: Usage) -> None:
        if total.cost is not None:
            self._note_known_costs()
        self._position = self._position or self._ledger.new_position()
        model = self._answered_by or self._scripts_model or ""
        self._ledger.charge(self._position, Charge(model, total.cost or 0, total, call_key=self._key))

    def _note_known_costs(self) -> None:
        if not self._ledger.knows_costs:
            self._ledger.knows_costs, self._ledger.first_child = True, None
            self._ledger.wake()

    async def _stop_at_ceiling(self) -> None:
        """A child that does not reserve cannot be held back, so its run ends while it is still spending."""
        ledger = self._ledger
        # A store that fails stops the run by itself.
        with suppress(WorkflowError):
            while True:
                await self._spent_more.wait()
                self._spent_more.clear()
                if reached := await ledger.reached_ceiling():
                    break
            with anyio.move_on_after(_SECONDS_TO_ANSWER):
                await self._spent_more.wait()
            ledger.stop_at_ceiling(
                "a child reached it while running, and a command or an agent that is stopped starts again",
                reached,
            )

    def note_answer(self) -> None:
        """The child has answered or is being stopped, so what it reports from now on is no reason to stop it."""
        self._has_answered = True
        if self._stopper is not None:
            self._stopper.cancel()

    def fault(self) -> WorkflowError | None:
        """For a child that has replied: a limit must not go unenforced because the provider keeps silent."""
        used = self._own_usage
        if used is None and self._ledger.budget is not None:
            message = "the run has a budget, but its provider reports no usage; drop the budget or report usage"
            return WorkflowError(ErrorCode.INVALID_ARGUMENT, message, limit="budget")
        if self.has_ceiling and self.requested_model is None and (used is None or used.cost is None):
            message = "the run has a max_cost, but its provider reports no cost; drop the ceiling or report the cost"
            return WorkflowError(ErrorCode.INVALID_ARGUMENT, message, limit="max_cost")
        return None

    def close(self) -> None:
        """Its requests in flight are lost: nobody need wait for them any more."""
        self.note_answer()
        if self._requests:
            _lose(self._requests)
        if self._ledger.first_child is self:
            self._ledger.first_child = None
        if self.has_ceiling:
            self._ledger.wake()

    async def reserve(self, quote: Quote) -> Reservation:
        self.requested_model = _name(quote.model)
        self._note_known_costs()
        self._began_at = self._began_at or time.monotonic()
        # A task that asks again may have given up on its earlier request, and must not wait for that for ever.
        doubtful = [each for each in self._requests if each.charge.in_flight and each.may_be_forgotten]
        grace = self._ledger.setup.grace_seconds
        giving_up = Countdown(grace, lambda: _lose(doubtful)) if doubtful else None
        sizes, reserved = self._ledger.setup.sizes, None
        memory = sizes.request(quote.size, self._began_at)
        # A child that asks again may have given up on its earlier request, and must not wait behind that.
        memory.is_blocked = lambda: self._ledger.is_at_ceiling(self) or bool(self._unserved - {memory})
        try:
            async with self.status.between_turns():
                with self.status.waiting():
                    await self._wait_for_memory(memory)
                    while reserved is None:
                        reserved = await self._try(quote)
                    reserved.memory = memory
                    self._ledger.cancel_ceiling_timeout()
                    await self._ledger.setup.journal.flush()
                if self.status.must_step_aside:
                    reserved.settle(Usage())
        except BaseException:
            sizes.budget.release(memory)
            if reserved is not None:
                reserved.settle(Usage())
            raise
        finally:
            if giving_up is not None:
                giving_up.cancel()
        self._has_sent = True
        return reserved

    async def _wait_for_memory(self, memory: Claim) -> None:
        sizes = self._ledger.setup.sizes
        sizes.require_room_for(memory.size)
        self._unserved |= {memory}
        try:
            await sizes.budget.acquire(memory)
        finally:
            self._unserved -= {memory}

    async def _try(self, quote: Quote) -> "_Reserved | None":
        ledger, setup = self._ledger, self._ledger.setup
        if refusal := ledger.budget_refusal():
            raise refusal
        is_priced = quote.input_cost is not None and quote.output_price is not None
        if not self.has_ceiling:
            tokens = quote.most_output_tokens
            return self._grant(quote, ledger.new_position(), quote.cost(tokens) if is_priced and tokens else 0)
        if not is_priced:
            raise invalid(f"the model {quote.model!r} has no known price, so max_cost cannot hold: give its prices")
        least, most = ledger.bounds(quote)
        if setup.spec.plan.max_cost is not None:
            room = setup.spec.plan.max_cost - ledger.cost
            # A limit is lowered only for want of money, and not for room that is merely reserved.
            if room < most and ledger.in_flight:
                await ledger.wait_for_a_change()
                return None
            if room < least * (1 - 1e-9):
                await ledger.wait_at_ceiling(self, "run", needs=least)
                return None
            most = min(most, room)
        if setup.scope_max_cost is not None:
            return await self._try_in_scope(
                quote, least, max(least, min(most, setup.scope_max_cost)), setup.scope_max_cost
            )
        return self._grant(quote, ledger.new_position(), most)

    async def _try_in_scope(self, quote: Quote, least: float, most: float, ceiling: float) -> "_Reserved | None":
        """The store decides, since the scope's other runs may be on other workers."""
        ledger, model = self._ledger, _name(quote.model)
        # Held against the run's own ceiling while the store is asked.
        position, charge = ledger.new_position(), Charge(model, most, in_flight=True, call_key=self._key)
        ledger.charge(position, charge, stored=True)
        granted: float | None = 0
        try:
            async with ledger.asking_the_store:
                granted = await ledger.setup.journal.take_from_scope(ceiling, position, charge, least)
                if granted is None:
                    await asyncio.sleep(_SCOPE_POLL_SECONDS)
        finally:
            ledger.charge(position, Charge(model, granted or 0, Usage()), stored=True)
        if granted or (granted == 0 and not most):
            return self._grant(quote, position, granted)
        ledger.forget(position)
        if granted is not None:
            await ledger.wait_at_ceiling(self, "scope", needs=least)
        return None

    def _grant(self, quote: Quote, position: int, cost: float) -> "_Reserved":
        charge = Charge(_name(quote.model), cost, in_flight=True, call_key=self._key)
        if self._is_retrying:
            self._is_retrying = False
            self._ledger.count("retries", 1, charge.model)
        reserved = _Reserved(position, charge, self._end_request)
        self._requests.append(reserved)
        reserved.output_limit = _output_limit(quote, cost) if self.has_ceiling else None
        self._ledger.charge(position, charge)
        return reserved

    def _end_request(self, request: "_Reserved", charge: Charge, outcome: str) -> None:
        ledger, before, request.charge = self._ledger, request.charge, charge
        if request.memory is not None:
            ledger.setup.sizes.budget.release(request.memory)
            request.memory = None
        if before.in_flight:
            self._is_retrying = outcome != "answered"
            ledger.count("requests", 1, charge.model, outcome=outcome)
        if outcome == "answered" and self.has_ceiling:
            ledger.note_request(charge.cost, request.reserved)
        if request.has_reply:
            self._answered_by = charge.model
        if charge.usage is not None and outcome != "refused":
            if before.usage is None and self._settled is not None:
                self._settled += charge.usage
            else:
                self._settled = Usage.total(each.charge.usage for each in self._requests if each.charge.usage)
            ledger.set_usage(self, self._own_usage or self._settled)
        ledger.charge(request.position, charge)


class _Reserved(Reservation):
    def __init__(self, position: int, charge: Charge, end: Callable[["_Reserved", Charge, str], None]) -> None:
        self.position = position
        self.charge = charge
        self.reserved = charge.cost
        self.has_reply = False
        self.memory: Claim | None = None
        self._end = end
        self._task = asyncio.current_task()

    @property
    def may_be_forgotten(self) -> bool:
        return self._task is None or self._task.done() or self._task is asyncio.current_task()

    def settle(self, usage: Usage, model: str | None = None) -> None:
        # Tokens of an unknown price count as all that was reserved for them.
        unpriced = self.reserved if usage.input_tokens or usage.output_tokens else 0
        cost = unpriced if usage.cost is None else usage.cost
        self._replace(cost, usage, model, "refused" if usage == Usage() else "answered")

    def lose(self, usage: Usage | None = None, model: str | None = None) -> None:
        # A child that is cancelled tells what it had received only after the engine has written its request off.
        if self.charge.usage is None:
            self._replace(max(self.reserved, (usage and usage.cost) or 0), usage, model, "lost")

    def _replace(self, cost: float, usage: Usage | None, model: str | None, outcome: str) -> None:
        self.has_reply = bool(model) or outcome == "answered"
        model = _name(model) if model else self.charge.model
        # A finished task keeps its prompt.
        self._task = None
        self._end(self, replace(self.charge, model=model, cost=cost, usage=usage, in_flight=False), outcome)


def _lose(requests: list[_Reserved]) -> None:
    for request in requests:
        if request.charge.in_flight:
            request.lose()


def _output_limit(quote: Quote, dollars: float) -> int | None:
    """The most output that `dollars` pay for."""
    most = quote.most_output_tokens
    if not quote.output_price or (most is not None and dollars >= quote.cost(most)):
        return most
    return max(1, math.floor((dollars - (quote.input_cost or 0)) / quote.output_price + 1e-6))


def _name(model: str) -> str:
    return well_formed(clip(model, _MODEL_NAME_LENGTH))
