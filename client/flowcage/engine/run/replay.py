"""The one way in which a script is answered. Answers that an earlier attempt gave come back in their old order.

Every kind of request takes the same two steps: `open` a ticket for it, then `answer` the ticket. A ticket with a
place in the old order is sent when its turn comes, and the turn waits for its answer. The others come after.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence

from flowcage.engine.run.offers import Offers
from flowcage.engine.run.order import OldOrder, Source, Ticket
from flowcage.engine.run.reuse import ReuseRules
from flowcage.engine.run.setup import Setup
from flowcage.seam.errors import WorkflowError
from flowcage.seam.journal import TOOL_KEY, StoredOutcome, without_tools
from flowcage.seam.log import CallReopened, Delivered
from flowcage.wire import messages as m
from flowcage.wire.session import Session

_SENT_AT_ONCE = 256


class Replayer:
    def __init__(
        self,
        setup: Setup,
        rules: ReuseRules,
        session: Session,
        spent: Callable[[], int],
        stop_run: Callable[[WorkflowError], None],
    ) -> None:
        self.may_linger = False
        """While calls are queued an answer may wait a moment: any call that it leads to would only join them."""
        self._occurrences: dict[str, int] = {}
        self._order = OldOrder(setup.journal.history, self._occurrences, rules.replayed)
        self._rules = rules
        history = setup.journal.history
        self.is_stepwise = history.has_base and (
            history.progress.has_retracted
            or any(
                key not in history.progress.delivered and old.attempt < setup.journal.attempt
                for key, old in history.outcomes.items()
            )
        )
        """Whether the script comes to rest after each old answer, which shows what each call has waited for."""
        self._answers = 0
        self._newest: float = 0
        self._gave_way: set[Ticket] = set()
        """Those that have given up their places, and have no answer yet."""
        self._held_timers: list[Ticket] = []
        self._session = session
        self._setup = setup
        self._journal = setup.journal
        self._readings = setup.journal.history.readings
        self._delivered_before = setup.journal.history.progress.delivered
        self._is_seeded = setup.journal.history.seed is not None
        self._spent = spent
        self._stop_run = stop_run
        self._fresh: deque[Ticket] = deque()
        self._awaited_keys: set[str] = set()
        """Of the unanswered requests that have places in the old order."""
        self._task: asyncio.Task[None] | None = None
        self._awaited: Ticket | None = None
        self._answered = asyncio.Event()
        self._moved = asyncio.Event()
        self._sent_before_ping = -1
        self._offers = Offers(self._order)
        self._refusals_behind_offers: list[tuple[Ticket, m.Answer]] | None = None
        self._patient = True
        self._closed = False

    @property
    def replaying(self) -> bool:
        return self._task is not None

    @property
    def busy(self) -> bool:
        """Whether it is replaying, and not just waiting for a call to run."""
        return self._task is not None and self._awaited is None and not self._closed

    @property
    def flowing(self) -> bool:
        """Whether a child may start. None does while answers would pile up, or the replay might yet end the run."""
        if self._journal.is_congested:
            return False
        return not self.busy and not self._session.congested

    async def wait_until_flowing(self) -> None:
        if self._journal.is_congested:
            await self._journal.wait_until_written()
        if self.busy:
            await self._moved.wait()
        await self._session.wait_for_room()

    def will_reuse(self, content: str) -> bool:
        """Whether the next call with this content will get an old outcome."""
        if self._order.is_empty:
            return False
        return self._order.will_reuse(f"{content}:{self._occurrences.get(content, 0) + 1}")

    def is_awaited(self, key: str) -> bool:
        return key in self._awaited_keys

    def has_seen(self, key: str) -> bool:
        content, _, occurrence = key.rpartition(":")
        return self._occurrences.get(content, 0) >= int(occurrence)

    def open(self, request_id: int, content: str) -> Ticket:
        # Identical requests are told apart by their order, so each keeps its own answer.
        occurrence = self._occurrences[content] = self._occurrences.get(content, 0) + 1
        key = f"{content}:{occurrence}"
        if self._order.is_empty:
            return Ticket(request_id, key)
        ticket = self._order.claim(request_id, key)
        ticket.answers_before, ticket.follows = self._answers, self._newest
        if ticket.place is not None:
            self._awaited_keys.add(key)
        if ticket.place is not None and self._task is None and not self._closed:
            self._task = asyncio.create_task(self._replay())
        return ticket

    def answer(self, ticket: Ticket, source: Source) -> None:
        if self._closed:
            return
        if ticket.place is None and (self._task is None or ticket.refused) and not isinstance(source, StoredOutcome):
            if self._refusals_behind_offers is None:
                self._send(ticket, source)
            else:
                self._refusals_behind_offers.append((ticket, source))
            return
        ticket.source = source
        if ticket.place is None:
            self._fresh.append(ticket)
            self._task = self._task or asyncio.create_task(self._replay())
        elif ticket is self._awaited:
            self._answered.set()

    def refuse(self, request_id: int, refusal: WorkflowError, *, counted: bool = True) -> None:
        """With `counted`, the runner takes the call off its count of them."""
        ticket = self.open(request_id, "refused")
        ticket.refused = counted
        self.answer(ticket, refusal)

    def note_taken(self, request_id: int) -> None:
        self._note_delivery(*self._offers.take(request_id))

    def stop_waiting(self) -> None:
        """From now on, a rerun call that has no answer when its turn comes gives up its place."""
        self._patient = False
        self._answered.set()
        self._release_timers()

    def retire_the_rest(self, reason: str) -> None:
        """No reply of an earlier attempt serves for a call that the script makes from now on."""
        unclaimed = self._order.unclaimed_outcomes()
        keys = [key for key, old in unclaimed.items() if old.attempt < self._journal.attempt and old.failure is None]
        keys = without_tools(keys)
        self._order.retire(keys)
        for key in keys:
            self._rules.retire(key, reason)
            # Stored too, so that the next resume does not bring it back.
            self._journal.append(CallReopened(), key)

    def unused_replies(self, *, of_tools: bool = False) -> list[StoredOutcome]:
        """Those that were paid for, and that the script has not asked for. In their old order."""
        unclaimed = self._order.unclaimed_outcomes().items()
        return [old for key, old in unclaimed if old.failure is None and key.startswith(TOOL_KEY) == of_tools]

    def close(self) -> None:
        self._closed = True
        self._fresh.clear()
        if self._task is not None:
            self._task.cancel()
        self._let_children_start()

    async def _replay(self) -> None:
        try:
            while True:
                ticket = await self._next_in_place()
                if ticket is None and not self._fresh:
                    break
                await self._session.wait_for_room()
                # A runner looks only among the requests made since the last reply, so we must know all earlier ones.
                ahead = self._offers.choose() if ticket and self._at_rest and not self.is_stepwise else []
                ticket = ticket or self._fresh.popleft()
                answer, *offered = await self._read([ticket, *ahead])
                self._send(ticket, answer)
                if ahead and not self._closed:
                    await self._offer(ahead, offered)
                elif self._closed or self._session.sent % _SENT_AT_ONCE == 0:
                    # Other runs get their turn, and a listener's cancel takes effect.
                    await asyncio.sleep(0)
        except WorkflowError as error:
            self._stop_run(error)
        self._task = None
        self._let_children_start()

    async def _next_in_place(self) -> Ticket | None:
        while True:
            while (self._order.in_doubt or self.is_stepwise) and not self._at_rest:
                await self._ping()
            ticket = self._order.pop_next()
            if ticket is None:
                return None
            if ticket.stands is not None and not ticket.stands():
                ticket.outcome = ticket.source = None
            if self._must_wait(ticket):
                ticket.place = None
                self._held_timers.append(ticket)
                continue
            if ticket.source is None and self._patient and not ticket.gives_way:
                self._awaited = ticket
                self._let_children_start()
                await self._answered.wait()
                self._answered.clear()
                self._awaited = None
            ticket.place = None
            if ticket.gives_way and ticket.outcome is None:
                ticket.spent = None
                self._gave_way.add(ticket)
                self._fresh.extend([ticket] if ticket.source is not None else [])
            elif ticket.source is not None:
                return ticket

    def _must_wait(self, ticket: Ticket) -> bool:
        """An old timer may be the script's own timeout for a call that now runs again, and must not end it at once."""
        is_timer = self._patient and ticket.key.startswith("sleep-")
        return is_timer and any(call.answers_before >= ticket.answers_before for call in self._gave_way)

    def _release_timers(self) -> None:
        held, self._held_timers = self._held_timers, []
        for ticket in held:
            (self._held_timers if self._must_wait(ticket) else self._fresh).append(ticket)
        if self._fresh and not self._closed:
            self._task = self._task or asyncio.create_task(self._replay())

    @property
    def _at_rest(self) -> bool:
        """Whether the script can do nothing more without an answer, and we have heard all that it asked."""
        return self._sent_before_ping == self._session.sent

    async def _ping(self) -> None:
        sent = self._session.sent
        await self._session.ping()
        self._sent_before_ping = sent

    async def _offer(self, tickets: list[Ticket], answers: list[m.Answer]) -> None:
        for ticket, answer in zip(tickets, answers, strict=True):
            offer = self._message(m.Offer, ticket, answer)
            self._offers.note_sent(ticket, offer.spent)
            self._session.send(offer)
        # The script will hear a refusal only after the offers, and the journal must have it in that order too.
        refusals = self._refusals_behind_offers = []
        await self._ping()
        self._offers.close_round()
        self._refusals_behind_offers = None
        for refusal in refusals:
            self._send(*refusal)

    async def _read(self, tickets: Sequence[Ticket]) -> list[m.Answer]:
        sources = [ticket.source for ticket in tickets if ticket.source is not None]
        stored = [source for source in sources if isinstance(source, StoredOutcome)]
        recalled = iter(await self._journal.read_answers(stored))
        return [next(recalled) if isinstance(source, StoredOutcome) else source for source in sources]

    def _let_children_start(self) -> None:
        self._moved.set()
        self._moved.clear()

    def _send(self, ticket: Ticket, answer: m.Answer) -> None:
        if self._closed:
            return
        reply = self._message(m.Reply, ticket, answer)
        self._note_delivery(ticket, reply.spent)
        if not self._closed:
            self._session.send(reply, linger=self.may_linger and self._task is None)

    def _message(self, kind: type[m.Reply], ticket: Ticket, answer: m.Answer) -> m.Reply:
        spent = self._spent() if ticket.spent is None else int(ticket.spent)
        # The runner seeds its random numbers, and files its clock readings, by this key.
        turn = ticket.key if self._is_seeded else ""
        return kind(ticket.id, answer, spent, ticket.refused, turn, self._readings.get(turn, ()))

    def _note_delivery(self, ticket: Ticket, spent: int) -> None:
        on_delivery, ticket.on_delivery, ticket.source = ticket.on_delivery, None, None
        self._answers += 1
        self._awaited_keys.discard(ticket.key)
        if ticket.outcome is not None:
            self._newest = max(self._newest, ticket.outcome.position)
        elif ticket.spent is None or ticket.key in self._journal.history.outcomes:
            self._newest = math.inf
        if ticket in self._gave_way:
            self._gave_way.remove(ticket)
            self._release_timers()
        if on_delivery is not None:
            on_delivery()
        if not self._closed and ticket.key not in self._delivered_before:
            self._journal.append(Delivered(spent), ticket.key)
