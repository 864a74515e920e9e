"""The order in which earlier attempts answered the script, and how far this one has come in it. No I/O.

Each answer in that order has a *place*, which a request with the same key *claims*. The next place is served if it is
claimed. If the script comes to rest without claiming it, the order goes on from the lowest place that is.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from flowcage.engine.run.setup import Setup
from flowcage.seam.journal import StoredOutcome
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


class OldOrder:
    def __init__(self, setup: Setup, occurrences: Mapping[str, int]) -> None:
        """`occurrences` is kept up to date with how many requests of each content the script has made."""
        self.next_place = 0
        self._setup = setup
        self._history = setup.journal.history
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
        return key in self._unclaimed and self._replayed_outcome(key) is not None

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
            if ticket is None or ticket.source is None:
                return
            yield ticket

    def retire_earlier_attempts(self) -> list[StoredOutcome]:
        """Drops what they left unclaimed, and returns its outcomes."""
        earlier = [old for old in self.unclaimed_outcomes() if old.attempt < self._setup.journal.attempt]
        self._unclaimed = {key: place for key, place in self._unclaimed.items() if self._is_this_attempts(key)}
        return earlier

    def unclaimed_outcomes(self) -> list[StoredOutcome]:
        return [self._history.outcomes[key] for key in self._unclaimed if key in self._history.outcomes]

    def _foreseen_ticket(self, place: int, foreseen: Counter[str]) -> Ticket | None:
        key = self._keys[place]
        content, _, occurrence = key.rpartition(":")
        foreseen[content] += 1
        # A runner answers identical requests in the order in which they were made.
        in_order = int(occurrence) == self._occurrences.get(content, 0) + foreseen[content]
        may_be_retired = self._setup.spec.reuse.rerun_dependents and not self._is_this_attempts(key)
        if key not in self._unclaimed or not in_order or may_be_retired:
            return None
        ticket = self._ticket(0, key, place)
        ticket.source = "null" if key.startswith("sleep-") else ticket.outcome
        return ticket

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
        keeps_place = key in history.delivered and not self._setup.spec.reuse.rerun_dependents
        return keeps_place or self._replayed_outcome(key) is not None

    def _replayed_outcome(self, key: str) -> StoredOutcome | None:
        outcome, setup = self._history.outcomes.get(key), self._setup
        # A continuation reruns none of its own attempt's failures.
        if outcome and (outcome.reusable or setup.spec.reuse.keep_failures or outcome.attempt == setup.journal.attempt):
            return outcome
        return None

    def _is_this_attempts(self, key: str) -> bool:
        outcome = self._history.outcomes.get(key)
        return key in self._history.progress.delivered or (
            outcome is not None and outcome.attempt == self._setup.journal.attempt
        )
