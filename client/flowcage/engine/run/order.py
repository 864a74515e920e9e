"""The order in which earlier attempts answered the script, and how far this one has come in it. No I/O.

Each answer in that order has a *place*, which a request with the same key *claims*. The next place is served if it is
claimed. If the script comes to rest without claiming it, the order goes on from the lowest place that is.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from flowcage.seam.journal import History, StoredOutcome
from flowcage.seam.questions import question_id
from flowcage.wire import messages as m

Source = m.Answer | StoredOutcome
"""An answer, or where to read it when its turn has come."""

# How the keys of requests with no stored answer begin. A key seeds random numbers, so none may ever change.
_ANSWERED_ANEW = ("sleep-", "load-", "ask-", "refused:")


@dataclass(slots=True, eq=False)
class Ticket:
    id: int
    """0 for a request that is only foreseen."""
    key: str = ""
    """Names the request by its content."""
    place: int | None = None
    outcome: StoredOutcome | None = None
    """To be replayed, so that the call need not run."""
    source: Source | None = None
    refused: bool = False
    spent: float | None = None
    """What `budget` read after this answer before, and is to read again."""
    on_delivery: Callable[[], None] | None = None
    stands: Callable[[], bool] | None = None
    """Asked when the turn of its `outcome` has come. If not, the call has been set to run."""
    gives_way: bool = False
    """Unless it is replayed, it is answered after all that can be. So what the script asks until then is known not to
    have waited for it."""
    answers_before: int = 0
    """How many the script had got when it asked."""
    follows: float = 0
    """The latest position in the log among their outcomes, or infinity if one of them was new."""


class OldOrder:
    def __init__(
        self, history: History, occurrences: Mapping[str, int], replayed: Callable[[str], StoredOutcome | None]
    ) -> None:
        """`occurrences` is kept up to date with how many requests of each content the script has made."""
        self.next_place = 0
        self._history = history
        self._replayed_outcome = replayed
        self._occurrences = occurrences
        self._keys = list(filter(self._has_place, dict.fromkeys([*self._history.delivered, *self._history.outcomes])))
        self._unclaimed = {key: place for place, key in enumerate(self._keys)}
        self.is_empty = not self._keys
        self._claimed: dict[int, Ticket] = {}
        self._heap: list[int] = []

    def claim(self, request_id: int, key: str) -> Ticket:
        place = self._unclaimed.pop(key, None)
        if place is None:
            return Ticket(request_id, key)
        ticket = self._claimed[place] = self._ticket(request_id, key, place)
        heapq.heappush(self._heap, place)
        return ticket

    def will_reuse(self, key: str) -> bool:
        return key in self._unclaimed and (self._replayed_outcome(key) or self._stored_answer(key)) is not None

    @property
    def in_doubt(self) -> bool:
        """Whether the next place depends on what the script may yet ask."""
        return self.next_place not in self._claimed and bool(self._unclaimed or self._claimed)

    def pop_next(self) -> Ticket | None:
        lowest = self._lowest_claimed()
        if lowest is None:
            return None
        return self.pop(self.next_place if self.next_place in self._claimed else lowest)

    def pop(self, place: int) -> Ticket | None:
        self.next_place = place + 1
        return self._claimed.pop(place, None)

    def foresee(self) -> Iterator[Ticket]:
        """The next places, each with its source, for as long as a runner could serve them just as `pop_next` would."""
        lowest = self._lowest_claimed()
        # A runner knows neither of a place that was claimed late, nor that a call will be refused again.
        if (lowest is not None and lowest < self.next_place) or self._history.progress.refusals:
            return
        foreseen: Counter[str] = Counter()
        for place in range(self.next_place, len(self._keys)):
            ticket = self._claimed.get(place) or self._foreseen_ticket(place, foreseen)
            if ticket is None or ticket.source is None or (ticket.gives_way and ticket.outcome is None):
                return
            yield ticket

    def retire(self, keys: Iterable[str]) -> None:
        for key in keys:
            del self._unclaimed[key]

    def unclaimed_outcomes(self) -> dict[str, StoredOutcome]:
        outcomes = self._history.outcomes
        return {key: outcomes[key] for key in self._unclaimed if key in outcomes and not outcomes[key].is_void}

    def _foreseen_ticket(self, place: int, foreseen: Counter[str]) -> Ticket | None:
        key = self._keys[place]
        content, _, occurrence = key.rpartition(":")
        foreseen[content] += 1
        # A runner answers identical requests in the order in which they were made.
        in_order = int(occurrence) == self._occurrences.get(content, 0) + foreseen[content]
        if key not in self._unclaimed or not in_order:
            return None
        ticket = self._ticket(0, key, place)
        ticket.source = "null" if key.startswith("sleep-") else ticket.outcome or self._stored_answer(key)
        return ticket

    def _stored_answer(self, key: str) -> str | None:
        """To an `ask()`, if a person has given one."""
        question = self._history.questions.get(question_id(key)) if key.startswith("ask-") else None
        return question.answer.decode() if question and question.answer else None

    def _ticket(self, request_id: int, key: str, place: int) -> Ticket:
        spent = self._history.delivered.get(key)
        return Ticket(request_id, key, place, self._replayed_outcome(key), spent=spent)

    def _lowest_claimed(self) -> int | None:
        while self._heap and self._heap[0] not in self._claimed:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def _has_place(self, key: str) -> bool:
        """The old order has the answers that were delivered, and then the replies that were committed and not sent."""
        history = self._history
        if key not in history.outcomes:
            # A call that the budget refused has no outcome, and in the same attempt is refused again.
            return key.startswith(_ANSWERED_ANEW) or key in history.progress.delivered
        # A failed call that runs again keeps its place, so that failing again changes nothing after it.
        return key in history.delivered or self._replayed_outcome(key) is not None
